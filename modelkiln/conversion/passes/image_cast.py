"""Cast a uint8 image before it is rearranged."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant

_MOVES = {
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Pad", "Reshape"),
    *("ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_ENDS = {"Cast", "Shape", "Size"}


class CastImagesFirstPass(ir.passes.InPlacePass):
    """Move the Cast of a uint8 input before whatever only rearranges it, since TensorRT cannot move uint8.

    Every uint8 value is exact in float32, so no result changes.
    """

    def __init__(self) -> None:
        self.images: list[str] = []  # Once it has run: the inputs that it changed.

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for image in (value for value in model.graph.inputs if value.dtype == ir.DataType.UINT8):
            if moves := _moves_before_the_casts(image):
                _widen(model, image, moves)
                self.images.append(str(image.name))
        return ir.passes.PassResult(model, modified=bool(self.images))


def _moves_before_the_casts(image: ir.Value) -> list[ir.Node]:
    """The nodes that rearrange the image, or none unless that and casting is all that is done with it."""
    assert image.graph is not None
    reached, moves = {image}, []
    for node in image.graph:
        if node.op_type in _ENDS or reached.isdisjoint(node.inputs):
            continue
        is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
        others = (value for value in node.inputs if value and value not in reached and value.dtype == image.dtype)
        if not (node.op_type in _MOVES or is_nearest) or any(constant(value) is None for value in others):
            return []
        moves.append(node)
        reached.update(node.outputs)
    users = (node for value in reached for node in value.consumers())
    escapes = any(value.is_graph_output() for value in reached) or any(node.graph is not image.graph for node in users)
    return [] if escapes else moves


def _widen(model: ir.Model, image: ir.Value, moves: list[ir.Node]) -> None:
    editor = GraphEditor(model, "image")
    wide = editor.before(moves[0], "Cast", image, to=ir.DataType.FLOAT)
    for node in moves:
        for position, value in enumerate(node.inputs):
            if value is image:
                node.replace_input_with(position, wide)
            elif (content := constant(value)) is not None and content.dtype == np.uint8:
                node.replace_input_with(position, editor.constant(content.astype(np.float32)))
        for value in node.outputs:
            value.type = ir.TensorType(ir.DataType.FLOAT)
