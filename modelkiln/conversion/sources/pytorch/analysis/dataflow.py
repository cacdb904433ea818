"""A PyTorch graph as calls and values, in a form that TorchScript and torch.export share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

# These return their input or a view of it where they can, and a copy where they cannot.
MAY_COPY = {
    *("contiguous", "cpu", "flatten", "ravel", "reshape", "reshape_as", "resolve_conj", "resolve_neg", "to"),
    "type_as",
}
# These return their input or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = {
    *("alpha_dropout", "broadcast_tensors", "data", "dropout", "feature_alpha_dropout", "feature_dropout"),
    *("meshgrid", "type_as"),
}


@dataclass(frozen=True)
class Value:
    """A value that the graph takes or computes. Constants appear as themselves."""

    name: str
    is_tensor: bool = field(default=True, compare=False)
    is_stored: bool = False  # It belongs to the model, and outlasts a call.


@dataclass
class Block:
    """A graph, or the body of a branch or a loop."""

    inputs: list[Value]
    calls: list["Call"]
    outputs: list[Any]

    def all_calls(self) -> Iterator["Call"]:
        for call in self.calls:
            yield call
            for block in call.blocks:
                yield from block.all_calls()

    def inputs_behind(self, value: Value) -> list[Value]:
        needed = {value}
        for call in reversed(list(self.all_calls())):
            if not needed.isdisjoint(call.results):
                needed.update(values_in([call.arguments, *(block.outputs for block in call.blocks)]))
        return [each for each in self.inputs if each in needed]


@dataclass
class Call:
    """One use of an operator, with its arguments under the names in its schema."""

    operator: str
    arguments: dict[str, Any]
    results: list[Value]
    node: Any = None  # In the graph that it was read from.
    written: list[Value] = field(default_factory=list)
    aliased: list[Value] = field(default_factory=list)  # The arguments whose memory its results may share.
    blocks: list[Block] = field(default_factory=list)
    library: str = "aten"

    @property
    def name(self) -> str:
        """The operator, with its library unless that is `aten`."""
        return self.operator if self.library == "aten" else f"{self.library}::{self.operator}"

    def follow(self, schema: torch.FunctionSchema) -> None:
        """Fill in `written` and `aliased` from the operator's schema."""
        for entry in schema.arguments:
            values = values_in(self.arguments.get(entry.name))
            if entry.alias_info is not None:
                self.aliased += values
                self.written += values * entry.alias_info.is_write
        if self.operator in _UNDECLARED_VIEWS and not self.aliased:
            self.aliased = values_in(self.arguments)[:1]
        if self.operator == "einsum" and _only_moves_axes(str(self.arguments["equation"])):
            self.aliased = values_in(self.arguments["tensors"])


@dataclass
class Dataflow:
    """A whole model. `stored` has the contents of its weights, buffers and attributes."""

    graph: Block
    stored: dict[Value, Any]


def _only_moves_axes(equation: str) -> bool:
    given, _, result = equation.replace(" ", "").partition("->")
    return "," not in given and set(given) == set(result)


def values_in(argument: Any) -> list[Value]:
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, list | tuple):
        return [value for inner in argument for value in values_in(inner)]
    return [argument] if isinstance(argument, Value) else []
