"""Make an ONNX graph begin and end where the options say."""

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.conversion.core.input_shapes import normal_dtype
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.operators import RECURRENT, computed_from
from modelkiln.conversion.passes import tidy

_KEEPS_LEADING_AXES = {
    *("Add", "Cast", "Div", "Dropout", "Identity", "LayerNormalization", "MatMul", "Mul", "Relu", "Sub", "Tanh"),
}


def drop_weights_from_inputs(model: ir.Model, options: Options) -> list[str]:
    """Old exporters list them there, which stops a runtime from folding them."""
    asked = {entry.name for entry in options.inputs}
    weights = [value for value in model.graph.inputs if value.is_initializer() and value.name not in asked]
    model.graph.inputs[:] = [value for value in model.graph.inputs if value not in weights]
    for value in model.graph.inputs:
        if value.is_initializer():
            model.graph.initializers.pop(str(value.name))
            value.const_value = None
    return [f"Took {len(weights)} weights off the list of inputs."] if weights else []


def fix_constants(model: ir.Model, options: Options) -> list[str]:
    inputs, changes = {str(value.name): value for value in model.graph.inputs}, []
    for typed, given in options.constants.items():
        value = inputs[match_name(typed, inputs, "input")]
        try:
            content = np.asarray(given, (value.dtype or ir.DataType.FLOAT).numpy())
            if value.shape is not None and content.ndim < len(value.shape):
                content = np.broadcast_to(content, [size if isinstance(size, int) else 1 for size in value.shape])
        except (ValueError, TypeError, OverflowError) as error:
            message = f"{value.name} cannot be fixed at {given!r:.80}: {gist(error)}"
            raise ModelkilnError("invalid_options", message, "Give a value of its type and shape.") from error
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(content.copy(), name=value.name), ir.Shape(content.shape)
        model.graph.register_initializer(value)
        changes.append(f"Fixed {value.name} at {given!r:.80}, as `constants` asks.")
    return changes


def cut(model: ir.Model, options: Options, in_use: set[ir.Value]) -> None:
    """Shapes have been inferred. `in_use` has the inputs that the upload itself uses."""
    graph = model.graph
    results = [value for node in graph for value in node.outputs if value.name]
    tensors = {str(value.name): value for value in (*graph.inputs, *results, *graph.outputs)}
    if options.outputs:
        names = dict.fromkeys(match_name(name, tensors, "tensor") for name in options.outputs)
        graph.outputs[:] = [tensors[name] for name in names]
    asked = []
    for entry in options.inputs:
        value = tensors[match_name(entry.name, tensors, "tensor")]
        asked.append(value if value.is_graph_input() else _as_input(graph, value, entry))
    tidy.prune(model)
    needed = [value for value in graph.inputs if value.uses() or value.is_graph_output()]
    is_cut = options.outputs or not in_use.issuperset(asked)
    if is_cut and (idle := [str(value.name) for value in asked if value not in needed]):
        message = f"The outputs ({listed(str(value.name) for value in graph.outputs)}) do not depend on {listed(idle)}."
        raise ModelkilnError("invalid_options", message, "Correct `inputs` or `outputs`.")
    # An input that the upload ignores stays, since its callers feed it.
    graph.inputs[:] = [value for value in graph.inputs if value in needed or not (is_cut or value in in_use)]


def _as_input(graph: ir.Graph, value: ir.Value, entry: InputOption) -> ir.Value:
    if value.is_graph_output():
        message = f"{value.name} cannot be both an input and an output."
        raise ModelkilnError(
            "invalid_options", message, "Name a later tensor in `outputs`, or an earlier one in `inputs`."
        )
    stated = np.dtype(normal_dtype(entry.dtype or "float32"))
    name, value.name = value.name, f"{value.name}_cut_off"
    sizes = None if value.shape is None else [None if "unk__" in str(size) else size for size in value.shape]
    new = ir.val(name, value.dtype or ir.DataType.from_numpy(stated), None if sizes is None else ir.Shape(sizes))
    value.replace_all_uses_with(new)
    graph.inputs.append(new)
    return new


def batch_axes(model: ir.Model) -> dict[str, int]:
    """A recurrent layer has its batch second, in its sequence and its states. So have inputs that go straight there."""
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
        if not (
            node.op_type in _KEEPS_LEADING_AXES or is_embedding or (is_state and node.op_type in ("Slice", "Split"))
        ):
            break
        value = next((operand for operand in node.inputs if operand in from_inputs), None)
    return value
