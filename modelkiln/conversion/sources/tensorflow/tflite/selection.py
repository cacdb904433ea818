"""Choose the signature to convert, and refuse operators that the exporter lacks."""

from collections import defaultdict
from typing import Any

from tf2onnx import handler, tflite_handlers  # noqa: F401  Importing tflite_handlers registers them.

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.interface import (
    Context,
)
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

USE_ITS_SOURCE = "Upload the Keras model or SavedModel that it was made from."


def keep_one_signature(model: Any, context: Context) -> Any:
    """Choose a signature, and move its subgraph to the front, where the exporter looks. Returns its definition."""
    signatures = {entry.signatureKey.decode(errors="replace"): entry for entry in model.signatureDefs or ()}
    context.findings.signatures = list(signatures)
    if context.options.signature:
        key = match_name(context.options.signature, signatures, "signature")
    elif len(signatures) > 1 and "serving_default" not in signatures:
        message = f"The model has several signatures: {listed(signatures)}."
        suggested = [{"signature": key} for key in signatures]
        raise ModelkilnError("needs_options", message, "Choose one with `signature`.", suggested_options=suggested)
    else:
        key = "serving_default" if len(signatures) > 1 else next(iter(signatures), "")
    chosen = signatures.get(key)
    for entry in signatures.values():  # The others become copies of it, so that subgraphs keep their numbers.
        model.subgraphs[entry.subgraphIndex] = model.subgraphs[chosen.subgraphIndex] if chosen else None
    if len(signatures) > 1:
        model.subgraphs = model.subgraphs[:1] if len(model.subgraphs) == len(signatures) else model.subgraphs
        summary = f"Converted the signature {key}. `signature` chooses another."
        context.findings.record(
            Edit.asked("signature_choice", summary, "signature")
            if context.options.signature
            else Edit.inferred("signature_choice", summary, "It is TensorFlow Serving's default.")
        )
    model.signatureDefs = []
    return chosen


def refuse_unknown(model: Any) -> None:
    known = {
        name.removeprefix("TFL_")
        for name in (
            *handler.tfl_op.create_tfl_to_tf_mapping(),
            *handler.tf_op.create_mapping(NEWEST_OPSET, None),
            *repairs.HANDLERS,
        )
        if name.startswith("TFL_")
    }
    places = defaultdict(list)
    for kind, operator, subgraph in flatbuffer.operators_of(model):
        if kind not in (*known, "DENSIFY"):
            places[kind].append(
                flatbuffer.name_of(subgraph.tensors[operator.outputs[0]])[:80] if len(operator.outputs) else ""
            )
    if places:
        named = "; ".join(f"{kind} (at {listed(where, limit=3)})" for kind, where in places.items())
        raise ModelkilnError(
            "unsupported_op",
            f"These TFLite operators cannot be converted to ONNX: {named}.",
            USE_ITS_SOURCE,
            operators=places,
        )
