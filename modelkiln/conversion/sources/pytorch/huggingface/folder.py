"""Lay a Hugging Face folder out on disk as its library expects it, with only the weights that were chosen."""

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.steps import PREPROCESSING_FILES
from modelkiln.conversion.recognise.choice import named_file, several_weights
from modelkiln.conversion.recognise.folders import TORCH_WEIGHTS
from modelkiln.conversion.recognise.found import File, FoundModel, Kind
from modelkiln.conversion.recognise.refusals import refuse_pointers
from modelkiln.conversion.sources.interface import Context

CONFIG = "config.json"
_SINGLE = {Kind.SAFETENSORS: "model.safetensors", Kind.TORCH_PICKLE: "pytorch_model.bin"}
WEIGHTS_FILES = tuple(_SINGLE.values())  # In the order in which the libraries prefer them.
_INDEX = ".index.json"
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_OF_A_TRAINER = re.compile(r"(training_args\.bin|optimizer\.(pt|bin)|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth)")


@dataclass
class Folder:
    """An uploaded folder, as links in `path`."""

    path: Path
    files: dict[str, File]  # By their paths within it.
    found: FoundModel
    weights: list[File] = field(default_factory=list)

    def part(self, name: str) -> "Folder":
        """A folder inside it. An empty name is the folder itself."""
        inside = {
            str(PurePosixPath(own).relative_to(name)): file
            for own, file in self.files.items()
            if PurePosixPath(own).is_relative_to(name)
        }
        return Folder(self.path / name, inside, self.found)

    def has(self, *names: str) -> bool:
        return any(name in self.files for name in names)

    def read(self, name: str) -> Any:
        """The content of one of its JSON files, or an empty object if it has no such file."""
        if name not in self.files:
            return {}
        self.mark_as_read(self.files[name])
        try:
            content = json.loads(self.files[name].path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise self.files[name].damaged(gist(error)) from error
        # The libraries take no byte-order mark, which an editor may have added.
        (self.path / name).unlink()
        (self.path / name).write_text(json.dumps(content), encoding="utf-8")
        return content

    def mark_as_read(self, *files: File) -> None:
        self.found.also_read.extend(file for file in files if file not in self.found.files)

    def companions(self) -> dict[str, File]:
        """The files that prepare the model's inputs."""
        own = {name: self.files[name] for name in PREPROCESSING_FILES if name in self.files}
        refuse_pointers(list(own.values()))
        self.mark_as_read(*own.values())
        return own

    def choose_weights(self, context: Context, asked: str | None = None) -> None:
        """Leave only one set of weights in it, under the names that the libraries look for."""
        beside = {name: file for name, file in self.files.items() if "/" not in name}
        chosen = self._asked(asked, context) if asked else self._usual(beside)
        rivals = {name: file for name, file in beside.items() if file.kind in TORCH_WEIGHTS or name.endswith(_INDEX)}
        for name in rivals.keys() | chosen.keys():
            (self.path / name).unlink(missing_ok=True)
        for name, file in chosen.items():
            _link(self.path / name, file)
        self.mark_as_read(*chosen.values())
        self.weights = [file for file in chosen.values() if file.kind in TORCH_WEIGHTS]
        inside = {name: file for name, file in self.files.items() if "/" in name and file.kind in TORCH_WEIGHTS}
        unused = {name: file for name, file in (rivals | inside).items() if file not in chosen.values()}
        context.findings.record(*_about_unused(self.weights, unused))

    def _asked(self, asked: str, context: Context) -> dict[str, File]:
        eligible = [file for file in self.found.others if file.kind in TORCH_WEIGHTS or file.name.endswith(_INDEX)]
        file = named_file(asked, eligible, "single weights file")
        context.findings.record(
            Edit.asked("weights_choice", f"Took the weights from {file.name}.", "weights", [file.name])
        )
        return {_SINGLE[file.kind]: file} if file.kind in _SINGLE else self._with_shards(file)

    def _usual(self, beside: dict[str, File]) -> dict[str, File]:
        for name in WEIGHTS_FILES:
            if file := beside.get(name):
                return {_SINGLE[_whole(file).kind]: file}
            if index := beside.get(name + _INDEX):
                return self._with_shards(index)
        weights = [
            file for name, file in beside.items() if file.kind in TORCH_WEIGHTS and not _OF_A_TRAINER.fullmatch(name)
        ]
        if not weights or any(_SHARD.fullmatch(file.name) for file in weights):
            lacks = "the index of its shards" if weights else "its weights"
            hint = "Upload the whole folder, with model.safetensors, or with every shard and their index.json."
            raise ModelkilnError("missing_files", f"The folder of {self.found.main.name} lacks {lacks}.", hint)
        if len(weights) > 1:
            raise several_weights(self.found.main.name, weights)
        return {_SINGLE[weights[0].kind]: weights[0]}

    def _with_shards(self, index: File) -> dict[str, File]:
        try:
            names = sorted(set(json.loads(index.path.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise index.damaged(gist(error)) from error
        beside = {PurePosixPath(file.name).name: file for file in self.found.others if file.folder == index.folder}
        if not names:
            raise index.damaged("It lists no weights.")
        if missing := [str(name) for name in names if name not in beside]:
            message = f"{index.name} lists shards that the upload lacks: {listed(missing)}."
            raise ModelkilnError("missing_files", message, "Upload the whole folder.")
        shards = {name: _whole(beside[name]) for name in names}
        return {_SINGLE[shards[names[0]].kind] + _INDEX: index} | shards


def lay_out(found: FoundModel, context: Context) -> Folder:
    root, main = found.main.folder, "modules.json" if found.main.kind is Kind.HUB_MODULES else CONFIG
    inside = (file for file in found.others if file.folder.is_relative_to(root))
    files = {str(PurePosixPath(file.name).relative_to(root)): file for file in inside} | {main: found.main}
    folder = Folder(Path(tempfile.mkdtemp(dir=context.scratch), "folder"), files, found)
    for name, file in files.items():
        _link(folder.path / name, file)
    return folder


def _link(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(file.path.resolve())


def _whole(weights: File) -> File:
    refuse_pointers([weights])
    if weights.kind not in TORCH_WEIGHTS:
        raise weights.damaged()
    return weights


def _about_unused(chosen: list[File], others: dict[str, File]) -> list[Edit]:
    """Account for the files that hold no other weights. The rest get the usual warning."""
    edits = []
    if states := [file.name for name, file in others.items() if _OF_A_TRAINER.fullmatch(PurePosixPath(name).name)]:
        evidence = "transformers' Trainer keeps its own state under these names."
        edits.append(Edit.inferred("unused_files", f"Did not use {listed(states)}.", evidence, states))
    twin = others.get(_SINGLE[Kind.TORCH_PICKLE])
    if twin and [file.kind for file in chosen] == [Kind.SAFETENSORS] and _hold_the_same(chosen[0], twin):
        summary = f"Did not use {twin.name}, which has the same weights as {chosen[0].name}."
        edits.append(Edit.inferred("unused_files", summary, "Their tensors are equal.", [twin.name]))
    return edits


def _hold_the_same(safe: File, pickled: File) -> bool:
    try:
        ours, theirs = safetensors.torch.load_file(safe.path), torch.load(pickled.path, "cpu", weights_only=True)
        return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())
    except MemoryError:
        raise
    except Exception:  # Both loaders raise whatever they trip over.
        return False
