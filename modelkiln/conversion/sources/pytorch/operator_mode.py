"""Answer some of an unedited graph's operators in our own way, as they are called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from modelkiln.conversion.sources.pytorch.analysis.program_reader import named_arguments

Arguments = dict[str, Any]
Answer = Callable[[Any, Arguments], Any]  # It takes the operator too.


def call_with(operator: Any, arguments: Arguments) -> Any:
    positional = [entry.name for entry in operator._schema.arguments if not entry.kwarg_only]
    named = {name: value for name, value in arguments.items() if name not in positional}
    return operator(*(arguments[name] for name in positional), **named)


class OperatorMode(TorchDispatchMode):
    """`forms` has the answers, by `Call.name`. TorchScript's calls reach them whole only in inference mode."""

    def __init__(self, forms: Mapping[str, Answer]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.forms = forms
        self._error: Exception | None = None

    def answer(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema = getattr(operator, "_schema", None)
        if schema and (form := self.forms.get(schema.name.removeprefix("aten::"))):
            return form(operator, named_arguments(schema, args, kwargs))
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.answer(func, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def __exit__(self, *raised: Any) -> None:
        """Raise an operator's own error, since the TorchScript interpreter passes it on without its message."""
        super().__exit__(*raised)  # type: ignore[no-untyped-call]
        error, self._error = self._error, None
        if error and raised[0]:
            raise error
