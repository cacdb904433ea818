"""Refuse an architecture whose loading would run uploaded code, or needs code that is not in the file."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tensorflow.python.util.tf_export import get_symbol_from_name

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.keras.architecture import MODELS, dictionaries_in, layers_in, name_of
from modelkiln.conversion.sources.tensorflow.keras.compatibility import activations_of
from modelkiln.conversion.sources.tensorflow.keras.files import Config, Writer

_EXPORT_A_SAVED_MODEL = (
    "Export a SavedModel where that code is available, and upload its folder: "
    'model = keras.models.load_model(path, custom_objects=…); model.export("saved") '
    '(before Keras 2.12: tf.saved_model.save(model, "saved")).'
)
_RUNS_CODE = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_OPERATOR_LAYERS = {"TFOpLambda", "SlicingOpLambda"}
_MEMBER_LAYERS = {"ClassMethod", "InstanceMethod", "InstanceProperty"}  # For sparse and ragged tensors.
_KERAS_OPERATIONS = re.compile(r"keras\.src\.ops\.(core|image|linalg|math|nn|numpy)")
_KERAS_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(activations|dtype_policies|engine|layers|mixed_precision|models|ops|quantizers)(\.\w+)*)?"
)
_UNSAFE_FUNCTIONS = re.compile(r"(^|\.)(io|data|raw_ops|debugging|summary)\.|py_func|numpy_function|print")
# In a file from standalone Keras, which had none of these, the name belongs to a class of the author's.
_LATER_LAYERS = {
    *("AdditiveAttention", "Attention", "GroupNormalization", "LayerNormalization", "MultiHeadAttention"),
    *("Normalization", "Rescaling", "Resizing", "SpectralNormalization", "UnitNormalization"),
}


def refuse_unsafe_layers(model: Config, writer: Writer, keras: Any, supplied: Collection[str]) -> None:
    layers = list(layers_in(model))
    if unsafe := [f"{name_of(layer)} ({layer['class_name']})" for layer in layers if _runs_code(layer)]:
        message = f"These layers hold code or open files, and uploaded code is never run: {listed(unsafe)}."
        raise ModelkilnError("unsafe_model", message, _EXPORT_A_SAVED_MODEL, layers=unsafe)

    lacking = defaultdict(list)
    for layer in layers:
        unknown = [name for name in activations_of(layer) if not hasattr(keras.activations, name)]
        for name in [*unknown, *([] if _is_built_in(layer, writer, keras) else [layer["class_name"]])]:
            if name not in supplied:
                lacking[name].append(name_of(layer))
    if lacking:
        names = "; ".join(f"{name} (at {listed(places, limit=3)})" for name, places in lacking.items())
        message = f"The model uses layers or activations whose code is not in the file: {names}."
        raise ModelkilnError("unsupported_op", message, _EXPORT_A_SAVED_MODEL, operators=lacking)

    if foreign := [_qualified(entry) for entry in dictionaries_in(model) if _imports_foreign_code(entry, supplied)]:
        message = f"Loading the model would import or run {listed(foreign)}, and uploaded code is never run."
        raise ModelkilnError("unsafe_model", message, _EXPORT_A_SAVED_MODEL)
    if stateful := [name_of(layer) for layer in layers if layer["config"].get("stateful")]:
        raise stateful_model(f"the state of {name}" for name in stateful)


def _runs_code(layer: Config) -> bool:
    kind, config = layer["class_name"], layer["config"]
    if kind in _OPERATOR_LAYERS:
        return not _is_tensor_operation(str(config.get("function")))
    names_a_file = isinstance(config.get("vocabulary"), str)
    return kind in _RUNS_CODE or names_a_file


def _is_tensor_operation(name: str) -> bool:
    """Whether a name in TensorFlow's API is an operation on tensors.

    Keras calls whatever part of TensorFlow's API the file names. Only what dispatches on tensors is an operation.
    """
    function = get_symbol_from_name(name)
    return hasattr(function, "_tf_fallback_dispatchers") and not _UNSAFE_FUNCTIONS.search(name)


def _is_built_in(layer: Config, writer: Writer, keras: Any) -> bool:
    kind, module = layer["class_name"], layer.get("module") or "keras.layers"
    if (
        not _KERAS_MODULES.fullmatch(module)
        or kind in _MEMBER_LAYERS
        or (writer.is_standalone and kind in _LATER_LAYERS)
    ):
        return False
    if kind in (*MODELS, *_OPERATOR_LAYERS, "TensorFlowOpLayer") or _KERAS_OPERATIONS.fullmatch(module):
        return kind != "Model" or "layers" in layer["config"]
    found = getattr(keras.layers, kind, None) or getattr(getattr(keras.layers, "experimental", None), kind, None)
    return isinstance(found, type)


def _imports_foreign_code(entry: Config, supplied: Collection[str]) -> bool:
    if entry.get("class_name") == "function":
        return entry.get("config") not in supplied and not _KERAS_MODULES.fullmatch(str(entry.get("module")))
    is_an_object = "class_name" in entry and entry["class_name"] not in supplied
    return is_an_object and (
        entry["class_name"] == "__lambda__" or not _KERAS_MODULES.fullmatch(entry.get("module") or "keras")
    )


def _qualified(entry: Config) -> str:
    return f"{entry.get('module')}.{entry['config'] if entry['class_name'] == 'function' else entry['class_name']}"
