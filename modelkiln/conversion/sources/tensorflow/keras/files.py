"""Read a Keras model's architecture from its files, and write a file that holds an edited one."""

import json
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.interface import Context

Config = dict[str, Any]

_DAMAGE = (OSError, KeyError, ValueError, TypeError, zipfile.BadZipFile, zlib.error)
_MODEL_CLASSES: dict[str, Config] = {
    "Sequential": {"module": "keras", "registered_name": None},
    "Functional": {"module": "keras.src.engine.functional", "registered_name": "Functional"},
}
_WEIGHTS_IN_ARCHIVE = "model.weights.h5"


@dataclass(frozen=True)
class Writer:
    """The Keras that wrote a file, which decides what the file means."""

    version: str
    backend: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d+", self.version)[:2])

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
    archive: Path | None  # The .keras file that it came from.

    def write_with(self, architecture: Config, folder: Path) -> Path:
        """One file that Keras loads by itself, with the same weights."""
        with h5py.File(self.weights) as source:
            if "vars" not in source and "layers" not in source:
                return self._write_h5(architecture, source, folder / "model.h5")
        with zipfile.ZipFile(folder / "model.keras", "w") as archive:
            # `to_json` leaves out what an archive's loader needs to find the model's own class.
            archive.writestr(
                "config.json", json.dumps(_MODEL_CLASSES.get(architecture["class_name"], {}) | architecture)
            )
            archive.writestr("metadata.json", json.dumps({"keras_version": self.writer.version}))
            archive.write(self.weights, _WEIGHTS_IN_ARCHIVE)
            if self.archive:
                _copy_assets(self.archive, archive)
        return folder / "model.keras"

    def _write_h5(self, architecture: Config, source: Any, path: Path) -> Path:
        with h5py.File(path, "w") as target:
            target.attrs["model_config"] = json.dumps(architecture)
            source.copy(source.get("model_weights", source), target, "model_weights")
        return path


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
            version = version or _text(file.attrs.get("keras_version")) or _version_by_style(architecture)
            writer = Writer(version, _backend(file, version))
        if "class_name" not in architecture:
            raise ValueError("its architecture does not begin with a model")
    except _DAMAGE as error:
        raise main.damaged(gist(error, limit=200)) from error
    return KerasFiles(architecture, writer, weights, main.path if main.kind is Kind.KERAS_ZIP else None)


def _unzip(file: File, context: Context) -> tuple[Config, str, Path]:
    weights = context.scratch / _WEIGHTS_IN_ARCHIVE
    with zipfile.ZipFile(file.path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > context.limits.max_unpacked_bytes:
            message = f"Unpacked, {file.name} has more than {context.limits.max_unpacked_bytes:,} bytes."
            raise ModelkilnError("limit_exceeded", message, "Have MODELKILN_MAX_UNPACKED_BYTES raised.")
        with archive.open(_WEIGHTS_IN_ARCHIVE) as source, weights.open("wb") as target:
            shutil.copyfileobj(source, target)
        return (
            json.loads(archive.read("config.json")),
            json.loads(archive.read("metadata.json"))["keras_version"],
            weights,
        )


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute or "")


def _version_by_style(architecture: Config) -> str:
    """Guess the version of a file that states none: an unzipped .keras, or the JSON of Keras 1 or 3."""
    text = json.dumps(architecture)
    return "3.0" if '"batch_shape"' in text or '"DTypePolicy"' in text else "2.13" if '"module"' in text else "1.2"


def _backend(file: Any, version: str) -> str:
    weights = file.get("model_weights", file)
    if stated := _text(file.attrs.get("backend") or weights.attrs.get("backend")):
        return stated
    # Keras 1 did not record it, but only TensorFlow's variables have names that end in ":0".
    names = [_text(name) for layer in weights.values() for name in layer.attrs.get("weight_names", ())]
    return "theano" if version.startswith("1.") and names and not any(":" in name for name in names) else "tensorflow"


def _refuse_links(file: Any, upload: File) -> None:
    def reaches_outside(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        entry = file[name]
        return name if isinstance(entry, h5py.Dataset) and (entry.external or entry.is_virtual) else None

    if name := file.visititems_links(reaches_outside):
        message = f"{upload.name} takes {name} from another place, and other files are never opened."
        raise ModelkilnError("unsafe_model", message, "Save the model again with Keras's own save().")
