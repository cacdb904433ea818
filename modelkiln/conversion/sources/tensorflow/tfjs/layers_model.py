"""Load a TensorFlow.js layers model: a Keras architecture, whose weights are in the shards."""

from typing import Any

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.keras import namesakes, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    MODELS,
    Config,
    children_of,
    dictionaries_in,
    layers_in,
    normalise,
)
from modelkiln.conversion.sources.tensorflow.keras.files import Writer, as_h5_config
from modelkiln.conversion.sources.tensorflow.keras.loading import LOAD_ERRORS, Loaded, apply_statistics, for_inference
from modelkiln.conversion.sources.tensorflow.keras.safety import EXPORT_A_SAVED_MODEL
from modelkiln.conversion.sources.tensorflow.keras.source import keras_for, source_of
from modelkiln.conversion.sources.tensorflow.tfjs import layer_meaning
from modelkiln.conversion.sources.tensorflow.tfjs.files import Json, read_model, reading
from modelkiln.conversion.sources.tensorflow.tfjs.layer_weights import assign_weights


def load(found: FoundModel, context: Context) -> Source:
    model, weights = read_model(found, context.findings)
    with reading(found.main):
        architecture, writer = _read_topology(model["modelTopology"])
    keras = keras_for(writer, context.findings)
    try:
        loaded = _build(architecture, writer, keras, context)
        assign_weights(loaded.model, weights, found.main, context.scratch)
    except LOAD_ERRORS as error:
        message = f"Keras cannot load {found.main.name}: {gist(error)}"
        raise ModelkilnError("corrupt_model", message, layer_meaning.UPLOAD_ITS_SOURCE) from error
    except ModelkilnError as error:
        if error.failure.hint.endswith(EXPORT_A_SAVED_MODEL):  # That advice is for a Keras file, which this is not.
            error.failure.hint = layer_meaning.UPLOAD_ITS_SOURCE
        raise
    apply_statistics(loaded.model, keras)
    return source_of(loaded, writer, keras, context)


def _read_topology(topology: Json) -> tuple[Config, Writer]:
    architecture = topology.get("model_config") or topology
    normalise(architecture)
    entries = list(dictionaries_in(architecture))
    for entry in (entry for entry in entries if "batchInputShape" in entry):
        # People write this for Keras 3's `batch_shape`, to make TensorFlow.js load the file.
        entry["batch_input_shape"] = entry.pop("batchInputShape")
    version = str(topology.get("keras_version") or architecture.get("keras_version") or "")
    if version.startswith("tfjs"):
        return architecture, Writer("2", "tensorflow", is_tfjs=True)
    version = version or ("3" if any("batch_shape" in entry for entry in entries) else "2")
    # The converter leaves Theano's kernels as they are, and TensorFlow.js does not flip them.
    return architecture, Writer(version, "tensorflow")


def _build(architecture: Config, writer: Writer, keras: Any, context: Context) -> Loaded:
    """The model, with weights that have yet to be assigned."""
    supplied = stand_ins.custom_objects(keras)
    if writer.is_tfjs:
        supplied |= layer_meaning.ACTIVATIONS
        context.findings.record(*layer_meaning.restate_for_keras(architecture))
    else:
        namesakes.refuse_namesakes(namesakes.by_settings(architecture, writer, keras))
        context.findings.record(*layer_meaning.about_differences(architecture, writer))
    architecture = for_inference(architecture, writer, keras, supplied, context)
    if writer.release < (3,) or "module" in architecture:
        return Loaded(keras.models.model_from_json(as_h5_config(architecture, writer), supplied), architecture)
    return Loaded(_build_in_keras_3(architecture, writer, supplied), architecture)


def _build_in_keras_3(architecture: Config, writer: Writer, supplied: dict[str, Any]) -> Any:
    """Keras 3 reads layers that name no module only as a part of loading an .h5 file, and then not within a wrapper."""
    from keras.src.legacy.saving import json_utils, saving_options, saving_utils

    for wrapper in (layer for layer in layers_in(architecture) if layer["class_name"] not in MODELS):
        for inner in children_of(wrapper):
            inner.setdefault("module", "keras" if inner["class_name"] in MODELS else "keras.layers")
    with saving_options.keras_option_scope(use_legacy_config=True):
        return saving_utils.model_from_config(json_utils.decode(as_h5_config(architecture, writer)), supplied)
