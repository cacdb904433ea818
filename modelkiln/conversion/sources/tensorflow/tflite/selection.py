"""Choose the signature to convert, and refuse what the exporter lacks."""

from collections import defaultdict
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from tf2onnx import handler, tflite_handlers  # noqa: F401  Importing tflite_handlers registers them.

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

USE_ITS_SOURCE = "Upload the Keras model or SavedModel that it was made from."
_TYPE_NAMES = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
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
    _keep_subgraphs_of(model, chosen.subgraphIndex if chosen else 0)
    if len(signatures) > 1:
        summary = f"Converted the signature {key}. `signature` chooses another."
        context.findings.record(
            Edit.asked("signature_choice", summary, "signature")
            if context.options.signature
            else Edit.inferred("signature_choice", summary, "It is TensorFlow Serving's default.")
        )
    model.signatureDefs = []
    return chosen


def _keep_subgraphs_of(model: Any, first: int) -> None:
    """Keep this subgraph, at the front where the exporter looks, and those that it calls."""
    kept = [first]
    for number in kept:
        for operator in model.subgraphs[number].operators or ():
            options = operator.builtinOptions
            for field in (name for name in vars(options) if name.endswith("SubgraphIndex")) if options else ():
                if (called := getattr(options, field)) not in kept:
                    kept.append(called)
                setattr(options, field, kept.index(called))
    model.subgraphs = [model.subgraphs[number] for number in kept]


def refuse_state(model: Any) -> None:
    """Refuse a model that writes a variable on each call. The subgraph that initialises variables runs only once."""
    operators = list(flatbuffer.operators_of(model))
    initialisers = [
        model.subgraphs[op.builtinOptions.initSubgraphIndex] for kind, op, _ in operators if kind == "CALL_ONCE"
    ]
    written = [
        f"{flatbuffer.name_of(subgraph.tensors[operator.inputs[0]])[:80]} (ASSIGN_VARIABLE)"
        for kind, operator, subgraph in operators
        if kind == "ASSIGN_VARIABLE" and subgraph not in initialisers
    ]
    if written:
        raise stateful_model(dict.fromkeys(written))


def refuse_unknown_types(model: Any) -> None:
    places = defaultdict(list)
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors or ()):
        name = _TYPE_NAMES.get(tensor.type, f"type {tensor.type}")
        if name in _UNKNOWN_TYPES or tensor.type not in _TYPE_NAMES:
            places[name].append(flatbuffer.name_of(tensor)[:80])
        elif name == "INT16" and flatbuffer.step_of(tensor):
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
        if kind not in (*known, "DENSIFY"):
            names = (flatbuffer.name_of(subgraph.tensors[number])[:80] for number in operator.outputs)
            places[kind].append(next(names, "an operator without results"))
    if places:
        named = "; ".join(f"{kind} (at {listed(where, limit=3)})" for kind, where in places.items())
        raise ModelkilnError(
            "unsupported_op",
            f"These TFLite operators cannot be converted to ONNX: {named}.",
            USE_ITS_SOURCE,
            operators=places,
        )
