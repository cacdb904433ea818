"""A graph with its signatures, saver and collections, as in a `.meta` file or a SavedModel."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import SignatureDef
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import tensor_name
from modelkiln.conversion.sources.tensorflow.graph_loader import Annotations, load_graph
from modelkiln.conversion.sources.tensorflow.traced_functions import call_traced_function

_DEFAULT_SIGNATURE = "serving_default"
_STANDARD_COLLECTIONS = {
    value for key, value in vars(tf.compat.v1.GraphKeys).items() if key.isupper() and isinstance(value, str)
}


def load_meta_graph(meta_graph: Any, found: FoundModel, context: Context) -> Source:
    graph = graph_from_proto(meta_graph.graph_def)
    signatures = sorted(name for name in meta_graph.signature_def if not name.startswith("__"))
    context.findings.signatures = signatures
    is_tf2 = meta_graph.HasField("object_graph_def")
    if is_tf2 and not signatures:
        signature = call_traced_function(
            graph, meta_graph.object_graph_def, meta_graph.saver_def.restore_op_name, context
        )
    else:
        name = _choose_signature(signatures, is_tf2, context)
        signature = _read_signature(meta_graph.signature_def[name]) if name else SignatureDef()

    restore_op, assets = meta_graph.saver_def.restore_op_name, _assets(meta_graph)
    marked = [
        tensor
        for name, collection in meta_graph.collection_def.items()
        if name not in _STANDARD_COLLECTIONS
        for tensor in collection.node_list.value
    ]
    return load_graph(graph, Annotations(signature, restore_op, marked, assets), found, context)


def _choose_signature(signatures: list[str], is_needed: bool, context: Context) -> str | None:
    if context.options.signature:
        return match_name(context.options.signature, signatures, "signature")
    if _DEFAULT_SIGNATURE in signatures or len(signatures) == 1:
        name = _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in signatures else signatures[0]
        others = listed(other for other in signatures if other != name)
        summary = f"Took the signature {name}" + (f", and not {others}." if others else ".")
        evidence = "It is TensorFlow Serving's default." if others else "It is the only one."
        context.findings.record(Edit.inferred("signature_choice", summary, evidence))
        return name
    if signatures and (is_needed or not context.options.outputs):
        raise ModelkilnError(
            "needs_options",
            f"The model has several signatures and no {_DEFAULT_SIGNATURE}: {listed(signatures)}.",
            "Choose one with the `signature` option.",
            suggested_options=[{"signature": name} for name in signatures],
        )
    return None


def _read_signature(definition: Any) -> SignatureDef:
    if composite := [key for side in (definition.inputs, definition.outputs) for key in side if not side[key].name]:
        message = f"An ONNX model cannot have the signature's sparse or ragged tensors: {listed(sorted(composite))}."
        raise ModelkilnError("unsupported_op", message, "Save the model with a signature of dense tensors.")
    return SignatureDef(
        inputs={key: tensor_name(definition.inputs[key].name) for key in sorted(definition.inputs)},
        outputs={key: tensor_name(definition.outputs[key].name) for key in sorted(definition.outputs)},
    )


def _assets(meta_graph: Any) -> dict[str, str]:
    packed = meta_graph.collection_def["saved_model_assets"].any_list.value
    definitions = [*meta_graph.asset_file_def, *(AssetFileDef.FromString(entry.value) for entry in packed)]
    return {tensor_name(entry.tensor_info.name): entry.filename for entry in definitions}
