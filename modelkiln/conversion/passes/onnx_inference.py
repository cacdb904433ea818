"""Run ONNX's own inference of shapes and types on a model.

onnx-ir's pass for that takes quadratic time in the number of weights, and builds the whole model a second time.
"""

import logging

import onnx
import onnx_ir as ir

from modelkiln.conversion.core.onnx_files import INLINE_BYTES

_log = logging.getLogger(__name__)


class OnnxInferencePass(ir.passes.InPlacePass):
    """Fill in what ONNX can infer, and leave the rest as it is. A model that it refuses stays unchanged."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        try:
            inferred = onnx.shape_inference.infer_shapes(_without_large_weights(model), data_prop=True)
        except MemoryError:
            raise
        except Exception as error:  # It raises whatever it trips over.
            _log.warning("No shapes were inferred: %s", error)
            return ir.passes.PassResult(model, modified=False)
        _take_over(inferred.graph, model.graph)
        return ir.passes.PassResult(model, modified=True)


def _without_large_weights(model: ir.Model) -> onnx.ModelProto:
    """The model with each weight as an input too. A large one is only that, since no shape depends on its values."""
    graph, weights = model.graph, list(model.graph.initializers.values())
    for value in (value for value in weights if value.const_value is not None):
        assert value.const_value is not None
        value.shape = ir.Shape(value.const_value.shape.numpy()) if value.shape is None else value.shape
        value.dtype = value.dtype or value.const_value.dtype
    large = [value for value in weights if value.const_value is None or value.const_value.nbytes > INLINE_BYTES]
    for value in large:
        graph.initializers.pop(str(value.name))
    try:
        proto = ir.serde.serialize_model(model)
    finally:
        for value in large:
            graph.initializers.add(value)
    proto.graph.input.extend(ir.serde.serialize_value(value) for value in weights if not value.is_graph_input())
    return proto


def _take_over(inferred: onnx.GraphProto, graph: ir.Graph) -> None:
    values = {value.name: value for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    for info in (*inferred.input, *inferred.value_info, *inferred.output):
        if (value := values.get(info.name)) is None:
            continue
        if (shape := ir.serde.deserialize_type_proto_for_shape(info.type)) is not None:
            value.shape = shape
        kind = ir.serde.deserialize_type_proto_for_type(info.type)
        if kind is not None and (value.type is None or value.dtype != kind.dtype):
            value.type = kind
    for node, own in zip(graph, inferred.node, strict=True):
        for attribute in (attribute for attribute in own.attribute if attribute.HasField("g")):
            _take_over(attribute.g, node.attributes[attribute.name].as_graph())
