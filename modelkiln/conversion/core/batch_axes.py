"""Where the batch is in a model's tensors, when that is not their first axis."""

from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.conversion.core.operators import RECURRENT, computed_from

_KEEPS_LEADING_AXES = {
    *("Add", "Cast", "Div", "Dropout", "Identity", "LayerNormalization", "MatMul", "Mul", "Relu", "Sub", "Tanh"),
}


@dataclass(frozen=True)
class BatchAxis:
    """The axis of a tensor that holds the batch."""

    index: int
    size: int  # At the model's own batch size. It is a multiple of that where the batch is merged with another axis.
    outside: int = 1  # How many of the axis's steps lie outside the batch: [time * batch] has `time`.


# Where each output has the batch. None is an output that is the same for every example.
Layouts = dict[str, BatchAxis | None]


def recurrent_batch_axes(model: ir.Model) -> dict[str, int]:
    """The inputs whose batch is second, because they go straight into a recurrent layer's sequence or states."""
    found = {}
    from_inputs = computed_from(model.graph, model.graph.inputs, by_value=True)
    for node in model.graph:
        if node.op_type in RECURRENT and not node.attributes.get_int("layout", 0):
            for position, value in enumerate(node.inputs):
                origin = _origin(value, from_inputs, is_state=position > 0) if position in (0, 5, 6) else None
                if origin is not None and origin.is_graph_input() and len(origin.shape or ()) > 1:
                    found[str(origin.name)] = 1
    return found


def _origin(value: ir.Value | None, from_inputs: set[ir.Value], *, is_state: bool) -> ir.Value | None:
    while value is not None and (node := value.producer()):
        is_embedding = node.op_type == "Gather" and node.inputs[0] not in from_inputs
        sorts_the_batch = node.op_type == "Gather" and _is_by_rank(node.inputs[1])  # As packing does.
        splits_states = is_state and node.op_type in ("Slice", "Split")
        if not (node.op_type in _KEEPS_LEADING_AXES or is_embedding or sorts_the_batch or splits_states):
            break
        value = next((operand for operand in node.inputs if operand in from_inputs), None)
    return value


def _is_by_rank(indices: ir.Value | None) -> bool:
    while indices is not None and (node := indices.producer()):
        if node.op_type not in ("Cast", "Identity"):
            return node.op_type == "TopK"
        indices = node.inputs[0]
    return False
