"""What the report says about a TFLite model's inputs, outputs, state, metadata and eight-bit weights."""

import zipfile
from collections.abc import Iterator
from typing import Any

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.mediapipe import MediaPipeLayer
from modelkiln.conversion.sources.tensorflow.tflite.original import TfliteOriginal
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.variable_threading import Carried


def about_hybrid_layers(names: list[str]) -> Edit:
    summary = (
        "The result computes in float32 with the file's eight-bit weights, and was checked against LiteRT doing the "
        f"same. The TFLite model also rounds activations to eight bits, in {len(names)} of its layers, so its results "
        "differ a little."
    )
    evidence = "On activations that need no rounding, those layers give the same results in LiteRT as in float32."
    return Edit.inferred("quantisation", summary, evidence, names).on_both_sides()


def about_stand_ins(layers: list[MediaPipeLayer]) -> Edit:
    kinds = listed(dict.fromkeys(layer.kind for layer in layers))
    summary = f"The original ran with built-in operators in place of MediaPipe's {kinds}."
    evidence = "LiteRT's built-in kernels lack them. The stand-ins compute what MediaPipe's own kernels do."
    return Edit.inferred("compatibility", summary, evidence, [layer.name for layer in layers]).on_both_sides()


def about_variables(names: list[str]) -> Edit:
    summary = f"Froze the variables {listed(names, limit=3)} at the values that the file initialises them to."
    return Edit.checked("constant", summary, "The signature only reads them.", names)


def about_unneeded_variables(written: list[Carried], state: list[Carried]) -> Iterator[Edit]:
    if not (names := [each.name for each in written if each not in state]):
        return
    summary = f"The model assigns {listed(names, limit=3)}, which the result does not keep between calls."
    yield Edit.checked("state", summary, "No output depends on what an earlier call has left in them.", names)


def about_fused_state(written: list[Carried], state: list[Carried]) -> Iterator[Edit]:
    if not (names := [each.name for each in state if each not in written]):
        return
    summary = (
        f"The state of fused layers ({listed(names, limit=3)}) is carried between calls too. LiteRT clears it on "
        "reset_all_variables() and when an input changes its size; to do the same, feed the initial state again."
    )
    yield Edit.checked("state", summary, "LiteRT goes on from the state that the last call left.", names)


def about_recurrent_state(model: Any) -> Iterator[Edit]:
    layers = [layer for layer in recurrent_layers(model) if layer.kept_states()]
    if not layers:
        return
    names = [layer.name for layer in layers]
    summary = (
        f"Each call starts {listed(names, limit=3)} from the zero state, as LiteRT does after reset_all_variables(). "
        "Without that reset, LiteRT goes on from the state that the last call left."
    )
    if not any(layer.takes_one_step for layer in layers):
        yield Edit.inferred("compatibility", summary, "Each call takes a whole sequence.", names).on_both_sides()
        return
    summary += (
        " This model takes one time step in a call, so it is probably meant to keep its state between calls, but "
        "the converted model would forget every earlier step. If so, save it with the state as inputs and outputs "
        "(in Keras: initial_state=…, return_state=True)."
    )
    yield Edit.assumed(
        "compatibility", summary, "The file does not say when its state is reset.", names
    ).on_both_sides()


def about_inputs_and_outputs(model: Any, original: TfliteOriginal) -> Iterator[Edit]:
    if original.new_names:
        summary = (
            f"Gave new names to {listed(original.new_names)}. `rename_inputs` and `rename_outputs` choose other names."
        )
        evidence = "ONNX needs a different name for each input and output, and the file has none or repeats one."
        yield Edit.inferred("renamed", summary, evidence, original.new_names)
    if original.undefined and (lists := list(original.undefined.detection_lists)):
        summary = f"In {listed(lists)}, the rows after the last detection are zeros. TFLite may leave them unwritten."
        evidence = "They come from TFLite_Detection_PostProcess, whose last output counts the detections."
        yield Edit.inferred("compatibility", summary, evidence, lists).on_both_sides()
    for name, number in (original.input_tensors | original.output_tensors).items():
        tensor = model.subgraphs[0].tensors[number]
        if step := flatbuffer.step_of(tensor):
            zero = 0 if tensor.quantization.zeroPoint is None else int(tensor.quantization.zeroPoint[0])
            summary = f"{name} stays quantised, as in the file: the integer q stands for {step:.9g} * (q - {zero})."
            yield Edit.inferred("quantisation", summary.replace("- -", "+ "), "The file gives its scale.", [name])


def about_metadata(model: Any, file: File) -> Iterator[Edit]:
    if not any(entry.name == b"TFLITE_METADATA" for entry in model.metadata or ()):
        return
    packed = _packed_files(file)
    summary = (
        f"Left out the file's metadata{f' and the files packed with it ({listed(packed)})' if packed else ''}. The "
        "result takes the same inputs as LiteRT's interpreter, so first apply any normalisation that the metadata "
        "describes."
    )
    yield Edit.inferred("unused_files", summary, "Metadata is not part of the model's graph.", packed)


def _packed_files(file: File) -> list[str]:
    """Labels, vocabularies and the like, which are appended to the model as a zip archive."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        return []
