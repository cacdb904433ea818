"""Load a `.tflite` file. LiteRT opens the upload itself, and the exporter edits a copy."""

from collections import Counter
from typing import Any

from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.tflite import decisions, flatbuffer, hybrid, mediapipe
from modelkiln.conversion.sources.tensorflow.tflite.exporter import TfliteExporter
from modelkiln.conversion.sources.tensorflow.tflite.hybrid_proof import prove_twin
from modelkiln.conversion.sources.tensorflow.tflite.input_facts import input_facts_of
from modelkiln.conversion.sources.tensorflow.tflite.mediapipe_stand_ins import with_stand_ins
from modelkiln.conversion.sources.tensorflow.tflite.original import TfliteOriginal, TwinOriginal
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.rounding import rounding_of
from modelkiln.conversion.sources.tensorflow.tflite.selection import (
    keep_one_signature,
    refuse_unknown,
    refuse_unknown_forms,
    refuse_unknown_types,
)
from modelkiln.conversion.sources.tensorflow.tflite.twin_files import write_twin
from modelkiln.conversion.sources.tensorflow.tflite.undefined_results import UndefinedResults
from modelkiln.conversion.sources.tensorflow.tflite.variables import freeze_variables, refuse_state

_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def load(found: FoundModel, context: Context) -> Source:
    model = flatbuffer.read(found.main)
    chosen = keep_one_signature(model, context)
    operators = Counter(kind for kind, _, _ in flatbuffer.operators_of(model))
    context.findings.operators = dict(operators.most_common())
    refuse_state(model)
    if frozen := freeze_variables(model):
        context.findings.record(decisions.about_variables(frozen))
    refuse_unknown(model)
    refuse_unknown_forms(model)
    refuse_unknown_types(model)
    original = _original(model, found.main, chosen, context)
    original.rounding = rounding_of(model, original.input_tensors, original.output_tensors)
    original.input_facts = input_facts_of(model)
    original.undefined = UndefinedResults(model, original.output_tensors, chosen.subgraphIndex if chosen else 0)
    original.random_operators = sorted(_RANDOM & operators.keys())
    context.findings.record(
        *decisions.about_recurrent_state(model),
        *decisions.about_inputs_and_outputs(model, original),
        *decisions.about_metadata(model, found.main),
    )
    exporter = TfliteExporter(model, original.input_tensors, original.output_tensors, context.scratch)
    if original.signature.saved_shapes:
        exporter.open_all_sizes()
    return Source(original, exporter)


def _original(model: Any, file: File, signature_def: Any, context: Context) -> TfliteOriginal:
    if custom := mediapipe.mediapipe_layers(model):
        file = with_stand_ins(file, context.scratch)
        context.findings.record(decisions.about_stand_ins(custom))
    has_state = bool(recurrent_layers(model))
    if not (layers := hybrid.hybrid_layers(model)):
        return TfliteOriginal(file, signature_def, context.options, has_state=has_state)
    prove_twin(model)
    context.findings.record(decisions.about_hybrid_layers(list(dict.fromkeys(layer.name for layer in layers))))
    return TwinOriginal(file, signature_def, context.options, write_twin(file, context.scratch), has_state=has_state)
