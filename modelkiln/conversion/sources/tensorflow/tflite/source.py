"""Load a `.tflite` file. LiteRT opens the upload itself, and the exporter edits a copy."""

from collections import Counter

from modelkiln.contract.edits import Edit
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.exporter import TfliteExporter
from modelkiln.conversion.sources.tensorflow.tflite.original import TfliteOriginal
from modelkiln.conversion.sources.tensorflow.tflite.rounding import rounding_of
from modelkiln.conversion.sources.tensorflow.tflite.selection import keep_one_signature, refuse_unknown

_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def load(found: FoundModel, context: Context) -> Source:
    model = flatbuffer.read(found.main)
    operators = Counter(kind for kind, _, _ in flatbuffer.operators_of(model))
    context.findings.operators = dict(operators.most_common())
    chosen = keep_one_signature(model, context)
    refuse_unknown(model)
    original = TfliteOriginal(found.main, chosen, context.options)
    original.rounding = rounding_of(model, original.input_tensors, original.output_tensors)
    original.random_operators = sorted(_RANDOM & operators.keys())
    options = (operator.builtinOptions for _, operator, _ in flatbuffer.operators_of(model))
    if any(getattr(each, "asymmetricQuantizeInputs", False) for each in options):
        summary = "Activations stay in float32, where TFLite quantises them as it runs."
        evidence = "tf2onnx would quantise a whole batch with one range, where TFLite has one for each example."
        context.findings.record(Edit.checked("quantisation", summary, evidence))
    exporter = TfliteExporter(model, original.input_tensors, original.output_tensors, context.scratch)
    if original.signature.saved_shapes:
        exporter.open_all_sizes()
    return Source(original, exporter)
