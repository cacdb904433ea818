"""What one file holds, by its content."""

import json
import mmap
import re
import tarfile
import zipfile
import zlib
from pathlib import Path

import h5py

from modelkiln.conversion.recognise.found import Kind
from modelkiln.conversion.recognise.wire import VARIABLE_OPERATORS, protobuf_kind

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends a LevelDB table, which is what a checkpoint's index is.
_TEXT = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+\n)*+"
_HEADS = {
    Kind.LFS_POINTER: _TEXT + rb"version https://git-lfs",
    Kind.WEB_PAGE: _TEXT + rb"(?i:<!doctype html|<html)",
    Kind.UTF16_TEXT: rb"\xff\xfe(?:[\t-~]\x00){4}|\xfe\xff(?:\x00[\t-~]){4}",
    Kind.SEVEN_ZIP: rb"7z\xbc\xaf\x27\x1c",
    Kind.RAR: rb"Rar!\x1a\x07",
    Kind.TFLITE: rb"(?s:....)TFL3",
    Kind.TORCH_PICKLE: rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",  # Before PyTorch 1.6.
    Kind.SAFETENSORS: rb'(?s:....)\x00{4}\{\s*"',  # The length of its header, which may begin as a pickle does.
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.PADDLE: _TEXT + rb'\{\s*"base_code"\s*:',
    # A tensor's version, its levels of detail and its description's version, all zero, then that description.
    Kind.PADDLE_WEIGHTS: rb"\x00{16}[\x02-\x7f]\x00{3}\x08",
    Kind.SAVED_MODEL: _TEXT + rb"saved_model_schema_version\s*:",
    Kind.META_GRAPH: _TEXT + rb"meta_info_def\s*:?\s*\{",
}
_TEXT_GRAPH = re.compile(_TEXT + rb"node\s*:?\s*\{")
_TEXT_VARIABLE = re.compile(rb'\bop\s*:\s*"(?:' + b"|".join(VARIABLE_OPERATORS) + rb')"')
_JSON_OBJECT = re.compile(_TEXT + rb"\{")
_KERAS_LAYER = re.compile(rb'"class_name"\s*:\s*"(?:Sequential|Functional|Model|InputLayer)"')
_TFJS = re.compile(rb'"(?:modelTopology|weightsManifest)"\s*:')
_TFJS_MANIFEST = re.compile(_TEXT + rb'\[\s*\{\s*"(?:paths"\s*:\s*\[|weights"\s*:\s*\[\s*\{\s*"(?:name|shape|dtype)")')
_HUB_CONFIG = re.compile(rb'"(?:architectures"\s*:\s*\[|pretrained_cfg"\s*:\s*\{)')
_UNDER_ITS_OWN_NAME = re.compile(rb'"(?:model_type|architecture)"\s*:')  # Other files have such keys too.
_HUB_MODULES = re.compile(_TEXT + rb'\[\s*\{(?=[^}]*"idx"\s*:)(?=[^}]*"path"\s*:)(?=[^}]*"type"\s*:)')
_COMPRESSED = re.compile(rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ")
# Raw weights can begin with any bytes, so these alone go by name.
_RAW_DATA = re.compile(r".*(\.data-\d+-of-\d+|\.onnx[._]data|-shard\d+(of\d+)?(\.bin)?|\.weights\.bin)", re.IGNORECASE)


def sniff(path: Path, name: str) -> Kind:
    if path.stat().st_size == 0:
        return Kind.EMPTY
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    head = bytes(data[:4096])
    kind = next((kind for kind, pattern in _HEADS.items() if re.match(pattern, head)), None)
    if _RAW_DATA.fullmatch(name):
        return kind if kind is Kind.LFS_POINTER else Kind.OTHER
    if data[-8:] == _TABLE_MAGIC:
        return Kind.CHECKPOINT_TABLE
    if kind:
        return kind
    if head.startswith(b"\x89HDF"):
        return _hdf5_kind(path)
    if head.startswith(b"PK\x03\x04"):
        return _zip_kind(path)
    if head[257:262] == b"ustar" or _COMPRESSED.match(head):
        return _tar_kind(path, otherwise=Kind.COMPRESSED if _COMPRESSED.match(head) else Kind.OTHER)
    if _TEXT_GRAPH.match(head):
        return Kind.BARE_GRAPH if _TEXT_VARIABLE.search(data) else Kind.FROZEN_GRAPH
    if _TFJS_MANIFEST.match(head):
        return Kind.TFJS_MANIFEST
    if _JSON_OBJECT.match(head) and _TFJS.search(data):
        return _tfjs_kind(bytes(data))
    if _JSON_OBJECT.match(head) and _KERAS_LAYER.search(data):
        return Kind.KERAS_JSON
    if _JSON_OBJECT.match(head) and (
        _HUB_CONFIG.search(data) or (name.lower() == "config.json" and _UNDER_ITS_OWN_NAME.search(data))
    ):
        return Kind.HUB_CONFIG
    return Kind.HUB_MODULES if _HUB_MODULES.match(head) else protobuf_kind(data)


def is_text_message(content: bytes) -> bool:
    """Whether a protocol buffer is in its text form."""
    return any(
        re.match(pattern, content) for pattern in (_TEXT_GRAPH, _HEADS[Kind.META_GRAPH], _HEADS[Kind.SAVED_MODEL])
    )


def _tfjs_kind(content: bytes) -> Kind:
    try:
        model = json.loads(content)
    except (ValueError, RecursionError):
        return Kind.DAMAGED
    if isinstance(topology := model.get("modelTopology"), dict):
        return Kind.TFJS_GRAPH if "node" in topology else Kind.TFJS_LAYERS
    return Kind.TFJS_MANIFEST if "weightsManifest" in model else Kind.OTHER


def _hdf5_kind(path: Path) -> Kind:
    try:
        with h5py.File(path) as file:
            if "model_config" in file.attrs:
                return Kind.KERAS_H5
            has_layers = any(name.startswith("layer_names") for name in file.attrs)
            return Kind.KERAS_WEIGHTS if has_layers or {"vars", "layers", "model_weights"} & set(file) else Kind.OTHER
    except (OSError, KeyError, RuntimeError):
        return Kind.DAMAGED


def _zip_kind(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return Kind.DAMAGED
    if {"config.json", "metadata.json"} <= set(names):
        return Kind.KERAS_ZIP
    # PyTorch keeps everything in one folder, named after the file.
    inside = {name.partition("/")[2] for name in names}
    if "archive_format" in inside or "serialized_exported_program.json" in names:
        return Kind.TORCH_EXPORT
    if "data.pkl" in inside and not inside.isdisjoint({"version", ".data/version"}):
        return Kind.TORCHSCRIPT if "constants.pkl" in inside else Kind.TORCH_PICKLE
    return Kind.OTHER if all(name.endswith(".npy") for name in names) else Kind.ZIP


def _tar_kind(path: Path, otherwise: Kind) -> Kind:
    try:
        return Kind.TAR if tarfile.is_tarfile(path) else otherwise
    except (EOFError, ValueError, OverflowError, MemoryError, zlib.error):
        return Kind.DAMAGED
