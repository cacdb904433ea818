"""Find the node that keeps a model from taking each example by itself."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion import onnx_files
from modelkiln.conversion.input_shapes import InputShapes
from modelkiln.conversion.rewrite.operators import computed_from, label
from modelkiln.conversion.runtime import OnnxRunner
from modelkiln.conversion.sources.interface import Array, RunError, Tensors

_NOTICEABLE = 1e-4  # Of a tensor's largest value. Rounding depends on an example's place in the batch, too.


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
