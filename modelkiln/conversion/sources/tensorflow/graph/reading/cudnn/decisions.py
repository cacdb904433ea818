"""What the report says about cuDNN's layers."""

from collections.abc import Iterator

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn import CUDNN_LAYERS
from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn.keras_layers import (
    HAD_MASK_ASSERTION,
    HAD_OTHER_GATE_ORDER,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph


def about_cudnn_layers(inference: Graph, inference_mode: bool | None) -> Iterator[Edit]:
    """The edits, all of which the original gets too. Raises if `inference_mode` asks to keep a layer's dropout."""
    layers = [node for node in inference.all_nodes() if node.op in CUDNN_LAYERS]
    if names := [node.name for node in layers]:
        summary = (
            f"The cuDNN layers {listed(names, limit=3)} run only on a GPU, so the original ran with plain TensorFlow "
            "operators in their place."
        )
        evidence = "The stand-ins follow cuDNN's equations and the order of its parameters."
        yield Edit.inferred("compatibility", summary, evidence, names).on_both_sides()
    if names := [node.name for node in layers if HAD_MASK_ASSERTION in node.attr]:
        summary = (
            f"Pad sequences at their end: {listed(names, limit=3)} takes a mask only as a length. The original rejects "
            "any other mask, and the result does not. For those, save the model with use_cudnn=False."
        )
        yield Edit.assumed("assertion", summary, "ONNX has no assertions.", names).on_both_sides()
    if names := [node.name for node in layers if HAD_OTHER_GATE_ORDER in node.attr]:
        summary = (
            f"Took the gates of {listed(names, limit=3)} in the order that Keras writes for a GPU from AMD or Apple. "
            "If Keras did not write this layer, the result is wrong."
        )
        evidence = "Its parameters are joined just as Keras joins them where TensorFlow is not built for CUDA."
        yield Edit.assumed("compatibility", summary, evidence, names).on_both_sides()
    if names := [node.name for node in layers if node.attr["is_training"].b and node.attr["dropout"].f]:
        yield _about_dropout(names, inference_mode).on_both_sides()


def _about_dropout(names: list[str], inference_mode: bool | None) -> Edit:
    if inference_mode is False:
        message = f"The dropout inside the CudnnRNN at {listed(names)} cannot be kept."
        raise ModelkilnError("unsupported_op", message, "Leave `inference_mode` out to switch the dropout off.")
    summary = f"Switched off the dropout between the layers of {listed(names)}, which was saved in training mode."
    if inference_mode:
        return Edit.asked("dropout", summary, "inference_mode", names)
    return Edit.assumed(
        "dropout", f"{summary} Set `inference_mode` to true to confirm this.", "Dropout is for training.", names
    )
