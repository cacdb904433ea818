"""Write a model and samples that are in the caller's memory to files, and leave both as they were.

The caller has imported the framework already, so nothing here loads one that was not in use.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options
from modelkiln.public import live_keras, live_torch
from modelkiln.public.request import Paths, as_list, sample_files


@contextlib.contextmanager
def as_files(model: Any, samples: Any, options: Options) -> Iterator[tuple[Paths, list[Path], Options]]:
    """A model and its samples as paths, with the options that load them. What is in memory is saved meanwhile."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as copies:
        is_a_dictionary = isinstance(samples, Mapping)
        if samples is not None and not are_paths(samples):
            samples = save_samples(samples, model, Path(copies, "samples.npz"))
        paths = as_list(samples or None)
        if is_live(model):
            arrays = next((path for _, path in sample_files(paths) if path.suffix == ".npz"), None)
            model, options = save_model(model, arrays, is_a_dictionary, options, Path(copies, "model"))
        yield model, paths, options


def are_paths(samples: object) -> bool:
    """Whether samples name files or folders, and are not arrays."""
    return all(
        isinstance(each, str | PathLike) for each in (samples if isinstance(samples, list | tuple) else [samples])
    )


def is_live(model: object) -> bool:
    return bool(live_keras.keras_of(model)) or live_torch.is_a_module(model)


def save_model(
    model: Any, samples: Path | None, takes_a_dictionary: bool, options: Options, folder: Path
) -> tuple[Path, Options]:
    """The model's file or folder, and the options that it needs."""
    folder.mkdir()
    try:
        if live_keras.keras_of(model):
            return live_keras.save(model, samples, takes_a_dictionary, options, folder), options
        return live_torch.save(model, options, folder)
    except ModelkilnError:
        raise
    except Exception as error:  # Both frameworks raise whatever they trip over.
        hint = "Remove attributes that cannot be saved, such as an open file, or save the model and convert the file."
        raise ModelkilnError("invalid_request", f"The model cannot be copied: {gist(error)}", hint) from error


def save_samples(samples: Any, model: object, path: Path) -> Path:
    """Write arrays or tensors: one, a tuple in the order of the model's inputs, or a dictionary by their names."""
    if not isinstance(samples, Mapping):
        given = samples if isinstance(samples, tuple | list) else [samples]
        own = live_torch.input_names(model) if live_torch.is_a_module(model) else live_keras.input_names(model)
        samples = dict(zip([*own, *(f"input_{number}" for number in range(len(given)))], given, strict=False))
    arrays = {str(name): _as_an_array(str(name), each) for name, each in samples.items() if each is not None}
    import_module("numpy").savez(path, **arrays)
    return path


def _as_an_array(name: str, sample: Any) -> Any:
    if isinstance(sample, Mapping) or (isinstance(sample, tuple) and any(getattr(x, "ndim", 0) for x in sample)):
        message = f"The sample for {name} holds several tensors, and an ONNX model's input is a single one."
        raise ModelkilnError("invalid_request", message, "Wrap the model in one that takes each as an argument.")
    if hasattr(sample, "detach"):
        sample = (sample.float() if str(sample.dtype) == "torch.bfloat16" else sample).detach().cpu()
    array = import_module("numpy").asarray(sample)
    return array.astype(str) if array.dtype == object else array
