"""Read a Keras model's architecture from its files, and write a file that holds an edited one."""

import copy
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, dictionaries_in, layers_in, normalise

_DAMAGE = (OSError, KeyError, ValueError, TypeError, zipfile.BadZipFile, zlib.error)
_MODEL_CLASSES: dict[str, Config] = {
    "Sequential": {"module": "keras", "registered_name": None},
    "Functional": {"module": "keras.src.engine.functional", "registered_name": "Functional"},
}
_WEIGHTS_IN_ARCHIVE = "model.weights.h5"
_LATEST_MINOR = 99


@dataclass(frozen=True)
class Writer:
    """The Keras that wrote a file, which decides what the file means."""

    version: str  # Only the major number, if the file states none.
    backend: str | None  # None if the file does not show it.
    is_tfjs: bool = False  # Whether it is TensorFlow.js's own port of Keras 2.

    def __str__(self) -> str:
        return "TensorFlow.js" if self.is_tfjs else f"Keras {self.version}"

    @property
    def release(self) -> tuple[int, ...]:
        return (*(int(number) for number in re.findall(r"\d+", self.version)), _LATEST_MINOR)[:2]

    @property
    def is_stated(self) -> bool:
        return "." in self.version

    @property
    def is_standalone(self) -> bool:
        """Whether it is from before Keras became a part of TensorFlow."""
        return self.release < (2, 4) and not self.version.endswith("tf")


@dataclass(frozen=True)
class KerasFiles:
    """A Keras model's architecture and weights, whichever files they came in."""

    architecture: Config
    writer: Writer
    weights: Path  # An HDF5 file.
    main: File
    other_weights: Path | None = None  # What `load_weights` is to put in place of the model's own.
    own_objects: Mapping[str, Any] | None = None  # The author's classes and functions, if uploaded code may run.

    def with_weights(self, path: Path) -> "KerasFiles":
        """The same model, with the weights of an HDF5 file or a checkpoint's prefix."""
        if not path.is_file():
            return replace(self, other_weights=path)
        with h5py.File(path) as file:
            return replace(
                self, other_weights=path, writer=replace(self.writer, backend=_backend(file, self.writer.version))
            )

    def write_with(self, architecture: Config, folder: Path) -> Path:
        """One file that Keras loads by itself, with the same weights."""
        with h5py.File(self.weights) as source:
            if not _is_by_path(source):
                return self._write_h5(architecture, source, folder / "model.h5")
        with zipfile.ZipFile(folder / "model.keras", "w") as archive:
            # `to_json` leaves out what an archive's loader needs to find the model's own class.
            archive.writestr(
                "config.json", json.dumps(_MODEL_CLASSES.get(architecture["class_name"], {}) | architecture)
            )
            archive.writestr("metadata.json", json.dumps({"keras_version": self.writer.version}))
            archive.write(self.weights, _WEIGHTS_IN_ARCHIVE)
            if self.main.kind is Kind.KERAS_ZIP:
                _copy_assets(self.main.path, archive)
        return folder / "model.keras"

    def _write_h5(self, architecture: Config, source: Any, path: Path) -> Path:
        with h5py.File(path, "w") as target:
            target.attrs["model_config"] = as_h5_config(architecture, self.writer)
            source.copy(source.get("model_weights", source), target, "model_weights")
        return path


def as_h5_config(architecture: Config, writer: Writer) -> str:
    """The architecture as an .h5 file holds it.

    Unless a layer names its module, Keras 3 drops an `axis` that is None or has several entries, and takes Attention's
    "dot" for a function.
    """
    architecture = copy.deepcopy(architecture)
    for layer in layers_in(architecture) if writer.release >= (3,) else ():
        if not isinstance(layer["config"].get("axis", 0), int) or "score_mode" in layer["config"]:
            layer.setdefault("module", "keras.layers")
    return json.dumps(architecture)


def link_for_loading(weights: File, folder: Path) -> Path:
    """A link to a weights file, with the ending by which `load_weights` knows its layout."""
    try:
        with h5py.File(weights.path) as file:
            _refuse_links(file, weights)
            link = Path(tempfile.mkdtemp(dir=folder), _WEIGHTS_IN_ARCHIVE if _is_by_path(file) else "weights.h5")
    except _DAMAGE as error:
        raise weights.damaged(gist(error, limit=200)) from error
    link.symlink_to(weights.path.resolve())
    return link


def weight_names(file: Any) -> dict[str, list[str]]:
    """The names of each layer's weights. The layout of a .keras file has none."""
    groups = file.get("model_weights", file).items()
    return {layer: [_text(name) for name in group.attrs.get("weight_names", ())] for layer, group in groups}


def _is_by_path(file: Any) -> bool:
    """Whether the weights have the layout of a .keras file, and not that of an .h5 model."""
    return ("vars" in file or "layers" in file) and "layer_names" not in file.attrs


def _copy_assets(source: Path, target: zipfile.ZipFile) -> None:
    with zipfile.ZipFile(source) as archive:
        for name in archive.namelist():
            if name.startswith("assets/") and ".." not in name.split("/"):
                target.writestr(name, archive.read(name))


def read_files(found: FoundModel, context: Context) -> KerasFiles:
    main = found.main
    try:
        if main.kind is Kind.KERAS_ZIP:
            architecture, version, weights = _unzip(main, context)
        elif found.weights:
            architecture, weights = json.loads(main.path.read_bytes()), found.weights.path
            version = architecture.get("keras_version", "")
        else:
            with h5py.File(main.path) as file:
                architecture, version, weights = json.loads(file.attrs["model_config"]), "", main.path
        with h5py.File(weights) as file:
            _refuse_links(file, main)
            version = version or _version_of(architecture, _text(file.attrs.get("keras_version")), found)
            writer = Writer(version, _backend(file, version))
        normalise(architecture)
    except _DAMAGE as error:
        raise main.damaged(gist(error, limit=200)) from error
    return KerasFiles(architecture, writer, weights, main)


def _unzip(file: File, context: Context) -> tuple[Config, str, Path]:
    weights = context.scratch / _WEIGHTS_IN_ARCHIVE
    with zipfile.ZipFile(file.path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > context.limits.max_unpacked_bytes:
            message = f"Unpacked, {file.name} has more than {context.limits.max_unpacked_bytes:,} bytes."
            raise ModelkilnError(
                "limit_exceeded",
                message,
                "Raise MODELKILN_MAX_UNPACKED_BYTES, or ask the operator to raise it.",
            )
        with archive.open(_WEIGHTS_IN_ARCHIVE) as source, weights.open("wb") as target:
            shutil.copyfileobj(source, target)
        return (
            json.loads(archive.read("config.json")),
            json.loads(archive.read("metadata.json"))["keras_version"],
            weights,
        )


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute or "")


def _version_of(architecture: Config, of_weights: str, found: FoundModel) -> str:
    """The version of an architecture that states none. Another Keras may have saved a separate weights file."""
    keys = {key for entry in dictionaries_in(architecture) for key in entry}
    major = (
        "3" if "batch_shape" in keys else "2" if any(key.endswith(("module", "_initializer")) for key in keys) else "1"
    )
    return of_weights if of_weights and (not found.weights or of_weights.startswith(major)) else major


def _backend(file: Any, version: str) -> str | None:
    if stated := _text(file.attrs.get("backend") or file.get("model_weights", file).attrs.get("backend")):
        return stated
    names = [name for names in weight_names(file).values() for name in names]
    # Keras 1 did not record it, but only TensorFlow's variables have names that end in ":0".
    if not version.startswith("1") or not names or any(":" in name for name in names):
        return "tensorflow"
    return None if all(name.startswith("param_") for name in names) else "theano"


def _refuse_links(file: Any, upload: File) -> None:
    def reaches_outside(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        entry = file[name]
        return name if isinstance(entry, h5py.Dataset) and (entry.external or entry.is_virtual) else None

    if name := file.visititems_links(reaches_outside):
        message = f"{upload.name} links {name} to data that is stored elsewhere, and other files are never opened."
        raise ModelkilnError("unsafe_model", message, "Save the model again with Keras's own save().")
