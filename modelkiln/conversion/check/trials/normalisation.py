"""The range of values that a model's own normalisation of an input implies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.core.tensors import Array

_KEEPS_ORDER = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_USUAL_SPREADS = (0.05, 12)  # The other trials cover these, around zero.
_USUAL_OFFSET = 3  # In spreads.


@dataclass(frozen=True, eq=False)
class Normalisation:
    """The inputs that a model's first arithmetic turns into values near 0 with a spread of 1."""

    mean: Array
    spread: Array

    def restore(self, normal: Array) -> Array | None:
        """The input that is normalised to these values, or None if the constants do not fit their shape."""
        pairs = (zip(each.shape[::-1], normal.shape[::-1], strict=False) for each in (self.mean, self.spread))
        if self.mean.ndim > normal.ndim or any(own not in (1, size) for pair in pairs for own, size in pair):
            return None
        restored: Array = self.mean + self.spread * normal
        return restored


def normalisation_of(value: ir.Value) -> Normalisation | None:
    """What the shifts and scales that an input meets first imply, if that is far from the usual ranges."""
    rank = len(value.shape or ())
    scale, shift, order = np.ones([1] * rank), np.zeros([1] * rank), list(range(rank))
    while len(users := [use for use in value.uses() if use.node.op_type != "Shape"]) == 1:
        node, position = users[0]
        if node.op_type == "Transpose" and len(turn := node.attributes.get_ints("perm") or ()) == rank:
            order = [order[axis] for axis in turn]
        elif step := _affine(node, position, rank):
            factor, term = (_in_the_inputs_order(each, order) for each in step)
            if factor is None or term is None or not _broadcast(scale, shift, factor, term):
                break
            scale, shift = scale * factor, shift * factor + term
        elif node.op_type not in _KEEPS_ORDER or position:
            break
        value = node.outputs[0]
    with np.errstate(all="ignore"):
        mean, spread = np.broadcast_arrays(-shift / scale, np.abs(1 / scale))
    is_usual = (_USUAL_SPREADS[0] <= spread) & (spread <= _USUAL_SPREADS[1]) & (np.abs(mean) <= _USUAL_OFFSET * spread)
    return Normalisation(mean, spread) if np.isfinite(mean + spread).all() and not is_usual.all() else None


def _affine(node: ir.Node, position: int, rank: int) -> tuple[Array, Array] | None:
    """The factor and the term that a node applies to the operand at `position`, if that is all that it does."""
    found = [constant(value) for at, value in enumerate(node.inputs) if at != position]
    others = [array.astype(np.float64) for array in found if array is not None and array.dtype.kind in "fiu"]
    if len(others) != len(found):
        return None
    one, zero = np.ones(()), np.zeros(())
    with np.errstate(all="ignore"):
        match node.op_type, position:
            case "Add", _:
                return one, others[0]
            case "Sub", _:
                return (-one, others[0]) if position else (one, -others[0])
            case "Mul", _:
                return others[0], zero
            case "Div", 0:
                return 1 / others[0], zero
            case "BatchNormalization", 0:
                mean, variance = (each.reshape(-1, *[1] * (rank - 2)) for each in others[2:])
                deviation = np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
                return 1 / deviation, -mean / deviation
    return None


def _in_the_inputs_order(array: Array, order: Sequence[int]) -> Array | None:
    if array.ndim > len(order):
        return None
    return array.reshape([1] * (len(order) - array.ndim) + list(array.shape)).transpose(np.argsort(order))


def _broadcast(*arrays: Array) -> bool:
    return all(len(set(sizes) - {1}) < 2 for sizes in zip(*(array.shape for array in arrays), strict=True))
