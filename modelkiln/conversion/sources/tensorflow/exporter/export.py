"""Export a frozen graph with tf2onnx."""

import logging
from collections.abc import Sequence

import onnx
import onnx_ir as ir
import tensorflow as tf
from onnx import version_converter
from tf2onnx import optimizer, tf_loader, tfonnx

from modelkiln.contract.errors import gist, listed
from modelkiln.conversion.sources.interface import Effort, ExportError, Shapes, probe_name
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.repairs import arrays, bfloat16, control_flow
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.nodes import make_node, make_placeholder
from modelkiln.conversion.sources.tensorflow.graph.operators import WHILES
from modelkiln.conversion.sources.tensorflow.graph.reading import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.view import Graph

_CUT_IT_OFF = "Try another `opset`, or leave that part out with `inputs` or `outputs`."

_log = logging.getLogger(__name__)


def export(frozen: Frozen, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str]) -> onnx.ModelProto:
    graph = frozen.graph.copy()
    for name, node in frozen.inputs.items():
        graph.put(make_placeholder(node, graph.nodes[node].attr["dtype"].type, shapes[name]))
    # Ends of our own give each result a tensor to itself, even where two names stand for one.
    results = {}
    for number, (name, tensor) in enumerate([*frozen.outputs.items(), *((probe_name(t), t) for t in exposed)]):
        end = make_node(graph.unused_name(f"result_{number}"), "Identity", [tensor], T=graph.dtype(tensor) or 0)
        graph.put(end)
        results[f"{end.name}:0"] = name
    inputs = {f"{node}:0": name for name, node in frozen.inputs.items()}

    try:
        with tf.Graph().as_default():
            simplified = graph_from_proto(tf_loader.tf_optimize(list(inputs), list(results), graph.to_proto()))
    except (ValueError, tf.errors.OpError) as error:
        raise ExportError(
            "unsupported_op", f"TensorFlow refuses the frozen graph: {gist(error)}", _CUT_IT_OFF
        ) from error
    bfloat16.widen(simplified)
    control_flow.gate_constant_branches(simplified)
    control_flow.separate_function_names(simplified)

    def convert(plain_arrays: bool) -> onnx.ModelProto:
        try:
            prepared = arrays.as_plain_tensors(simplified) if plain_arrays else simplified
            model = _convert(prepared, list(inputs), list(results), frozen, min(opset, NEWEST_OPSET), effort)
        except Exception as error:  # tf2onnx raises whatever it trips over.
            raise _refusal(error, simplified) from error
        return _finish(model, inputs | results, opset)

    if not arrays.has_arrays(simplified):
        return convert(plain_arrays=False)
    if effort is not Effort.LITERAL:
        try:  # tf2onnx's own way with arrays gives the better graph, where it works.
            return convert(plain_arrays=False)
        except ExportError as error:
            _log.info("Trying again with TensorArrays as plain tensors: %s", error)
    return convert(plain_arrays=True)


def _convert(
    graph: Graph, inputs: list[str], outputs: list[str], frozen: Frozen, opset: int, effort: Effort
) -> onnx.ModelProto:
    with tf.Graph().as_default() as imported, repairs.applied(effort, frozen.tables):
        tf.graph_util.import_graph_def(graph.pruned([*inputs, *outputs]).to_proto(), name="")
        converted = tfonnx.process_tf_graph(imported, opset=opset, input_names=inputs, output_names=outputs)
        if effort is Effort.OPTIMISED:
            # Catching errors would copy the graph, weights included, before each pass. A retry costs less.
            converted = optimizer.optimize_graph(converted, catch_errors=False)
        model: onnx.ModelProto = converted.make_model("")
    return model


def _refusal(error: Exception, graph: Graph) -> ExportError:
    if isinstance(error, repairs.NodeError):
        return ExportError("unsupported_op", f"The exporter cannot convert {error}", _CUT_IT_OFF)
    loops = [f"{node.op} at {node.name}" for node in graph if node.op in ("LoopCond", *WHILES)]
    suspects = f" Its loops are the likely cause: {listed(loops)}." if loops else ""
    return ExportError(
        "unsupported_op", f"The exporter cannot convert this graph: {gist(error).rstrip('.')}.{suspects}", _CUT_IT_OFF
    )


def _finish(proto: onnx.ModelProto, names: dict[str, str], opset: int) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    leftovers = [node for node in model.graph.all_nodes() if not onnx.defs.has(node.op_type, node.domain)]
    if leftovers:
        places = listed(f"{node.op_type} at {node.name}" for node in leftovers)
        message = f"These operators cannot be converted to ONNX as this graph uses them: {places}."
        raise ExportError("unsupported_op", message, _CUT_IT_OFF, nodes=[node.name for node in leftovers])

    renamed = {value: names[str(value.name)] for value in (*model.graph.inputs, *model.graph.outputs)}
    inner = (value for node in model.graph.all_nodes() for value in node.outputs if value not in renamed)
    for value in [*inner, *model.graph.initializers.values()]:
        if value.name in names.values() and value not in renamed:
            value.name = f"{value.name}_inner"
    for value, name in renamed.items():
        value.name = name
    proto = ir.to_proto(model)
    if opset <= NEWEST_OPSET:
        return proto
    try:
        return version_converter.convert_version(proto, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        message = f"The model cannot be raised from opset {NEWEST_OPSET} to {opset}: {gist(error)}"
        raise ExportError("invalid_options", message, f"Ask for opset {NEWEST_OPSET}, or leave `opset` out.") from error
