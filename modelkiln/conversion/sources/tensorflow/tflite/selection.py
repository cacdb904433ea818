"""Choose the signature to convert, and refuse what the exporter lacks."""

from collections import defaultdict
from typing import Any

from tf2onnx import handler, tflite_handlers  # noqa: F401  Importing tflite_handlers registers them.

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, mediapipe, recurrent
from modelkiln.conversion.sources.tensorflow.tflite.custom_operators import owners_of

USE_ITS_SOURCE = "Upload the Keras model or SavedModel that it was made from."
_UNKNOWN_TYPES = {"BFLOAT16", "FLOAT8_E4M3FN", "FLOAT8_E5M2", "INT2", "INT4", "UINT4"}


def keep_one_signature(model: Any, context: Context) -> Any:
    """Choose a signature, and keep only its subgraphs. Returns its definition."""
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
    keep_subgraphs_of(model, chosen.subgraphIndex if chosen else 0)
    if len(signatures) > 1:
        summary = f"Converted the signature {key}. `signature` chooses another."
        context.findings.record(
            Edit.asked("signature_choice", summary, "signature")
            if context.options.signature
            else Edit.inferred("signature_choice", summary, "It is TensorFlow Serving's default.")
        )
    model.signatureDefs = []
    return chosen


def keep_subgraphs_of(model: Any, first: int) -> None:
    """Keep this subgraph, at the front where the exporter looks, and those that it calls."""
    kept = [first]
    for number in kept:
        for operator in model.subgraphs[number].operators or ():
            for field, called in flatbuffer.called_subgraphs(operator).items():
                if called not in kept:
                    kept.append(called)
                setattr(operator.builtinOptions, field, kept.index(called))
    model.subgraphs = [model.subgraphs[number] for number in kept]


def refuse_unknown_types(model: Any, *, writes_variables: bool) -> None:
    places, inner = defaultdict(list), set(recurrent.inner_tensors(model))
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors or ()):
        name = flatbuffer.TYPE_NAMES.get(tensor.type, f"type {tensor.type}")
        if name in _UNKNOWN_TYPES or tensor.type not in flatbuffer.TYPE_NAMES:
            places[name].append(flatbuffer.name_of(tensor)[:80])
        elif name == "INT16" and flatbuffer.step_of(tensor) and tensor not in inner and not writes_variables:
            places["quantised INT16"].append(flatbuffer.name_of(tensor)[:80])
    if places:
        named = "; ".join(f"{name} (at {listed(where, limit=3)})" for name, where in places.items())
        raise ModelkilnError("unsupported_op", f"These TFLite types cannot be converted: {named}.", USE_ITS_SOURCE)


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
        if kind not in (*known, "DENSIFY", *recurrent.KINDS, *mediapipe.KINDS):
            names = (flatbuffer.name_of(subgraph.tensors[number])[:80] for number in operator.outputs)
            places[kind].append(next(names, "") or "an unnamed tensor")
    if not places:
        return
    named = "; ".join(f"{kind} (at {listed(where, limit=3)})" for kind, where in places.items())
    owners = owners_of(places)
    whose = "".join(f" {owner.description}: {listed(kinds)}." for owner, kinds in owners.items())
    hint = " ".join(owner.hint for owner in owners) or USE_ITS_SOURCE
    message = f"These TFLite operators cannot be converted to ONNX: {named}.{whose}"
    raise ModelkilnError("unsupported_op", message, hint, operators=places)


def refuse_unknown_forms(model: Any) -> None:
    """Refuse the forms of fused and custom operators that have no defined result, or that nothing writes any more."""
    places, reasons = defaultdict(list), []
    for layer, reason in (*recurrent.obstacles(model), *mediapipe.obstacles(model)):
        places[layer.kind].append(layer.name)
        reasons.append(f"{layer.kind} at {layer.name} cannot be converted: {reason}.")
    if reasons:
        raise ModelkilnError("unsupported_op", " ".join(reasons[:3]), USE_ITS_SOURCE, operators=places)
