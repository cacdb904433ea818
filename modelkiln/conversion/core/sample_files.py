"""Read the arrays of the caller's `.npz` and `.npy` files."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.tensors import Array, Tensors

_HOW = "Save one array for each input, with examples along its first axis: np.savez('samples.npz', **{name: array})."


def read_arrays(paths: Sequence[Path]) -> Tensors:
    """The arrays by name. Those of one name in several files are joined."""
    parts = defaultdict[str, list[Array]](list)
    for name, array in (item for path in paths for item in _arrays_in(path).items()):
        parts[name.removesuffix(":0")].append(array)
    try:
        return {name: np.concatenate(arrays) if len(arrays) > 1 else arrays[0] for name, arrays in parts.items()}
    except (ValueError, TypeError) as error:
        raise misfit(f"The arrays of one name in several files of samples cannot be joined: {gist(error)}") from error


def _arrays_in(path: Path) -> Tensors:
    is_one_array = path.suffix.lower() == ".npy"
    if not (is_one_array or zipfile.is_zipfile(path)):
        raise misfit(f"The samples in {path.name} are not an .npz file.")
    try:
        if not zipfile.is_zipfile(path):
            return {path.stem: np.load(path, allow_pickle=False)}
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise misfit(f"The samples in {path.name} cannot be read: {gist(error)}") from error


def misfit(message: str) -> ModelkilnError:
    """The error for samples that cannot be used."""
    return ModelkilnError("invalid_options", message, _HOW)
