"""Report the sizes that a .pt2 was exported for. PyTorch refuses others, and an ONNX model does not."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import BATCH

_Call = Callable[[Sequence[torch.Tensor]], Any]

_LEAST_UNLIMITED = 2  # PyTorch gives every free size this bound, and does not enforce it.
_SIZE = re.compile(r"L((?:\[[^\]]+\])+)\.size\(\)")
# The exporter's own doubts about broadcasting, emptiness and overflow, and what the shapes and ranges say already.
_ROUTINE_GUARD = re.compile(r".* (!=|>=) 1|.* <= \d{10,}|\S+\] >=? \d+|\S+\] == \S+\]|.*size.*size.* != 0")
_MOST_SIZES = 2  # A guard on more is about the layout of memory.
_MOST_CONDITIONS, _LONGEST_CONDITION = 6, 100


class SizeLimits:
    """The ranges and guards of a program's sizes. The guards are Python source, which is quoted and never run."""

    def __init__(
        self, inputs: Sequence[TensorSpec], tensors: Mapping[str, Any], ranges: Mapping[Any, Any], guards: Sequence[str]
    ) -> None:
        """`tensors` have the inputs' symbolic shapes."""
        self._inputs, self._guards = inputs, guards
        self._ranges = {str(size): bounds for size, bounds in ranges.items()}
        self._sizes = {
            name: size
            for spec in inputs
            for name, size in zip(spec.shape or (), tensors[spec.name].shape, strict=True)
            if isinstance(name, str)
        }

    def edits(self, call: _Call) -> list[Edit]:
        """`call` runs the graph, without its guards."""
        conditions = [*self._bounds(call), *self._quoted_guards()]
        if not conditions:
            return []
        shown = "; ".join(conditions[:_MOST_CONDITIONS]) + "; and more" * (len(conditions) > _MOST_CONDITIONS)
        summary = (
            f"The program was exported only for these sizes: {shown}. PyTorch refuses others. The ONNX model may "
            "take them, and then differ from the model's code. Keep to those sizes, or fix them in `inputs`."
        )
        return [Edit.assumed("declared_shape", summary, "The file holds the branches that those sizes take.")]

    def _bounds(self, call: _Call) -> Iterator[str]:
        for name, size in self._sizes.items():
            if "*" in str(size):
                yield f"{name} of the form {re.sub('s[0-9]+', 'n', str(size))}"
            if not (bounds := self._ranges.get(str(size))):
                continue
            if bounds.lower > _LEAST_UNLIMITED and self._runs_at(name, int(bounds.lower) - 1, call):
                yield f"{name} >= {bounds.lower}"
            if bounds.upper.is_Integer and name != BATCH:  # The largest batch is a matter of memory.
                yield f"{name} <= {bounds.upper}"

    def _runs_at(self, name: str, size: int, call: _Call) -> bool:
        """A size that the graph itself refuses, as one below a kernel's, needs no warning."""
        sizes: dict[Any, int] = {other: own.node.hint or _LEAST_UNLIMITED for other, own in self._sizes.items()}
        sizes[name] = size
        try:
            with torch.no_grad():
                call([_ones(spec, sizes) for spec in self._inputs])
        except (RuntimeError, IndexError, ValueError):
            return False
        return True

    def _quoted_guards(self) -> Iterator[str]:
        for guard in (str(guard) for guard in self._guards if len(guard) < 2 * _LONGEST_CONDITION):
            named, count = _SIZE.subn(lambda found: "_".join(re.findall(r"\w+", found[1])) + ".shape", guard)
            if count <= _MOST_SIZES and not _ROUTINE_GUARD.fullmatch(guard):
                yield named[:_LONGEST_CONDITION]


def _ones(spec: TensorSpec, sizes: Mapping[Any, int]) -> torch.Tensor:
    shape = [size if isinstance(size, int) else sizes[size] for size in spec.shape or ()]
    return torch.ones(shape, dtype=getattr(torch, spec.dtype))
