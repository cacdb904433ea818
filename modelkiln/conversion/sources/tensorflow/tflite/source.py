"""Load a `.tflite` file. LiteRT opens the upload itself, and the exporter edits a copy."""

from collections import Counter

from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.tflite import decisions, flatbuffer, hybrid
from modelkiln.conversion.sources.tensorflow.tflite.exporter import TfliteExporter
from modelkiln.conversion.sources.tensorflow.tflite.input_facts import input_facts_of
from modelkiln.conversion.sources.tensorflow.tflite.original import TfliteOriginal, TwinOriginal
from modelkiln.conversion.sources.tensorflow.tflite.rounding import rounding_of
from modelkiln.conversion.sources.tensorflow.tflite.selection import (
    keep_one_signature,
    refuse_state,
    refuse_unknown,
    refuse_unknown_types,
)
from modelkiln.conversion.sources.tensorflow.tflite.twin_files import write_twin
from modelkiln.conversion.sources.tensorflow.tflite.undefined_results import UndefinedResults

_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def load(found: FoundModel, context: Context) -> Source:
    model = flatbuffer.read(found.main)
    chosen = keep_one_signature(model, context)
    operators = Counter(kind for kind, _, _ in flatbuffer.operators_of(model))
    context.findings.operators = dict(operators.most_common())
    refuse_state(model)
    refuse_unknown(model)
    refuse_unknown_types(model)
    twin = None
    if layers := hybrid.hybrid_layers(model):
        hybrid.prove_twin(model)
        twin = write_twin(found.main, context.scratch)
        context.findings.record(decisions.about_hybrid_layers(list(dict.fromkeys(layer.name for layer in layers))))
    original = (
        TwinOriginal(found.main, chosen, context.options, twin)
        if twin
        else TfliteOriginal(found.main, chosen, context.options)
    )
    original.rounding = rounding_of(model, original.input_tensors, original.output_tensors)
    original.input_facts = input_facts_of(model)
    original.undefined = UndefinedResults(model, original.output_tensors, chosen.subgraphIndex if chosen else 0)
    original.random_operators = sorted(_RANDOM & operators.keys())
    for edit in (*decisions.about_inputs_and_outputs(model, original), *decisions.about_metadata(model, found.main)):
        context.findings.record(edit)
    exporter = TfliteExporter(model, original.input_tensors, original.output_tensors, context.scratch)
    if original.signature.saved_shapes:
        exporter.open_all_sizes()
    return Source(original, exporter)
