"""Prove that a transform's length is fixed where its exporter could not, as when it is read from a tensor's shape."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor, set_inputs
from modelkiln.conversion.core.operators import input_at
from modelkiln.conversion.passes.complex_numbers.finding import is_marker
from modelkiln.conversion.passes.shape_inference import InferShapesPass


def fix_lengths(model: ir.Model) -> None:
    """State each length that ONNX's shape inference finds. One that is found may show others."""
    while any(map(_is_open, _markers(model))) and _fix_some(model):
        pass


def _markers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_marker(node)]


def _is_open(node: ir.Node) -> bool:
    has_own_size = "size" in node.attributes and len(node.inputs) == 1
    return node.op_type == "Fourier" and "length" not in node.attributes and not has_own_size


def _fix_some(model: ir.Model) -> bool:
    twin = model.clone()
    editor = GraphEditor(twin, "lengths")
    probes = [_stand_in(node, editor) for node in _markers(twin)]
    InferShapesPass()(twin)
    is_changed = False
    for node, probe in zip(_markers(model), probes, strict=True):
        if _is_open(node) and probe is not None and probe.shape and isinstance(length := probe.shape[0], int):
            node.attributes.add(ir.AttrInt64("length", length))
            node.resize_inputs(1)
            is_changed = True
    return is_changed


def _stand_in(node: ir.Node, editor: GraphEditor) -> ir.Value | None:
    """Make a node a standard one whose result has the same shape. For a transform, returns a vector of its length."""
    attributes, operator, signal = dict(node.attributes), node.op_type, node.inputs[0]
    assert signal is not None
    node.domain, node.op_type = "", "Sum"
    node.attributes.clear()
    if operator != "Fourier":
        return None
    length: ir.Value | list[int]
    if (given := input_at(node, 1)) is not None:
        length = editor.before(node, "Unsqueeze", given, [0])
    elif stated := attributes.get("length") or attributes.get("size"):
        length = [stated.as_int()]
    else:
        length = editor.before(node, "Gather", editor.before(node, "Shape", signal), [attributes["axis"].as_int()])
    bins = length
    if attributes["onesided"].as_int() and not attributes["inverse"].as_int():
        halved = editor.before(node, "Add", editor.before(node, "Div", length, [2]), [1])
        bins = [length[0] // 2 + 1] if isinstance(length, list) else halved  # Inference computes no quotient.
    zero = ir.tensor(np.zeros(1, np.int64))
    node.op_type = "Gather"
    node.attributes.add(attributes["axis"])
    set_inputs(node, signal, editor.before(node, "ConstantOfShape", bins, value=zero))
    return editor.before(node, "ConstantOfShape", length, value=zero)
