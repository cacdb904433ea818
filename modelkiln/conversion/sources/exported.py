"""What the sources share whose framework has an exporter of its own, and no way to fetch inner tensors."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from modelkiln.contract.errors import listed
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import is_standard, label
from modelkiln.conversion.sources.interface import Effort, ExportError, RunError, Tensors


class WholeModelOnly:
    efforts: Sequence[Effort] = (Effort.OPTIMISED, Effort.LITERAL)

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        raise RunError("its inner tensors cannot be fetched")

    def inner_tensors(self) -> Mapping[str, str]:
        return {}

    def frozen_graph(self) -> bytes | None:
        return None


def refuse_leftovers(model: ir.Model, hint: str) -> None:
    InlinePass()(model)
    if leftovers := [node for node in model.graph.all_nodes() if not is_standard(node)]:
        places = listed(f"{node.op_type} at {label(node)}" for node in leftovers)
        message = f"These operators cannot be converted to ONNX as this graph uses them: {places}."
        raise ExportError("unsupported_op", message, hint, nodes=[label(node) for node in leftovers])


def name_ends(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Give the graph's inputs and outputs these names, in order. Inner tensors that have them are renamed."""
    graph, editor = model.graph, GraphEditor(model, "end")
    for position, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:  # Each name needs a tensor to itself.
            copy = editor.node("Identity", value)
            copy.outputs[0].type = value.type
            graph.append(copy)
            graph.outputs[position] = copy.outputs[0]
    names = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*inner, *graph.initializers.values()):
        if value.name in names.values() and value not in names:
            value.name = f"{value.name}_inner"
    for value, name in names.items():
        value.name = name
