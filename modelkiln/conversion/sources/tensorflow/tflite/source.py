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
from modelkiln.conversion.sources.tensorflow.tflite.original import Memory, TfliteOriginal, TwinOriginal
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.rounding import rounding_of
from modelkiln.conversion.sources.tensorflow.tflite.selection import (
    keep_one_signature,
    refuse_unknown,
    refuse_unknown_forms,
    refuse_unknown_types,
)
from modelkiln.conversion.sources.tensorflow.tflite.state import describe, expose_state
from modelkiln.conversion.sources.tensorflow.tflite.twin_files import write_twin
from modelkiln.conversion.sources.tensorflow.tflite.undefined_results import UndefinedResults
from modelkiln.conversion.sources.tensorflow.tflite.upstream import scores_before
from modelkiln.conversion.sources.tensorflow.tflite.variables import Variables, remove_variables

_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def load(found: FoundModel, context: Context) -> Source:
    model = flatbuffer.read(found.main)
    chosen = keep_one_signature(model, context)
    operators = Counter(kind for kind, _, _ in flatbuffer.operators_of(model))
    context.findings.operators = dict(operators.most_common())
    variables = remove_variables(model)
    if variables.frozen:
        context.findings.record(decisions.about_variables(variables.frozen))
    refuse_unknown(model)
    refuse_unknown_forms(model)
    refuse_unknown_types(model, writes_variables=bool(variables.written))
    original = _original(model, found.main, chosen, variables, context)
    inputs, outputs = original.input_tensors, original.output_tensors
    subgraph = chosen.subgraphIndex if chosen else 0
    carried = expose_state(model, variables.written, outputs.values())
    state = describe(carried, inputs | outputs)
    scores = scores_before(found.main, subgraph, outputs) if state else {}
    probes = {each.name: each.number for each in scores.values()}
    if state:
        original.keep_state(state, scores)
    original.rounding = rounding_of(model, inputs, outputs, probes)
    original.input_facts = input_facts_of(model)
    original.undefined = UndefinedResults(model, outputs, subgraph)
    original.random_operators = sorted(_RANDOM & operators.keys())
    context.findings.record(
        *decisions.about_unneeded_variables(variables.written, carried),
        *(decisions.about_fused_state(variables.written, carried) if state else decisions.about_recurrent_state(model)),
        *decisions.about_inputs_and_outputs(model, original),
        *decisions.about_metadata(model, found.main),
    )
    before = {piece.input: each.before for piece, each in zip(state, carried, strict=True)}
    after = {piece.output: each.after for piece, each in zip(state, carried, strict=True)}
    exporter = TfliteExporter(model, inputs | before, outputs | after, probes, context.scratch)
    if original.signature.saved_shapes:
        exporter.open_all_sizes(before.values())
    return Source(original, exporter)


def _original(model: Any, file: File, signature_def: Any, variables: Variables, context: Context) -> TfliteOriginal:
    if custom := mediapipe.mediapipe_layers(model):
        file = with_stand_ins(file, context.scratch)
        context.findings.record(decisions.about_stand_ins(custom))
    memory = Memory(variables.read_shapes) if variables.written or recurrent_layers(model) else None
    if not (layers := hybrid.hybrid_layers(model)):
        return TfliteOriginal(file, signature_def, context.options, memory=memory)
    prove_twin(model)
    context.findings.record(decisions.about_hybrid_layers(list(dict.fromkeys(layer.name for layer in layers))))
    return TwinOriginal(file, signature_def, context.options, write_twin(file, context.scratch), memory=memory)
