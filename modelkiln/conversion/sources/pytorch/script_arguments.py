"""The arguments of a TorchScript module's forward(), as the flat list of tensors that an ONNX model takes."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.recognise.pickles import HOW_TO_SAVE
from modelkiln.conversion.sources.pytorch.program import dtype_name


class ScriptArguments:
    """A tuple gives an input for each element. An argument with a default is left at it, unless it is `asked` for."""

    def __init__(self, parameters: Sequence[Any], traced: Sequence[Any], asked: Collection[str], file: File) -> None:
        self.parameters = parameters
        self.inputs_of: dict[str, list[TensorSpec]] = {}  # By argument. Those that are left at a default are missing.
        for entry, example in itertools.zip_longest(parameters, traced[: len(parameters)]):
            specs = list(_specs(entry.name, entry.type, example))
            is_asked = any(spec and spec.name in asked for spec in specs) or entry.name in asked
            if entry.has_default_value() and not is_asked and example is None:
                continue
            if None in specs:
                message = f"{file.name} takes {entry.name}: {entry.type}, and an ONNX model takes only tensors."
                hint = f"Wrap it in a module that takes tensors, then: {HOW_TO_SAVE}"
                raise ModelkilnError("unsupported_op", message, hint)
            if any(spec and spec.dtype.startswith("q") for spec in specs):
                message = f"{file.name} takes {entry.name} as a quantised tensor, a type that ONNX lacks."
                hint = "Wrap the float model in torch.ao.quantization.QuantWrapper, then quantise and save it again."
                raise ModelkilnError("unsupported_op", message, hint)
            self.inputs_of[entry.name] = [spec for spec in specs if spec]

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for specs in self.inputs_of.values() for spec in specs]

    @property
    def defaulted(self) -> list[Any]:
        return [entry for entry in self.parameters if entry.name not in self.inputs_of]

    def given(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """The arguments that are made of these inputs, by name."""
        rest = iter(tensors)
        return {entry.name: _nested(entry.type, rest) for entry in self.parameters if entry.name in self.inputs_of}

    def with_defaults(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Every argument of a call on these inputs."""
        given = self.given(tensors)
        return [given.get(entry.name, entry.default_value) for entry in self.parameters]


def required(kind: Any) -> Any:
    """A type without its `Optional`."""
    return kind.getElementType() if kind.kind() == "OptionalType" else kind


def _specs(name: str, kind: Any, example: Any) -> Iterator[TensorSpec | None]:
    """A spec for each tensor in an argument, and None for anything else."""
    kind = required(kind)
    if isinstance(kind, torch.TupleType):
        for at, (element, own) in enumerate(itertools.zip_longest(kind.elements(), example or ())):
            yield from _specs(f"{name}_{at}", element, own)
    elif not isinstance(kind, torch.TensorType):
        yield None
    elif isinstance(example, torch.Tensor):
        yield TensorSpec(name=name, dtype=dtype_name(example.dtype), shape=list(example.shape))
    else:
        yield TensorSpec(name=name, dtype="", shape=None)


def _nested(kind: Any, tensors: Iterator[torch.Tensor]) -> Any:
    kind = required(kind)
    if isinstance(kind, torch.TupleType):
        return tuple(_nested(element, tensors) for element in kind.elements())
    return next(tensors)
