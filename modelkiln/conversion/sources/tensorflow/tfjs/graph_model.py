"""Load a TensorFlow.js graph model: a frozen graph in JSON, whose constants are in the shards."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import json_format
from tensorflow.core.framework.graph_pb2 import GraphDef

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import SignatureDef
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto, read_message
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, node_name, tensor_name
from modelkiln.conversion.sources.tensorflow.graph_loader import Annotations, load_graph
from modelkiln.conversion.sources.tensorflow.tfjs.files import Json, read_model, reading
from modelkiln.conversion.sources.tensorflow.tfjs.fused_operators import unfuse
from modelkiln.conversion.sources.tensorflow.tfjs.initializer import add_initializer

_ONLY_FLOAT = {"DT_HALF": "DT_FLOAT", "DT_DOUBLE": "DT_FLOAT"}  # TensorFlow.js computes with no other.


def load(found: FoundModel, context: Context) -> Source:
    model, weights = read_model(found, context.findings)
    with reading(found.main):
        proto = read_message(found.main, GraphDef()) if found.weights else _parse(model["modelTopology"])
        # The initializer's weights come last, and may have the names of the graph's.
        graph = _restated(proto, dict(reversed(weights)), found)
        signature = _signature_of(model)
        if (initializer := model.get("modelInitializer")) and initializer.get("node"):
            filling = _restated(_parse(initializer), dict(weights), found)
            add_initializer(graph, filling, signature, model.get("initializerSignature") or {})
        annotations = Annotations(SignatureDef(*(_tensors(signature, side, graph) for side in ("inputs", "outputs"))))
    return load_graph(graph, annotations, found, context)


def _parse(topology: Json) -> Any:
    return json_format.ParseDict(_as_protobuf_json(topology), GraphDef(), ignore_unknown_fields=True)


def _as_protobuf_json(value: Any, key: str = "") -> Any:
    """Early converters wrote a string as the list of its bytes, where protocol buffers have base64."""
    if isinstance(value, dict):
        return {own: _as_protobuf_json(inner, own) for own, inner in value.items()}
    if isinstance(value, list) and key == "s" and value and isinstance(value[0], int):
        return base64.b64encode(bytes(value)).decode()
    if isinstance(value, list):
        return [_as_protobuf_json(inner, key) for inner in value]
    return _ONLY_FLOAT.get(value, value) if key in ("type", "dtype") else value


def _restated(proto: Any, weights: Mapping[str, Array], found: FoundModel) -> Graph:
    bodies = (node for function in proto.library.function for node in function.node_def)
    if lacking := _fill_constants([*proto.node, *bodies], weights):
        message = f"The weights manifest of {found.main.name} has no values for {listed(lacking)}."
        raise ModelkilnError("missing_files", message, "Upload the files as TensorFlow.js or its converter wrote them.")
    for function in proto.library.function:
        # The converter puts the function's name before its constants, and before any input that begins like one.
        prefix = f"{function.signature.name}/"
        for node in function.node_def:
            node.name = node.name.removeprefix(prefix)
            node.input[:] = [reference.removeprefix(prefix) for reference in node.input]
        unfuse(function.node_def, function.ret)
    unfuse(proto.node)
    return graph_from_proto(proto)


def _fill_constants(nodes: Iterable[Node], weights: Mapping[str, Array]) -> list[str]:
    """Give the constants their values, in their own types: the shards hold int64 as int32. Returns those without."""
    constants = [node for node in nodes if node.op == "Const"]
    for node in (node for node in constants if node.name in weights):
        values, tensor = weights[node.name], node.attr["value"].tensor
        dtype = node.attr["dtype"].type or tensor.dtype
        tensor.CopyFrom(tf.make_tensor_proto(values.astype(tf.as_dtype(dtype).as_numpy_dtype) if dtype else values))
        node.attr["dtype"].type = tensor.dtype
    return [node.name for node in constants if node.name not in weights]


def _signature_of(model: Json) -> Json:
    """Early converters kept it among the metadata, and TensorFlow.js still looks there first."""
    signature = (model.get("userDefinedMetadata") or {}).get("signature") or model.get("signature")
    return signature if isinstance(signature, dict) else {}


def _tensors(signature: Json, side: str, graph: Graph) -> dict[str, str]:
    """The signature's tensors by their keys. Like TensorFlow.js, it passes over those that the converter removed."""
    entries = sorted((signature.get(side) or {}).items())
    named = {key: entry.get("name") or key for key, entry in entries if "resourceId" not in entry}
    return {key: tensor_name(name) for key, name in named.items() if node_name(name) in graph.nodes}
