"""A caller's files and options, as both the local and the remote conversion take them."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.public import hub

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
OptionsLike = Options | Mapping[str, Any] | None
# Called with a stage, or "queued", and with how much of it is done where that is known.
OnProgress = Callable[[str, float | None], None]


def as_options(options: OptionsLike) -> Options:
    return options if isinstance(options, Options) else Options.parse(json.dumps(dict(options or {})))


def as_list(paths: Paths | None) -> list[Path]:
    return list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths or ()))


def sample_files(paths: Paths | None) -> list[tuple[str, Path]]:
    """Each file of samples with its name, in order. Unlike a model's files, several may have one name."""
    files: list[tuple[str, Path]] = []
    for path in as_list(paths):
        if not path.exists():
            raise ModelkilnError("missing_files", f"{path} does not exist.", "Check the path of the samples.")
        if not (found := _files_at(path)):
            raise ModelkilnError("missing_files", f"{path} is an empty folder.", "Check the path of the samples.")
        files += found.items()
    return files


def named_files(paths: Paths) -> dict[str, Path]:
    """Each file, by the name that it is uploaded under. A folder gives all of its files but Git's."""
    files: dict[str, Path] = {}
    for path in as_list(paths):
        if hub.is_on_the_hub(path):
            files |= hub.fetch(path.as_posix())
            continue
        if not path.exists():
            raise ModelkilnError("missing_files", f"{path} does not exist.", "Check the path.")
        found = _files_at(path)
        for name in (name for name in found if name in files and not files[name].samefile(found[name])):
            raise ModelkilnError(
                "invalid_request", f"Two of the files are called {name}.", "Name the folder that holds them."
            )
        files |= found
    if not files:
        raise ModelkilnError(
            "missing_files", "There is no file to convert.", "Name the model's files, or their folder."
        )
    return files


def _files_at(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {path.name: path}
    inside = (file for file in sorted(path.rglob("*")) if file.is_file() and ".git" not in file.relative_to(path).parts)
    return {f"{path.resolve().name}/{file.relative_to(path).as_posix()}": file for file in inside}
