"""Simplifications that channels-last models need, and that ONNX Runtime's optimiser lacks."""

import math

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor, set_inputs
from modelkiln.conversion.core.operators import constant, input_at


def fuse(model: ir.Model) -> None:
    editor = GraphEditor(model, "fused")
    for node in list(model.graph):
        if node.op_type == "MaxPool":
            _take_in_the_padding(node)
        elif node.op_type in ("Gemm", "MatMul"):
            _take_in_the_transpose(node, editor)
        elif node.op_type == "ReduceMean":
            _as_global_pooling(node, editor)


def _only_source(value: ir.Value | None, operator: str) -> ir.Node | None:
    """The node that makes `value`, if it is of this kind and serves nothing else."""
    node = value.producer() if value is not None and len(value.uses()) == 1 and not value.is_graph_output() else None
    return node if node is not None and node.op_type == operator else None


def _take_in_the_padding(pool: ir.Node) -> None:
    """After a ReLU, zeros never win a maximum, so they equal the pool's own padding."""
    pad, settings = _only_source(pool.inputs[0], "Pad"), pool.attributes
    amounts = constant(input_at(pad, 1)) if pad else None
    if (
        pad is None
        or amounts is None
        or any(pad.inputs[2:])
        or pad.attributes.get_string("mode", "constant") != "constant"
    ):
        return
    source = pad.inputs[0].producer() if pad.inputs[0] else None
    is_plain = settings.get_string("auto_pad", "NOTSET") == "NOTSET" and not settings.get_int("ceil_mode")
    if not (source and source.op_type == "Relu" and is_plain and len(pool.outputs) == 1):
        return
    ends, window = amounts.reshape(2, -1), list(settings.get_ints("kernel_shape") or ())
    total = ends[:, 2:] + np.reshape(settings.get_ints("pads") or [0] * 2 * len(window), (2, -1))
    if (
        not ends[:, :2].any()
        and ends.min() >= 0
        and (total < window).all()
        and max(settings.get_ints("dilations") or [1]) == 1
    ):
        settings.add(ir.AttrInt64s("pads", total.ravel().tolist()))
        pool.replace_input_with(0, pad.inputs[0])


def _take_in_the_transpose(layer: ir.Node, editor: GraphEditor) -> None:
    """Features that are turned, flattened and multiplied need no turning, if the weights' rows are turned instead."""
    reshape, weights = _only_source(layer.inputs[0], "Reshape"), constant(layer.inputs[1])
    transpose = _only_source(reshape.inputs[0], "Transpose") if reshape else None
    is_plain = not (layer.attributes.get_int("transA") or layer.attributes.get_int("transB"))
    if (
        not (reshape and transpose and is_plain)
        or weights is None
        or weights.ndim != 2
        or not layer.inputs[1]
        or len(layer.inputs[1].uses()) > 1
    ):
        return
    order, turned, target = (
        list(transpose.attributes.get_ints("perm") or [1]),
        transpose.outputs[0].shape,
        constant(reshape.inputs[1]),
    )
    sizes = [size for size in (turned or ())[1:] if isinstance(size, int)]
    if (
        order[0]
        or len(sizes) != len(order) - 1
        or math.prod(sizes) != len(weights)
        or target is None
        or len(target) != 2
        or not target[1]
    ):
        return
    rows = np.arange(len(weights)).reshape(sizes).transpose(np.argsort(order[1:])).ravel()
    layer.replace_input_with(1, editor.constant(weights[rows]))
    reshape.replace_input_with(0, transpose.inputs[0])


def _as_global_pooling(mean: ir.Node, editor: GraphEditor) -> None:
    """Runtimes pool in their own channel layout, where a mean would first have the whole image rearranged."""
    image, given = mean.inputs[0], constant(input_at(mean, 1))
    axes = mean.attributes.get_ints("axes") or ([] if given is None else given.tolist())
    if (
        image is None
        or image.dtype != ir.DataType.FLOAT
        or len(image.shape or ()) != 4
        or sorted(axis % 4 for axis in axes) != [2, 3]
    ):
        return
    keeps_axes = mean.attributes.get_int("keepdims") != 0
    mean.attributes.clear()
    mean.op_type = "GlobalAveragePool" if keeps_axes else "Flatten"
    set_inputs(mean, image if keeps_axes else editor.before(mean, "GlobalAveragePool", image))
