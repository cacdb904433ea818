"""Read the arrays of the caller's `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.tensors import Tensors

_HOW = "Save one array for each input, with examples along its first axis: np.savez('samples.npz', **{name: array})."


def read_arrays(path: Path) -> Tensors:
    if not zipfile.is_zipfile(path):
        raise misfit("The samples are not an .npz file.")
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name.removesuffix(":0"): np.asarray(file[name]) for name in file.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise misfit(f"The samples cannot be read: {gist(error)}") from error


def misfit(message: str) -> ModelkilnError:
    """The error for samples that cannot be used."""
    return ModelkilnError("invalid_options", message, _HOW)
