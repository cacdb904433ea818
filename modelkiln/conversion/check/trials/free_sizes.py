"""Hold each free dimension to having been checked at more than one size."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes, cannot_become
from modelkiln.conversion.core.operators import constant, input_at, label
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.trial import Trial, calls_of

_CROPS = (0.7, 0.75, 0.5)


def sizes_tried(shapes: InputShapes, trials: Sequence[Trial]) -> dict[str, list[int]]:
    seen = [shapes.axis_sizes(call.input_sizes) for call in calls_of(trials)]
    return {axis.symbol: sorted({sizes[axis.symbol] for sizes in seen}) for axis in shapes.other_axes}


def cropped_trial(trial: Trial, reference: Reference) -> list[Trial]:
    """A part of a trial, if the original takes it. Samples have one size, and this gives the free axes another."""
    shapes, call = reference.shapes, trial.first
    for share in _CROPS if shapes.free_sizes else ():
        feed = {}
        for name, array in reference.padded(call.original_feed).items():
            ends = [
                math.ceil(size * share) if at in shapes.free_sizes else size
                for at, size in zip(shapes.shapes[name], array.shape, strict=True)
            ]
            feed[name] = np.asarray(array[tuple(map(slice, ends))], array.dtype, order="C")
        with contextlib.suppress(RunError):
            return [reference.record(f"a part of {trial.description}", call.batch or 1, feed, is_from_samples=True)]
    return []


def refuse_resizing(signature: Signature, shapes: InputShapes, why: str) -> None:
    """Raise if the caller asked for other sizes than the upload has."""
    for name, saved in signature.saved_shapes.items():
        raise cannot_become(name, saved, shapes.with_batch(shapes.batch_symbol)[name], why)


def size_warnings(signature: Signature, shapes: InputShapes, tried: dict[str, list[int]], model: ir.Model) -> list[str]:
    stuck = {symbol: sizes[0] for symbol, sizes in tried.items() if len(sizes) < 2}
    if stuck.keys() & shapes.saved_sizes.keys():
        refuse_resizing(signature, shapes, f"the original runs at no other {listed(stuck)}")
    warnings = [f"{symbol} is free, but could be checked only at {size}." for symbol, size in stuck.items()]
    fixed = [
        label(node) for node in model.graph if node.op_type == "Resize" and constant(input_at(node, 3)) is not None
    ]
    if fixed and signature.saved_shapes:
        warnings.append(f"As in the original, {listed(fixed)} resizes to one fixed size, whatever the input's is.")
    return warnings
