"""Edit an architecture so that today's Keras computes what the Keras that wrote it computed at inference."""

from collections import defaultdict
from typing import Any

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.sources.tensorflow.keras import bytecode, keras1, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    Config,
    activations_of,
    become,
    is_from_keras,
    layers_in,
    makes_a_mask,
    name_of,
)
from modelkiln.conversion.sources.tensorflow.keras.files import Writer
from modelkiln.conversion.sources.tensorflow.keras.wired_training import is_wired_in

_CONVOLUTIONS = {"Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "ConvLSTM2D"}
_CUDNN_SETTINGS = {
    "CuDNNLSTM": {"recurrent_activation": "sigmoid"},
    "CuDNNGRU": {"recurrent_activation": "sigmoid", "reset_after": True},
}


def make_compatible(model: Config, writer: Writer, findings: Findings) -> None:
    """Edit the architecture and record each change. The original gets them too, so only `untouched.py` checks them."""
    if writer.release < (2,):
        keras1.upgrade(model)
    changed: dict[str, list[str]] = defaultdict(list)
    for layer in layers_in(model):
        _drop_training_parts(layer)
        if change := _restate(layer, model, writer):
            changed[change].append(name_of(layer))
    changes = {f"{change}: {listed(names)}.": names for change, names in changed.items()}
    if writer.release < (2,):
        changes["The Keras 1 architecture is translated to Keras 2's layers."] = []
    if writer.backend == "theano":
        changes["Convolution kernels are flipped, as Theano flips them."] = []
    evidence = f"This follows from the architecture, which {writer} wrote."
    for summary, layers in changes.items():
        findings.record(Edit.inferred("compatibility", summary, evidence, layers).on_both_sides())


def _drop_training_parts(layer: Config) -> None:
    """Drop regularisers, constraints and initialisers. They may be the author's own classes, and they take time."""
    layer.pop("compile_config", None)
    config = layer["config"]
    for key, value in config.items():
        if key.endswith(("_regularizer", "_constraint")):
            config[key] = None
        elif key.endswith("_initializer") and value:
            config[key] = "zeros"


def _restate(layer: Config, model: Config, writer: Writer) -> str | None:
    kind, config = layer["class_name"], layer["config"]
    if kind in ("GRU", "GRUCell") and writer.release < (3,):
        config.setdefault("reset_after", False)  # The only form there was, and no longer the default.
    for key, value in config.items():
        is_a_function = key.endswith("activation") and isinstance(value, dict) and value.get("class_name") == "function"
        if is_a_function and str(value.get("module")).startswith("tensorflow.python.ops."):  # As in tf.nn.relu.
            config[key] = value["config"].removesuffix("_v2")
    if writer.backend == "theano":
        _refuse_theano_padding(layer)

    if (
        kind == "UpSampling2D"
        and config.get("interpolation") == "bilinear"
        and (writer.is_standalone or writer.is_tfjs)
    ):
        stand_ins.become_formula(layer, "old_bilinear", size=config["size"], data_format=config["data_format"])
        return f"Bilinear upsampling has no half-pixel centres, as in {writer}"
    if kind == "RandomCrop" and writer.release < (3,) and is_from_keras(layer) and not is_wired_in(layer, model):
        # Keras 2 keeps the random branch in the graph, though inference never takes it.
        become(layer, "Resizing", height=config["height"], width=config["width"], crop_to_aspect_ratio=True)
        layer.update({"module": "keras.layers", "registered_name": None} if "module" in layer else {})
        return "RandomCrop crops the centre and resizes it, as at inference"
    if kind in _CUDNN_SETTINGS:
        layer.update(class_name=kind.removeprefix("CuDNN"), config=config | _CUDNN_SETTINGS[kind])
        return "cuDNN recurrent layers run as the ordinary ones"
    if kind == "Lambda" and (expression := bytecode.read_arithmetic(bytecode.code_of(config))) is not None:
        stand_ins.become_formula(layer, "arithmetic", expression=expression)
        return f"A Lambda is read, without running it, as {bytecode.spelled(expression)}"
    if kind.startswith("Addons>"):
        stand_ins.replace_addon(layer)
    if any(name.startswith("Addons>") for name in (kind, *activations_of(layer))):
        return "Modelkiln's own code stands in for tensorflow-addons"
    if _repeats_masked_steps(layer, model, writer):
        return f"Bidirectional layers repeat their last output at masked steps, as in {writer}"
    return None


def _repeats_masked_steps(layer: Config, model: Config, writer: Writer) -> bool:
    """Whether this is a Bidirectional layer from before such layers gave zeros at masked steps."""
    is_early = writer.is_standalone or writer.release < (2, 2) or writer.is_tfjs
    if layer["class_name"] != "Bidirectional" or not is_early:
        return False
    return any(map(makes_a_mask, layers_in(model))) and bool(layer["config"]["layer"]["config"].get("return_sequences"))


def _refuse_theano_padding(layer: Config) -> None:
    config = layer["config"]
    if config.get("padding") != "same":
        return
    window = np.array(config.get("kernel_size") or config.get("pool_size"))
    if (window % 2 == 0).any() or (np.array(config.get("strides") or window) > 1).any():
        message = f"{name_of(layer)} has 'same' padding with a stride or an even window, which Theano pads differently."
        raise ModelkilnError(
            "unsupported_op",
            message,
            "Rebuild the layer with ZeroPadding and 'valid' padding, and save the model again.",
        )


def adjust_loaded(loaded: Any, model: Config, writer: Writer) -> None:
    """Make the changes that no setting of today's Keras expresses."""
    if writer.release >= (3,):
        return
    repeating = {name_of(layer) for layer in layers_in(model) if _repeats_masked_steps(layer, model, writer)}
    for layer in loaded._flatten_layers():
        if type(layer).__name__ == "Bidirectional" and layer.name in repeating:
            layer.forward_layer.zero_output_for_mask = layer.backward_layer.zero_output_for_mask = False
        if type(layer).__name__ in _CONVOLUTIONS and writer.backend == "theano":
            _flip_kernels(layer)


def _flip_kernels(layer: Any) -> None:
    """Flip a convolution's kernels, since Theano convolves where TensorFlow correlates."""
    for kernel in (weight for weight in layer.weights if len(weight.shape) > 2):
        kernel.assign(np.flip(kernel.numpy(), axis=tuple(range(len(kernel.shape) - 2))))
