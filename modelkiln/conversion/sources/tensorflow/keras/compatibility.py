"""Edit an architecture so that today's Keras computes what the Keras that wrote it computed at inference."""

from collections import defaultdict
from typing import Any

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.sources.tensorflow.keras import bytecode, keras1, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import dictionaries_in, layers_in, name_of
from modelkiln.conversion.sources.tensorflow.keras.files import Config, Writer

_CONVOLUTIONS = {"Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "ConvLSTM2D"}
_DROPOUTS = {"AlphaDropout", "Dropout", "GaussianDropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"}
_CUDNN_SETTINGS = {
    "CuDNNLSTM": {"recurrent_activation": "sigmoid"},
    "CuDNNGRU": {"recurrent_activation": "sigmoid", "reset_after": True},
}
# Before these releases, an activation of this name can only have been the author's own.
_BUILT_IN_SINCE = {"swish": (2, 3), "gelu": (2, 4), "mish": (2, 12), "leaky_relu": (3,)}


def make_compatible(model: Config, writer: Writer, findings: Findings) -> None:
    """Edit the architecture and record each change. Validation cannot check them, since the original gets them too."""
    for entry in list(dictionaries_in(model)):
        if entry.get("class_name") == "Sequential" and isinstance(entry["config"], list):  # Before Keras 2.2.3.
            entry["config"] = {"name": entry.get("name"), "layers": entry["config"]}
    if writer.release < (2,):
        keras1.upgrade(model)
    changed: dict[str, list[str]] = defaultdict(list)
    for layer in layers_in(model):
        _drop_training_parts(layer)
        _warn_of_doubts(layer, writer, findings)
        if change := _restate(layer, writer):
            changed[change].append(name_of(layer))
    changes = {f"{change}: {listed(names)}.": names for change, names in changed.items()}
    if writer.release < (2,):
        changes["The Keras 1 architecture is restated in Keras 2's layers."] = []
    if writer.backend == "theano":
        changes["Convolution kernels are flipped, as Theano flips them."] = []
    evidence = f"The architecture says so, as Keras {writer.version} wrote it for {writer.backend}."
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


def _restate(layer: Config, writer: Writer) -> str | None:
    kind, config = layer["class_name"], layer["config"]
    if kind in ("GRU", "GRUCell") and writer.release < (3,):
        config.setdefault("reset_after", False)  # The only form there was, and no longer the default.
    for key, value in config.items():
        is_a_function = key.endswith("activation") and isinstance(value, dict) and value.get("class_name") == "function"
        if is_a_function and str(value.get("module")).startswith("tensorflow.python.ops."):  # As in tf.nn.relu.
            config[key] = value["config"].removesuffix("_v2")
    if writer.backend == "theano":
        _refuse_theano_padding(layer)

    if kind == "UpSampling2D" and config.get("interpolation") == "bilinear" and writer.is_standalone:
        stand_ins.become_formula(layer, "old_bilinear", size=config["size"], data_format=config["data_format"])
        return f"Bilinear upsampling has no half-pixel centres, as in Keras {writer.version}"
    if kind in _CUDNN_SETTINGS:
        layer.update(class_name=kind.removeprefix("CuDNN"), config=config | _CUDNN_SETTINGS[kind])
        return "cuDNN recurrent layers run as the ordinary ones"
    if kind == "Lambda" and (expression := _arithmetic_of(config)) is not None:
        stand_ins.become_formula(layer, "arithmetic", expression=expression)
        return f"A Lambda is read, without running it, as {bytecode.spelled(expression)}"
    if kind.startswith("Addons>"):
        stand_ins.replace_addon(layer)
    if any(name.startswith("Addons>") for name in (kind, *activations_of(layer))):
        return "Modelkiln's own code stands in for tensorflow-addons"
    if kind in _DROPOUTS or "dropout" in config:
        forced = [entry for entry in dictionaries_in(layer.get("inbound_nodes")) if entry.get("training") is True]
        for arguments in forced:
            arguments["training"] = False
        return "Dropout that was wired in with training=True is off" if forced else None
    return None


def _arithmetic_of(config: Config) -> bytecode.Expression | None:
    function: Any = config.get("function")
    if isinstance(function, dict):  # In a .keras file, or a tuple that Keras wrapped.
        inner = function.get("config", function.get("items"))
        function = inner.get("code", inner.get("value")) if isinstance(inner, dict) else inner
    code = function[0] if isinstance(function, list) and function else function
    is_plain = isinstance(code, str) and not config.get("arguments") and not config.get("mask")
    return bytecode.read_arithmetic(code) if is_plain else None


def activations_of(layer: Config) -> list[str]:
    given = (value for key, value in layer["config"].items() if key.endswith("activation") and value)
    names = (value.get("config") if isinstance(value, dict) else value for value in given)
    return [name for name in names if isinstance(name, str)]


def _warn_of_doubts(layer: Config, writer: Writer, findings: Findings) -> None:
    doubts = [
        f"Keras {writer.version} had no {name} activation, so this model's came from elsewhere. It is taken to be "
        f"Keras's present {name}; if it was not, both sides of the check are wrong alike."
        for name in activations_of(layer)
        if writer.release < _BUILT_IN_SINCE.get(name, (0,))
    ]
    if (
        layer["class_name"] == "UpSampling2D"
        and "interpolation" not in layer["config"]
        and writer.version == "2.2.4-tf"
    ):
        doubts.append(
            "TensorFlow 1.13 and 1.14 did not save UpSampling2D's interpolation. It is taken to be nearest, as they "
            "took it on loading; a model that was trained with bilinear needs saving again."
        )
    evidence = f"The file, from Keras {writer.version}, does not say."
    findings.record(*(Edit.assumed("compatibility", doubt, evidence) for doubt in doubts))


def _refuse_theano_padding(layer: Config) -> None:
    config = layer["config"]
    if config.get("padding") != "same":
        return
    window = np.array(config.get("kernel_size") or config.get("pool_size"))
    if (window % 2 == 0).any() or (np.array(config.get("strides") or window) > 1).any():
        message = (
            f"{name_of(layer)} has 'same' padding with a stride or an even window, which Theano placed in its own way."
        )
        raise ModelkilnError(
            "unsupported_op", message, "Rebuild the layer with ZeroPadding and 'valid', and save it again."
        )


def flip_theano_kernels(model: Any) -> None:
    """Flip each convolution's kernel, since Theano convolves where TensorFlow correlates."""
    for layer in model.submodules:
        if type(layer).__name__ in _CONVOLUTIONS:
            for kernel in (weight for weight in layer.weights if len(weight.shape) > 2):
                kernel.assign(np.flip(kernel.numpy(), axis=tuple(range(len(kernel.shape) - 2))))
