"""Where TensorFlow.js's layers compute something other than Keras's.

A model means what it meant to the library that trained and wrote it. So one that TensorFlow.js saved is restated, and
one that was converted from Keras stays Keras's, with a warning where the two differ.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    MODELS,
    Config,
    activations_of,
    dictionaries_in,
    layers_in,
    makes_a_mask,
    name_of,
)
from modelkiln.conversion.sources.tensorflow.keras.files import Writer
from modelkiln.conversion.sources.tensorflow.keras.stand_ins import become_formula

UPLOAD_ITS_SOURCE = (
    "Upload the Keras file or the SavedModel that it was converted from. If it was made in TensorFlow.js, save it "
    "without the layers in question, and do their work outside the model."
)
ACTIVATIONS = {"gelu_new": lambda x: tf.nn.gelu(x, approximate=True)}

_RECURRENT = {"RNN", "SimpleRNN", "GRU", "LSTM", "ConvLSTM2D", "Bidirectional"}
_KEEP_A_MASK = {
    *("Activation", "AlphaDropout", "BatchNormalization", "Dense", "Dropout", "ELU", "GaussianDropout"),
    *("GaussianNoise", "LayerNormalization", "LeakyReLU", "PReLU", "ReLU", "SpatialDropout1D", "TimeDistributed"),
}
_RNN_SETTINGS = ("name", "trainable", "cell", "return_sequences", "return_state", "go_backwards", "stateful", "unroll")
# Settings that TensorFlow.js reads past, with the value at which that does no harm.
_IGNORED: dict[str, dict[str, float]] = {
    "ReLU": {"negative_slope": 0, "threshold": 0},
    "LeakyReLU": {"negative_slope": 0.3},  # Keras 3's name for `alpha`.
    "DepthwiseConv2D": {"dilation_rate": 1},
    "Conv2DTranspose": {"dilation_rate": 1},
    "Conv3DTranspose": {"dilation_rate": 1},
}


def restate_for_keras(model: Config) -> list[Edit]:
    """Edit an architecture that TensorFlow.js wrote. `keras.compatibility` has what it shares with early Keras."""
    _refuse_unlike_keras(model)
    has_masks, changed = any(map(makes_a_mask, layers_in(model))), []
    for layer in list(layers_in(model)):
        if layer["class_name"] == "Sequential":
            _begin_with_input(layer["config"]["layers"])
    for layer in layers_in(model):
        _drop_foreign_settings(layer)
        kind = layer["class_name"]
        if kind == "GlobalAveragePooling1D" and has_masks:
            become_formula(layer, "mean_over_time")
        elif not _drop_ignored_settings(layer):
            continue
        changed.append(f"{name_of(layer)} ({kind})")
    summary = f"These layers follow TensorFlow.js, which computes them differently from Keras: {listed(changed)}."
    primed = [name_of(layer) for layer in layers_in(model) if has_masks and _has_an_initial_state(layer)]
    doubt = (
        f"Where a sequence begins with padding, {listed(primed)} gives zeros until its first step, and in "
        "TensorFlow.js it gives its initial state. Pad sequences at the end."
    )
    edits = (
        Edit.inferred("compatibility", summary, "TensorFlow.js wrote the file.", changed),
        Edit.assumed("compatibility", doubt, "Keras has no setting for it.", primed),
    )
    return [edit.on_both_sides() for edit in edits if edit.places]


def _has_an_initial_state(layer: Config) -> bool:
    return layer["class_name"] in _RECURRENT and any(len(call) > 1 for call in layer.get("inbound_nodes", ()))


def about_differences(model: Config, writer: Writer) -> list[Edit]:
    """The warning for a model from Keras that TensorFlow.js would run with other results."""
    has_masks = any(map(makes_a_mask, layers_in(model)))
    differing = [layer for layer in layers_in(model) if _differs(layer, writer, has_masks)]
    names = [f"{name_of(layer)} ({layer['class_name']})" for layer in (*differing, *_with_a_lost_mask(model))]
    summary = (
        f"TensorFlow.js computes {listed(names)} differently from {writer}, which the model was converted from. The "
        "result follows Keras. To follow TensorFlow.js, load the model there, save it, and upload that."
    )
    return [Edit.assumed("compatibility", summary, "The weights were trained in Keras.", names)] if names else []


def _differs(layer: Config, writer: Writer, has_masks: bool) -> bool:
    kind, config = layer["class_name"], layer["config"]
    if _ignored_settings(layer) or (writer.release >= (3,) and "hard_sigmoid" in activations_of(layer)):
        return True
    if kind == "Bidirectional":
        gives_zeros = has_masks and not writer.is_standalone and config["layer"]["config"].get("return_sequences")
        return bool(gives_zeros or (config.get("backward_layer") and writer.release < (3,)))
    if kind == "UpSampling2D":
        return config.get("interpolation") == "bilinear" and not writer.is_standalone
    return kind == "CenterCrop" or (kind == "GlobalAveragePooling1D" and has_masks)


def _ignored_settings(layer: Config) -> list[str]:
    config, harmless = layer["config"], _IGNORED.get(layer["class_name"], {})
    return [key for key, usual in harmless.items() if config.get(key) and np.any(np.array(config[key]) != usual)]


def _drop_ignored_settings(layer: Config) -> bool:
    return bool([layer["config"].pop(key) for key in _ignored_settings(layer)])


def _begin_with_input(layers: list[Config]) -> None:
    """Move the first layer's shape and type to an input, as TensorFlow.js does. Keras would compute in that type."""
    first = layers[0]["config"]
    if layers[0]["class_name"] != "InputLayer" and first.get("batch_input_shape"):
        config = {"batch_input_shape": first["batch_input_shape"], "dtype": first.get("dtype") or "float32"}
        layers.insert(0, {"class_name": "InputLayer", "config": config | {"name": f"{first['name']}_input"}})


def _drop_foreign_settings(layer: Config) -> None:
    kind, config = layer["class_name"], layer["config"]
    for reference in (reference for call in layer.get("inbound_nodes", ()) for reference in call):
        reference[3:] = [{}]  # TensorFlow.js saves a call's arguments, and never passes them.
    if kind == "InputLayer" or kind in MODELS:
        return
    if kind == "Reshape":
        config["target_shape"] = [-1 if size is None else size for size in config["target_shape"]]
    unset = [key for key, value in config.items() if value is None and key != "merge_mode"]
    of_the_cell = [key for key in config if kind == "RNN" and key not in _RNN_SETTINGS]
    for key in ("dtype", "batch_input_shape", *unset, *of_the_cell):
        config.pop(key, None)


def _refuse_unlike_keras(model: Config) -> None:
    reasons = [
        (layer, "gets a mask in TensorFlow.js that Keras would have dropped") for layer in _with_a_lost_mask(model)
    ]
    for layer in layers_in(model):
        kind, config = layer["class_name"], layer["config"]
        if kind in ("CenterCrop", "Resizing"):
            reasons.append((layer, "samples the image at other positions in TensorFlow.js"))
        elif kind in ("RandomHeight", "RandomWidth"):
            reasons.append((layer, "is random in TensorFlow.js even at inference"))
        elif kind == "RNN" and config.get("return_state") and config["cell"]["class_name"] == "StackedRNNCells":
            reasons.append((layer, "returns its cells' states in another order in TensorFlow.js"))
    if reasons:
        told = listed(f"{name_of(layer)} ({layer['class_name']}) {why}" for layer, why in reasons)
        operators = {layer["class_name"]: [name_of(layer)] for layer, _ in reasons}
        message = f"These layers of TensorFlow.js have no match in Keras: {told}."
        raise ModelkilnError("unsupported_op", message, UPLOAD_ITS_SOURCE, operators=operators)


def _with_a_lost_mask(model: Config) -> Iterator[Config]:
    """The recurrent layers of a masked model that no mask reaches. TensorFlow.js gives them the last one it saw."""
    if not any(map(makes_a_mask, layers_in(model))):
        return
    for layers in (each["config"]["layers"] for each in layers_in(model) if each["class_name"] in MODELS):
        masked, previous = set(), None
        for layer in layers:
            kind, config = layer["class_name"], layer["config"]
            gets_one = (_first_source(layer) or previous) in masked
            gives_steps = kind in _RECURRENT and config.get("layer", layer)["config"].get("return_sequences")
            if kind in _RECURRENT and not gets_one:
                yield layer
            if makes_a_mask(layer) or (gets_one and (kind in _KEEP_A_MASK or gives_steps)):
                masked.add(name_of(layer))
            previous = name_of(layer)


def _first_source(layer: Config) -> str | None:
    """The layer that makes the first input of a layer's first call. A Sequential model's layers name none."""
    if not (calls := layer.get("inbound_nodes")):
        return None
    histories = (entry["keras_history"] for entry in dictionaries_in(calls) if "keras_history" in entry)
    return str((next(histories, None) or calls[0][0])[0])
