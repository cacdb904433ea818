"""Refuse an architecture whose loading would run uploaded code, or needs code that is not in the file."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tensorflow.python.util.tf_export import get_symbol_from_name

from modelkiln.contract.errors import ALLOW_CODE, ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    MODELS,
    Config,
    activations_of,
    dictionaries_in,
    is_from_keras,
    layers_in,
    name_of,
)

EXPORT_A_SAVED_MODEL = (
    'Export a SavedModel from the program that builds the model, and upload its folder: model.export("saved") '
    '(before Keras 2.12: tf.saved_model.save(model, "saved")).'
)
RUN_ITS_CODE = (
    'If you trust it, send {"code": true}, with the Python files that define any layers and functions of your own. '
    f"{ALLOW_CODE} Otherwise: {EXPORT_A_SAVED_MODEL}"
)
_ADD_ITS_CODE = "Upload the Python file that defines each of them, and name it in `code`."
_RUNS_CODE = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_OPERATOR_LAYERS = {"TFOpLambda", "SlicingOpLambda"}
_UNLISTED_LAYERS = {"AddLoss", "AddMetric", "TensorFlowOpLayer", "TFDConcat", "TFDIdentity"}  # Keras adds these.
_MEMBER_LAYERS = {"ClassMethod", "InstanceMethod", "InstanceProperty"}  # For sparse and ragged tensors.
_KERAS_OPERATIONS = re.compile(r"keras\.src\.ops\.(core|image|linalg|math|nn|numpy)")
_UNLISTED_ACTIVATIONS = {"leaky_relu", "log_softmax", "relu6"}  # Keras 2 loads these as those of tf.nn.
_UNSAFE_FUNCTIONS = re.compile(r"(^|\.)(io|data|raw_ops|debugging|summary)\.|py_func|numpy_function|print")


def refuse_unsafe_layers(model: Config, keras: Any, supplied: Collection[str], *, may_run_code: bool = False) -> None:
    layers = list(layers_in(model))
    unsafe = [f"{name_of(layer)} ({layer['class_name']})" for layer in layers if _runs_code(layer)]
    if unsafe and not may_run_code:
        message = f"These layers hold code or open files, and uploaded code runs only on request: {listed(unsafe)}."
        raise ModelkilnError("unsafe_model", message, RUN_ITS_CODE, layers=unsafe)

    lacking = defaultdict(list)
    for layer in (layer for layer in layers if layer["class_name"] != "__lambda__" or not may_run_code):
        unknown = [name for name in activations_of(layer) if not _is_an_activation(name, keras)]
        for name in [*unknown, *([] if _is_built_in(layer, keras) else [layer["class_name"]])]:
            if name not in supplied:
                lacking[name].append(name_of(layer))
    if lacking:
        names = "; ".join(f"{name} (at {listed(places, limit=3)})" for name, places in lacking.items())
        place = "upload" if may_run_code else "file"
        message = f"The model uses layers or activations whose code is not in the {place}: {names}."
        raise ModelkilnError(
            "unsupported_op", message, _ADD_ITS_CODE if may_run_code else RUN_ITS_CODE, operators=lacking
        )

    entries = () if may_run_code else dictionaries_in(model)
    if foreign := [_qualified(entry) for entry in entries if _imports_foreign_code(entry, keras, supplied)]:
        message = f"Loading the model would import or run {listed(foreign)}, and uploaded code runs only on request."
        raise ModelkilnError("unsafe_model", message, RUN_ITS_CODE)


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


def _is_an_activation(name: str, keras: Any) -> bool:
    return hasattr(keras.activations, name) or name in _UNLISTED_ACTIVATIONS


def _is_built_in(layer: Config, keras: Any) -> bool:
    kind = layer["class_name"]
    if not is_from_keras(layer) or kind in _MEMBER_LAYERS:
        return False
    if kind in (*MODELS, *_OPERATOR_LAYERS, *_UNLISTED_LAYERS) or _KERAS_OPERATIONS.fullmatch(layer.get("module", "")):
        return kind != "Model" or "layers" in layer["config"]
    return layer_class(kind, keras) is not None


def layer_class(name: str, keras: Any) -> type | None:
    found = getattr(keras.layers, name, None) or getattr(getattr(keras.layers, "experimental", None), name, None)
    return found if isinstance(found, type) else None


def _imports_foreign_code(entry: Config, keras: Any, supplied: Collection[str]) -> bool:
    if entry.get("class_name") == "function":
        # Keras 3 would take its own function of that name, and its hard_sigmoid is not that of Keras 2.
        is_of_the_other_keras = keras.__name__ == "keras" and str(entry.get("module")).startswith("tf_keras")
        is_keras_own = "module" in entry and is_from_keras(entry) and not is_of_the_other_keras
        return entry.get("config") not in supplied and not is_keras_own
    is_an_object = "class_name" in entry and entry["class_name"] not in supplied
    return is_an_object and (entry["class_name"] == "__lambda__" or not is_from_keras(entry))


def _qualified(entry: Config) -> str:
    name = entry["config"] if entry["class_name"] == "function" else entry["class_name"]
    return f"{entry['module']}.{name}" if entry.get("module") else f"the author's own {name}"
