"""Save a PyTorch module that is in the caller's memory, with the code of the caller's own files."""

import contextlib
import copyreg
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options


def is_a_module(model: object) -> bool:
    return "torch.nn" in sys.modules and isinstance(model, sys.modules["torch.nn"].Module)


def input_names(model: Any) -> list[str]:
    if _is_a_script(model):
        return [argument.name for argument in model.forward.schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def save(model: Any, options: Options, folder: Path) -> tuple[Path, Options]:
    """The module's file, and the options that it needs."""
    path, torch, cloudpickle = folder / "model.pt", sys.modules["torch"], import_module("cloudpickle")
    if _is_a_script(model):
        torch.jit.save(model, path)
        return path, options
    _refuse_patched_classes(model)

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined,misc]
        def reducer_override(self, held: Any) -> Any:
            # PyTorch refuses to pickle a module with a weight norm, since plain pickle cannot copy its class.
            if is_a_module(held) and torch.nn.utils.parametrize.is_parametrized(held):
                return copyreg.__newobj__, (type(held),), vars(held)  # type: ignore[attr-defined]
            return super().reducer_override(held)

    pickler = ModuleType("pickler")
    vars(pickler).update(vars(cloudpickle), Pickler=Pickler)
    with _own_modules_by_value(cloudpickle):
        torch.save(model, path, pickle_module=pickler)
    return path, Options.model_validate(options.as_given() | {"code": True})


def _is_a_script(model: Any) -> bool:
    return isinstance(model, sys.modules["torch"].jit.ScriptModule)


def _is_installed(module: object) -> bool:
    installed = [sysconfig.get_path("stdlib"), *(path for path in sys.path if path.endswith("-packages"))]
    return bool(file := getattr(module, "__file__", None)) and any(map(Path(str(file)).is_relative_to, installed))


def _refuse_patched_classes(model: Any) -> None:
    """A library's class is saved by its name, so the copy would lose a method that the caller has replaced."""
    classes = {base for part in model.modules() for base in type(part).__mro__}
    patched = [
        f"{each.__name__}.{name}"
        for each in classes
        if _is_installed(sys.modules.get(each.__module__))
        for name, method in vars(each).items()
        if inspect.isfunction(method) and _is_the_callers(method) and f"def {name}(" in inspect.getsource(each)
    ]
    if patched:
        message = f"Your code has replaced {listed(sorted(patched))}, and a copy of the model would have the library's."
        raise ModelkilnError("invalid_request", message, "Put the new method into a subclass, and use that instead.")


def _is_the_callers(function: Any) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__"))
    return bool(module) and not _is_installed(module)


@contextlib.contextmanager
def _own_modules_by_value(cloudpickle: Any) -> Iterator[None]:
    """Have the code of the caller's own files copied too, since the conversion can import only what is installed."""
    spared = {"__main__", "modelkiln", "torch", *cloudpickle.list_registry_pickle_by_value()}
    own = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and spared.isdisjoint((name, name.partition(".")[0]))
        if vars(module).get("__file__") and not _is_installed(module)
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
