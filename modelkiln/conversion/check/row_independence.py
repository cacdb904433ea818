"""Find out whether a model takes each example by itself, and which node keeps it from that."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import computed_from, label
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.core.trial import Call

_NOTICEABLE = 1e-4  # Of a tensor's largest value. Rounding depends on an example's place in the batch, too.
_HALF_PRECISION_STEPS = 4


def rows_are_independent(runner: OnnxRunner, calls: Iterable[Call], inputs: Collection[str]) -> bool | None:
    """Whether a row of `inputs` gets the same results alone as among others. None if no call can show it.

    A call's expected outputs may be missing. Where they are there and agree, the whole batch need not run again.
    """
    for call in calls:
        feed, count = call.feed, min(len(call.feed[name]) for name in inputs)
        if count < 2 or all(np.array_equal(feed[name][0], feed[name][count - 1]) for name in inputs):
            continue
        together = call.expected or _results(runner, feed)
        if together is None:
            continue
        # Two rows, since either alone may be the one that decides a maximum, or the first of a running sum.
        rows = (slice(0, 1), slice(count - 1, count))
        alone = [(row, _results(runner, feed | {name: feed[name][row] for name in inputs})) for row in rows]
        # The original's outputs may differ from the runner's by more than is noticeable here.
        return _agree(together, alone, count) or (bool(call.expected) and _agree(_results(runner, feed), alone, count))
    return None


def _results(runner: OnnxRunner, feed: Tensors) -> Tensors | None:
    """The runner's outputs, or None if it refuses the feed."""
    try:
        return runner.run(feed, runner.output_names)
    except RunOutOfMemory:
        raise
    except RunError:
        return None


def _agree(together: Tensors | None, alone: list[tuple[slice, Tensors | None]], count: int) -> bool:
    return together is not None and all(
        own is not None and results.shape[:1] == (count,) and _is_the_same(results[row], own[name], results)
        for row, own in alone
        for name, results in together.items()
    )


def _is_the_same(row: Array, alone: Array, every_row: Array) -> bool:
    if row.shape != alone.shape or row.dtype.kind != "f":
        return np.array_equal(row, alone)
    share = max(_NOTICEABLE, _HALF_PRECISION_STEPS * float(np.finfo(row.dtype).eps))
    margin = share * float(np.abs(every_row[np.isfinite(every_row)]).max(initial=0))
    return np.allclose(alone, row, rtol=0, atol=margin, equal_nan=True)


def mixing_node(model: ir.Model, shapes: InputShapes, feed: Tensors, seconds: float) -> str | None:
    """A sentence on the first node whose results depend on several examples, or on their order.

    `model` has a free batch, and `feed` has more examples than the model's own batch size.
    """
    model = model.clone()
    from_inputs = computed_from(model.graph, model.graph.inputs, by_value=True)
    tensors = [
        value
        for node in model.graph
        for value in node.outputs
        if value in from_inputs
        and value.name
        and isinstance(value.type, ir.TensorType)
        and value.type.dtype.name != "STRING"
    ]
    model.graph.outputs[:] = tensors
    names = [str(value.name) for value in tensors]
    rows, spare = list(range(max(shapes.own_batch or 0, 2))), -1
    orders = (rows, [spare, *rows[1:]], [0, spare, *rows[2:]], [*rows[1:], 0])
    try:
        runner = OnnxRunner(onnx_files.save_draft(model), seconds, literal=True)
        runs = [runner.run(shapes.take(feed, order), names) for order in orders]
    except RunError:
        return None
    for value, name in zip(tensors, names, strict=True):
        if fault := _fault(*(run[name].astype(np.float64) for run in runs)):
            node = value.producer()
            assert node is not None
            return f"{node.op_type} at {label(node)} {fault}."
    return None


def _fault(plain: Array, first_replaced: Array, second_replaced: Array, rotated: Array) -> str | None:
    if not plain.size or {first_replaced.shape, second_replaced.shape, rotated.shape} != {plain.shape}:
        return None
    margin = _NOTICEABLE * np.abs(plain[np.isfinite(plain)]).max(initial=0)
    with np.errstate(invalid="ignore"):
        if ((np.abs(first_replaced - plain) > margin) & (np.abs(second_replaced - plain) > margin)).any():
            return "mixes the examples of a batch"
        if (np.abs(np.sort(rotated, axis=None) - np.sort(plain, axis=None)) > margin).any():
            return "treats each example by its place in the batch"
    return None
