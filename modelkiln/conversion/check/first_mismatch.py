"""Find the first intermediate tensor in which a candidate differs from the original."""

from collections.abc import Mapping
from dataclasses import dataclass

from modelkiln.conversion.check.difference import compare
from modelkiln.conversion.check.results import CallInTrial
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core.runner import Runner


@dataclass(frozen=True)
class FirstMismatch:
    """The earliest tensor that is wrong, with the operator that makes it."""

    tensor: str
    operator: str
    description: str

    @property
    def layer(self) -> str:
        """The layer that the operator belongs to. Frameworks put it in the name: `block/dense/MatMul:0`."""
        node = self.tensor.rpartition(":")[0] or self.tensor
        return node.rpartition("/")[0] or node


def first_mismatch(
    original: Runner, candidate: Runner, tensors: Mapping[str, str], place: CallInTrial, tolerance: Tolerance
) -> FirstMismatch | None:
    """Compare `tensors`, which both runners can fetch and which map to their operators in the order computed."""
    ours = place.rerun(candidate, list(tensors), place.call.feed)
    theirs = place.rerun(original, list(tensors), place.call.original_feed)
    for name, operator in tensors.items():
        difference = compare(theirs[name], ours[name], tolerance.for_tensor(name))
        if not difference.acceptable:
            return FirstMismatch(name, operator, difference.description)
    return None
