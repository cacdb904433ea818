"""Make a graph begin and end where the options say."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.conversion.core.input_shapes import normal_dtype
from modelkiln.conversion.core.names import match_name


class CutPass(ir.passes.InPlacePass):
    """Cut a graph whose shapes have been inferred. `in_use` has the inputs that the upload itself uses."""

    def __init__(self, options: Options, in_use: set[ir.Value]) -> None:
        self._options, self._in_use = options, in_use

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, options, in_use = model.graph, self._options, self._in_use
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
            message = (
                f"The outputs ({listed(str(value.name) for value in graph.outputs)}) do not depend on {listed(idle)}."
            )
            raise ModelkilnError("invalid_options", message, "Correct `inputs` or `outputs`.")
        # An input that the upload ignores stays, since its callers feed it.
        graph.inputs[:] = [value for value in graph.inputs if value in needed or not (is_cut or value in in_use)]
        return ir.passes.PassResult(model, modified=True)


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
