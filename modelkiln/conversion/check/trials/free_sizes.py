"""Hold each free dimension to having been checked at more than one size."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.conversion.check.reference import Reference, Trial
from modelkiln.conversion.core.input_shapes import InputShapes, cannot_become
from modelkiln.conversion.core.operators import constant, input_at, label
from modelkiln.conversion.passes.shape_inference import BATCH
from modelkiln.conversion.sources.interface import RunError, Source

_CROPS = (0.7, 0.75, 0.5)


def sizes_tried(shapes: InputShapes, trials: Sequence[Trial]) -> dict[str, list[int]]:
    tried = defaultdict(set)
    for trial in trials:
        for name, shape in shapes.shapes.items():
            for symbol, size in zip(shape, trial.feed[name].shape, strict=True):
                if isinstance(symbol, str) and symbol != BATCH:
                    tried[symbol].add(size)
    return {symbol: sorted(sizes) for symbol, sizes in tried.items()}


def cropped_trial(trial: Trial, shapes: InputShapes, reference: Reference) -> list[Trial]:
    """Samples have one size. A part of them gives the free dimensions another, if the original takes it."""
    for share in _CROPS if shapes.free_sizes else ():
        feed = {}
        for name, array in trial.whole_feed.items():
            ends = [
                math.ceil(size * share) if at in shapes.free_sizes else size
                for at, size in zip(shapes.shapes[name], array.shape, strict=True)
            ]
            feed[name] = np.asarray(array[tuple(map(slice, ends))], array.dtype, order="C")
        with contextlib.suppress(RunError):
            return [reference.trial(f"a part of {trial.description}", trial.batch or 1, feed)]
    return []


def refuse_resizing(source: Source, shapes: InputShapes, why: str) -> None:
    """Raises if the caller asked for other sizes than the upload has."""
    for name, saved in source.traits.saved_shapes.items():
        raise cannot_become(name, saved, shapes.with_batch(shapes.batch_symbol)[name], why)


def size_warnings(source: Source, shapes: InputShapes, tried: dict[str, list[int]], model: ir.Model) -> list[str]:
    stuck = {symbol: sizes[0] for symbol, sizes in tried.items() if len(sizes) < 2}
    if stuck.keys() & shapes.saved_sizes.keys():
        refuse_resizing(source, shapes, f"the original runs at no other {listed(stuck)}")
    warnings = [f"{symbol} is free, but could be checked only at {size}." for symbol, size in stuck.items()]
    fixed = [
        label(node) for node in model.graph if node.op_type == "Resize" and constant(input_at(node, 3)) is not None
    ]
    if fixed and source.traits.saved_shapes:
        warnings.append(f"As in the original, {listed(fixed)} resizes to one fixed size, whatever the input's is.")
    return warnings
