"""What each of the three libraries makes of a folder."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch

from modelkiln.contract.errors import ALLOW_CODE, ModelkilnError, gist, listed
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.huggingface.folder import Folder
from modelkiln.conversion.sources.pytorch.huggingface.modality import Modality


@dataclass(frozen=True)
class Loaded:
    """A folder's model, with the makers of its inputs."""

    model: EagerModel
    modalities: Sequence[Modality]
    folder: Folder  # The one with its configuration, and its tokenizer or processor.
    labels: Sequence[str] = ()
    missing: Sequence[str] = ()  # The weights that the files lack. They hold NaN, so no result can use them unseen.
    optional_outputs: Sequence[str] = field(default_factory=list)  # Those that may go, if they need missing weights.
    generates: bool = False  # Whether it is a decoder with a head for the next token.


def tensors_of(results: Mapping[str, Any]) -> dict[str, Any]:
    """A model's results without its cache, and without a tower's own output class, which repeats them."""
    return {key: value for key, value in results.items() if _holds_tensors(value)}


def _holds_tensors(value: Any) -> bool:
    return all(map(_holds_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor)


def library(module: str) -> Any:
    """Import a library that the extra brings, and that only some folders need."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:  # torchvision raises the latter beside another build of PyTorch.
        message = f"This folder needs {module}, which cannot be imported here: {gist(error)}"
        hint = "Install modelkiln[huggingface] where jobs run, with the torchvision that matches its PyTorch."
        raise ModelkilnError("unrecognized_model", message, hint, extra="huggingface") from error


def needs_code(what: str) -> ModelkilnError:
    hint = f'If you trust it, upload the folder with its Python files and send {{"code": true}}. {ALLOW_CODE}'
    return ModelkilnError("unsafe_model", f"The folder has code of its own, {what}.", hint)


@contextlib.contextmanager
def loading(folder: Folder, by: str) -> Iterator[None]:
    """Turn whatever a library raises on a folder into an error for the user."""
    names = listed(file.name for file in (folder.found.main, *folder.weights))
    try:
        yield
    except (ModelkilnError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        message = f"The weights in {listed(file.name for file in folder.weights)} need unrestricted unpickling."
        raise ModelkilnError("unsafe_model", message, "Save the model again with save_pretrained().") from error
    except ImportError as error:
        message = f"{by} needs a package for this model that is not installed: {gist(error)}"
        raise ModelkilnError("unsupported_op", message, "Install that package where jobs run.") from error
    except Exception as error:
        hint = "Check that the configuration and the weights belong together, and that each file is complete."
        raise ModelkilnError("corrupt_model", f"{by} cannot load {names}: {gist(error)}", hint) from error
