"""Load the upload a second time without our edits, to prove the model that was loaded with them.

Keras reads a copy of the upload in which only names differ: those of the classes and functions that it lacks, would
misread or must not run. They lead to twins, which get the settings as saved.
"""

import copy
import inspect
import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.keras import bytecode
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, dictionaries_in, layers_in
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, Writer, as_h5_config, link_for_loading
from modelkiln.conversion.sources.tensorflow.keras.keras1_twins import keras1_twins
from modelkiln.conversion.sources.tensorflow.keras.loading import LOAD_ERRORS, Loaded, apply_statistics
from modelkiln.conversion.sources.tensorflow.keras.safety import refuse_unsafe_layers
from modelkiln.conversion.sources.tensorflow.keras.twins import LayerMaker, activation_twins, layer_twins
from modelkiln.conversion.sources.tensorflow.keras.wired_training import predict_ignores_wiring

_TWIN = "Twin>"
_FOR_TRAINING = ("_constraint", "_initializer", "_regularizer", "compile_config")


def load_untouched(files: KerasFiles, loaded: Loaded, keras: Any, context: Context) -> Any | None:
    """The upload as Keras loads it, or None if `loaded` is that already. Raises `RunError`."""
    architecture = copy.deepcopy(files.architecture)
    architecture.pop("compile_config", None)
    may_run_code, own = files.own_objects is not None, files.own_objects or {}
    supplied = _lead_to_twins(architecture, files.writer, keras, spared=[*own, *["Lambda"] * may_run_code])
    is_wired = any(entry.get("training") is True for entry in dictionaries_in(architecture))
    needs_edits = supplied or is_wired or files.writer.backend == "theano" or files.other_weights
    if not needs_edits and _is_as_saved(loaded, files):
        return None
    try:
        refuse_unsafe_layers(architecture, keras, supplied := {**supplied, **own}, may_run_code=may_run_code)
        with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
            model = _load_copy(files, architecture, keras, supplied, Path(folder))
        if files.other_weights and (status := model.load_weights(str(files.other_weights))):
            status.expect_partial()
    except (*LOAD_ERRORS, ModelkilnError) as error:
        raise RunError(f"Keras cannot load it safely without Modelkiln's edits: {gist(error)}") from error
    apply_statistics(model, keras)
    if files.writer.backend == "theano":
        _convolve_as_theano(model, keras)
    mode = context.options.inference_mode
    if is_wired and mode is not False:
        _force_inference(model, keeps_batch_statistics=not mode and not predict_ignores_wiring(files.writer))
    return model


def _is_as_saved(loaded: Loaded, files: KerasFiles) -> bool:
    """Whether only settings for training were changed, and each weight is one of the upload's arrays."""

    def for_inference(architecture: Config) -> Any:
        def kept(entry: Config) -> Config:
            return {key: value for key, value in entry.items() if not key.endswith(_FOR_TRAINING)}

        return json.loads(json.dumps(architecture), object_hook=kept, parse_constant=str)

    def note(_name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and entry.dtype.kind != "O":
            saved.add(_checksum(entry[()]))

    saved: set[int] = set()
    with h5py.File(files.weights) as file:
        parts = [part for name, part in file.items() if "optimizer" not in name and isinstance(part, h5py.Group)]
        for part in parts:
            part.visititems(note)
    weights = (weight.numpy() for weight in loaded.model.weights if hasattr(weight, "numpy"))
    is_unedited: bool = for_inference(loaded.architecture) == for_inference(files.architecture)
    return is_unedited and all(_checksum(weight) in saved for weight in weights)


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).ravel().view(np.uint8).data)


def _lead_to_twins(architecture: Config, writer: Writer, keras: Any, spared: Collection[str]) -> dict[str, Any]:
    """Rename what needs a twin, and return the twins by those names. The `spared` classes run as they are."""
    makers = layer_twins(keras) | (keras1_twins(keras) if writer.release < (2,) else {})
    activations, supplied = activation_twins(), dict[str, Any]()
    for layer in list(layers_in(architecture)):
        kind, config = layer["class_name"], layer["config"]
        if kind in makers and kind not in spared and _needs_twin(kind, config, writer):
            layer["class_name"] = name = _TWIN + kind
            layer.update({"module": None, "registered_name": name} if "module" in layer else {})
            supplied[name] = _as_class(makers[kind], keras)
            if kind == "Lambda":  # As plain text, which Keras has no reason to unmarshal.
                config.update(function=bytecode.code_of(config), output_shape=None)
        for value in (value for key, value in config.items() if key.endswith("activation")):
            if isinstance(value, str) and value in activations:
                supplied[value] = activations[value]
            elif isinstance(value, dict) and value.get("class_name") == "function":
                supplied |= _lead_to_function(value, activations)
    return supplied


def _lead_to_function(entry: Config, activations: dict[str, Any]) -> dict[str, Any]:
    name = entry["config"]
    if str(entry.get("module")).startswith("tensorflow.") and (function := getattr(tf.nn, name.split("_v2")[0], None)):
        entry.update(module="builtins", config=_TWIN + name, registered_name=_TWIN + name)
        return {_TWIN + name: lambda x: function(x)}
    return {name: activations[name]} if name in activations else {}


def _needs_twin(kind: str, config: Config, writer: Writer) -> bool:
    if writer.release < (2,):
        return True
    return {
        "Bidirectional": writer.is_standalone or writer.release < (2, 2),
        "GRU": "reset_after" not in config,
        "UpSampling2D": writer.is_standalone and config.get("interpolation") == "bilinear",
    }.get(kind, True)


def _as_class(make: LayerMaker, keras: Any) -> type:
    """A class for Keras to find, whose `from_config` makes the twin."""
    return type("Twin", (keras.layers.Layer,), {"from_config": staticmethod(lambda config: make(**config))})


def _load_copy(files: KerasFiles, architecture: Config, keras: Any, supplied: dict[str, Any], folder: Path) -> Any:
    upload = files.main
    if upload.kind is Kind.KERAS_JSON:
        with keras.utils.custom_object_scope(supplied):
            model = keras.models.model_from_json(json.dumps(architecture), supplied)
        model.load_weights(str(link_for_loading(File(upload.name, files.weights, Kind.KERAS_WEIGHTS), folder)))
        return model
    if upload.kind is Kind.KERAS_H5:
        path = Path(shutil.copyfile(files.weights, folder / "model.h5"))
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = as_h5_config(architecture, files.writer)
    else:
        path = folder / "model.keras"
        with zipfile.ZipFile(upload.path) as source, zipfile.ZipFile(path, "w") as target:
            target.writestr("config.json", json.dumps(architecture))
            for name in {name for name in source.namelist() if ".." not in name.split("/")}:
                if name in ("metadata.json", "model.weights.h5") or name.startswith("assets/"):
                    with source.open(name) as member, target.open(name, "w", force_zip64=True) as copied:
                        shutil.copyfileobj(member, copied)
    return keras.models.load_model(path, supplied, compile=False, safe_mode=files.own_objects is None)


def _convolve_as_theano(model: Any, keras: Any) -> None:
    layers = keras.layers
    for layer in model._flatten_layers():
        if type(layer) in (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Conv2DTranspose, layers.ConvLSTM2D):
            backwards = (slice(None, None, -1),) * len(layer.kernel_size)
            layer.set_weights([each[backwards] if each.ndim > 1 else each for each in layer.get_weights()])


def _force_inference(model: Any, *, keeps_batch_statistics: bool) -> None:
    """Make the layers ignore `training`, where the loader edits the architecture."""

    def in_inference(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return call(*arguments, **keywords | {"training": False})

    for layer in model._flatten_layers():
        is_spared = any(type(part).__name__.endswith("BatchNormalization") for part in layer._flatten_layers())
        if "training" in inspect.signature(layer.call).parameters and not (keeps_batch_statistics and is_spared):
            layer.call = partial(in_inference, layer.call)
