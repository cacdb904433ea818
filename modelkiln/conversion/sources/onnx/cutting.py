"""Make an ONNX graph begin and end where the options say."""

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.conversion.core.input_shapes import normal_dtype
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes import RemoveUnusedNodesPass


def drop_weights_from_inputs(model: ir.Model, options: Options) -> list[str]:
    """Take the weights off the list of inputs, and return their names. A runtime cannot fold those on it.

    onnx-ir's RemoveInitializersFromInputsPass cannot leave the ones that the caller wants as inputs.
    """
    asked = {entry.name for entry in options.inputs}
    weights = [value for value in model.graph.inputs if value.is_initializer() and value.name not in asked]
    model.graph.inputs[:] = [value for value in model.graph.inputs if value not in weights]
    for value in model.graph.inputs:
        if value.is_initializer():
            model.graph.initializers.pop(str(value.name))
            value.const_value = None
    return [str(value.name) for value in weights]


def asked_constants(model: ir.Model, options: Options) -> Tensors:
    """The values in `constants` by input, each with that input's type and rank."""
    inputs, constants = {str(value.name): value for value in model.graph.inputs}, {}
    for typed, given in options.constants.items():
        value = inputs[match_name(typed, inputs, "input")]
        try:
            content = np.asarray(given, (value.dtype or ir.DataType.FLOAT).numpy())
            if value.shape is not None and content.ndim < len(value.shape):
                content = np.broadcast_to(content, [size if isinstance(size, int) else 1 for size in value.shape])
        except (ValueError, TypeError, OverflowError) as error:
            message = f"{value.name} cannot be fixed at {given!r:.80}: {gist(error)}"
            raise ModelkilnError("invalid_options", message, "Give a value of its type and shape.") from error
        constants[str(value.name)] = content.copy()
    return constants


def fix_constants(model: ir.Model, constants: Tensors) -> None:
    """Turn these inputs into initializers."""
    for value in [value for value in model.graph.inputs if value.name in constants]:
        content = constants[str(value.name)]
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(content, name=value.name), ir.Shape(content.shape)
        model.graph.register_initializer(value)


def cut(model: ir.Model, options: Options, in_use: set[ir.Value]) -> None:
    """Cut a graph whose shapes have been inferred. `in_use` has the inputs that the upload itself uses."""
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
    RemoveUnusedNodesPass()(model)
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
