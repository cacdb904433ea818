"""Read a TensorFlow.js model's JSON, and the weights that its manifest lays out in shards."""

import json
import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.json_format import ParseError

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import File, FoundModel, Kind
from modelkiln.conversion.recognise.refusals import refuse_pointers

Json = dict[str, Any]

_TYPES = {"float32", "int32", "bool", "complex64", "uint8", "uint16", "float16"}
_MODELS = (Kind.TFJS_GRAPH, Kind.TFJS_LAYERS, Kind.TFJS_MANIFEST)
_LENGTH_BYTES = 4  # They come before each string.


class Weight(NamedTuple):
    """One entry of a manifest, with its values."""

    name: str
    values: Array


@contextmanager
def reading(file: File) -> Iterator[None]:
    """Call the file damaged if its JSON lacks a part, or has one of the wrong type."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ParseError) as error:
        detail = f"It lacks {error}." if isinstance(error, KeyError) else gist(error, limit=200)
        raise file.damaged(detail) from error


def read_model(found: FoundModel, findings: Findings) -> tuple[Json, list[Weight]]:
    """The JSON, and the weights in the manifest's order. The shards are added to the model's files."""
    findings.library = "tfjs"
    file = found.weights or found.main
    with reading(file):
        model = json.loads(file.path.read_bytes())
        model = {"weightsManifest": model} if isinstance(model, list) else model
        groups = model.get("weightsManifest") or []
        shards = _find_shards([path for group in groups for path in group["paths"]], file, found)
        found.also_read.extend(dict.fromkeys(shards.values()))
        weights = [
            weight
            for group in groups
            for weight in _read_group(group["weights"], [shards[path] for path in group["paths"]], file)
        ]
        specs = [spec for group in groups for spec in group["weights"]]
        stored = sorted({spec["quantization"]["dtype"] for spec in specs if "quantization" in spec})
    summary = f"{found.main.name} is translated to TensorFlow, which runs the original in place of TensorFlow.js."
    findings.record(Edit.inferred("compatibility", summary, "TensorFlow.js is not run here.").on_both_sides())
    if stored:
        summary = f"Weights stored as {listed(stored)} are dequantised, as TensorFlow.js does on loading."
        findings.record(Edit.inferred("quantisation", summary, "The manifest says how.").on_both_sides())
    return model, weights


def _find_shards(paths: list[str], manifest: File, found: FoundModel) -> dict[str, File]:
    """The uploaded file for each path. No path is ever opened, so none can lead out of the upload."""
    by_name = {file.name: file for file in found.others}
    is_alone = not any(file.kind in _MODELS for file in found.others)
    shards, outside = {}, []
    for path in paths:
        place = posixpath.normpath(posixpath.join(manifest.folder, path.replace("\\", "/")))
        name = posixpath.basename(place)
        # A browser's picker flattens folders. Every model's shards have the same names, so another's are never taken.
        namesakes = [file for file in found.others if is_alone and posixpath.basename(file.name) == name]
        near = by_name.get(place) or by_name.get(str(manifest.folder / name))
        if shard := near or (namesakes[0] if len(namesakes) == 1 else None):
            shards[path] = shard
        elif place.startswith(("/", "../")) or ":" in path:
            outside.append(path)
    if outside:
        message = f"{manifest.name} takes weights from outside the upload, which is never read: {listed(outside, 3)}."
        raise ModelkilnError("unsafe_model", message, f"Put those files beside {manifest.name}, and upload them too.")
    if missing := [path for path in dict.fromkeys(paths) if path not in shards]:
        message = f"{manifest.name} is a TensorFlow.js model, and the upload lacks its weights in {listed(missing)}."
        hint = "Upload the model's whole folder. If a download has renamed those files, give them these names again."
        raise ModelkilnError("missing_files", message, hint, missing=missing)
    refuse_pointers(list(shards.values()))
    return shards


def _read_group(specs: list[Json], shards: list[File], manifest: File) -> list[Weight]:
    """A group's weights lie one after another, across the borders of its shards."""
    content = memoryview(b"".join(shard.path.read_bytes() for shard in shards))
    weights, position = [], 0
    try:
        for spec in specs:
            values, size = _decode(spec, content[position:])
            position += size
            if spec.get("group") != "optimizer":
                weights.append(Weight(spec["name"], values.reshape(spec["shape"])))
    except EOFError:
        position = len(content) + 1
    if position != len(content):
        sizes = listed(f"{shard.name} ({shard.path.stat().st_size:,} bytes)" for shard in shards)
        raise ModelkilnError(
            "corrupt_model",
            f"{manifest.name} lists {'more' if position > len(content) else 'fewer'} weights than are in {sizes}.",
            "A shard is cut short, or belongs to another model. Copy or save the shards again, and upload them.",
        )
    return weights


def _decode(spec: Json, content: memoryview) -> tuple[Array, int]:
    """The values at the start of `content`, and how many bytes they take. Raises `EOFError`."""
    count, quantisation = math.prod(map(int, spec["shape"])), spec.get("quantization")
    if spec["dtype"] == "string":
        return _decode_strings(count, content)
    stored = (quantisation or spec)["dtype"]
    if not _TYPES.issuperset((stored, spec["dtype"])) or count < 0:
        raise ValueError(f"The weight {spec['name']} has a type or a shape that TensorFlow.js does not know.")
    size = count * np.dtype(stored).itemsize
    if size > len(content):
        raise EOFError
    values = np.frombuffer(content[:size], stored)
    if quantisation and stored != "float16":
        values = values * np.float64(quantisation["scale"]) + quantisation["min"]
        values = np.floor(values + 0.5) if spec["dtype"] == "int32" else values  # JavaScript rounds halves up.
    return values.astype(spec["dtype"]), size


def _decode_strings(count: int, content: memoryview) -> tuple[Array, int]:
    texts, end = [], 0
    for _ in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(content[end:start], "little")
        if end > len(content):
            raise EOFError
        texts.append(bytes(content[start:end]))
    return np.array(texts, object), end
