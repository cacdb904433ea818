"""Export a frozen graph with tf2onnx."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf
from onnx import version_converter
from tf2onnx import optimizer, tf_loader, tfonnx

from modelkiln.contract.errors import gist, listed
from modelkiln.conversion.sources.interface import Effort, ExportError, Shapes, probe_name
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.nodes import make_node, make_placeholder
from modelkiln.conversion.sources.tensorflow.graph.reading import graph_from_proto

_CUT_IT_OFF = "Try another `opset`, or leave that part out with `inputs` or `outputs`."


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

    with _failed_nodes() as failed:
        try:
            model = _convert(graph.to_proto(), list(inputs), list(results), frozen, min(opset, NEWEST_OPSET), effort)
        except Exception as error:  # tf2onnx raises whatever its handlers trip over.
            where = listed(f"{graph.nodes[name].op} at {name}" if name in graph.nodes else name for name in failed)
            message = f"The exporter cannot convert {where or 'this graph'}: {gist(error)}"
            raise ExportError("unsupported_op", message, _CUT_IT_OFF, nodes=failed) from error
    return _finish(model, inputs | results, opset)


def _convert(
    proto: Any, inputs: list[str], outputs: list[str], frozen: Frozen, opset: int, effort: Effort
) -> onnx.ModelProto:
    with tf.Graph().as_default():
        simplified = graph_from_proto(tf_loader.tf_optimize(inputs, outputs, proto))
    with tf.Graph().as_default() as imported, repairs.applied(effort):
        tf.graph_util.import_graph_def(simplified.pruned([*inputs, *outputs]).to_proto(), name="")
        converted = tfonnx.process_tf_graph(
            imported,
            opset=opset,
            input_names=inputs,
            output_names=outputs,
            custom_op_handlers=repairs.handlers(opset, frozen.tables),
        )
        if effort is Effort.OPTIMISED:
            # Catching errors would copy the graph, weights included, before each pass. A retry costs less.
            converted = optimizer.optimize_graph(converted, catch_errors=False)
        model: onnx.ModelProto = converted.make_model("")
    return model


@contextlib.contextmanager
def _failed_nodes() -> Iterator[list[str]]:
    """tf2onnx raises a handler's error bare, and names the node only in its log."""
    names: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Failed to convert node") and isinstance(record.args, tuple):
            names.append(str(record.args[0]))
        return True

    tfonnx.logger.addFilter(note)
    try:
        yield names
    finally:
        tfonnx.logger.removeFilter(note)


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
