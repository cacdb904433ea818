"""Report the sizes that a .pt2 was exported for. PyTorch refuses others, and an ONNX model cannot."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import BATCH

_LEAST_UNLIMITED = 2  # PyTorch gives every free size this bound, and does not enforce it.
_SIZE = re.compile(r"L((?:\[[^\]]+\])+)\.size\(\)")
# The exporter's doubts about broadcasting and overflow, and sizes that must be equal, which share a name.
_ROUTINE_GUARD = re.compile(r".* != 1|.* <= \d{10,}|\S+\.size\(\)\[\d+\] == \S+\.size\(\)\[\d+\]")
_MOST_CONDITIONS, _LONGEST_CONDITION = 6, 100


def size_limits(
    inputs: Sequence[TensorSpec], tensors: Mapping[str, Any], ranges: Mapping[Any, Any], guards: Sequence[str]
) -> list[Edit]:
    """`tensors` have the inputs' symbolic shapes. The guards are Python source, which is quoted and never run."""
    conditions = list(dict.fromkeys([*_bounds(inputs, tensors, ranges), *_quoted(guards)]))
    if not conditions:
        return []
    shown = "; ".join(conditions[:_MOST_CONDITIONS]) + "; and more" * (len(conditions) > _MOST_CONDITIONS)
    summary = (
        f"The program was exported only for these sizes: {shown}. PyTorch refuses others. The ONNX model does not, "
        "and may differ from the model's code there. Keep to those sizes, or fix them in `inputs`."
    )
    return [Edit.assumed("declared_shape", summary, "The file holds the branches that those sizes take.")]


def _bounds(inputs: Sequence[TensorSpec], tensors: Mapping[str, Any], ranges: Mapping[Any, Any]) -> Iterator[str]:
    by_symbol = {str(symbol): bounds for symbol, bounds in ranges.items()}
    for spec in inputs:
        for name, size in zip(spec.shape or (), tensors[spec.name].shape, strict=True):
            if isinstance(name, str) and "*" in str(size):
                yield f"{name} of the form {re.sub(r's[0-9]+', 'n', str(size))}"
            if isinstance(name, int) or not (bounds := by_symbol.get(str(size))):
                continue
            if bounds.lower > _LEAST_UNLIMITED:
                yield f"{name} >= {bounds.lower}"
            if bounds.upper.is_Integer and name != BATCH:  # The largest batch is a matter of memory.
                yield f"{name} <= {bounds.upper}"


def _quoted(guards: Sequence[str]) -> Iterator[str]:
    for guard in (str(guard)[:1000] for guard in guards):
        if not _ROUTINE_GUARD.fullmatch(guard):
            named = _SIZE.sub(lambda found: "_".join(re.findall(r"\w+", found[1])) + ".shape", guard)
            yield named[:_LONGEST_CONDITION]
