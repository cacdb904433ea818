"""Give a loop that counts its steps a trip count."""

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass

_FIRST_STATE = 2  # Among a loop's inputs and its body's, after the count and the condition.


class LoopTripCountPass(NodeRewritePass):
    """Replace the condition `counter < limit` with a trip count, without which TensorRT cannot stack results."""

    operators = ("Loop",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        body = node.attributes["body"].as_graph()
        if node.inputs[0] is not None or (limit := _limit_of(node, body)) is None:
            return False
        node.replace_input_with(0, editor.before(node, "Cast", limit, to=ir.DataType.INT64))
        body.append(go_on := editor.node("Identity", body.inputs[1]))
        go_on.outputs[0].type, go_on.outputs[0].shape = body.outputs[0].type, body.outputs[0].shape
        body.outputs[0] = go_on.outputs[0]
        return True


def _origin(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) and node.op_type in ("Cast", "Identity"):
        value = node.inputs[0]
    return value


def _limit_of(loop: ir.Node, body: ir.Graph) -> ir.Value | None:
    """The limit in the graph around the loop, if the condition is `counter + 1 < limit` and counting starts at 0."""
    condition = _origin(body.outputs[0])
    test = condition.producer() if condition else None
    if test is None or test.op_type != "Less":
        return None
    advanced, limit = map(_origin, test.inputs)
    step = advanced.producer() if advanced else None
    if step is None or step.op_type != "Add" or limit is None or not (limit.dtype and limit.dtype.is_integer()):
        return None
    # Each state's first value and its next one.
    states = {
        value: (start, _origin(following))
        for value, start, following in zip(
            body.inputs[_FIRST_STATE:], loop.inputs[_FIRST_STATE:], body.outputs[1:], strict=False
        )
    }
    start, following = states.get(step.inputs[0], (None, None)) if step.inputs[0] else (None, None)
    if following is not advanced or not _is(start, 0) or not _is(step.inputs[1], 1):
        return None
    if limit in states:
        return states[limit][0] if states[limit][1] is limit else None
    return limit if limit.graph is not body else None


def _is(value: ir.Value | None, number: int) -> bool:
    content = constant(value)
    return content is not None and content.shape == () and content.item() == number
