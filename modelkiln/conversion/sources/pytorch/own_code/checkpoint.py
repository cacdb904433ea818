"""Open a file from torch.save() or safetensors, and put its weights into a module."""

import pickle
import types
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.pytorch.program import Weights
from modelkiln.conversion.sources.pytorch.weights import are_same, state_dicts
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_COMPILED = "_orig_mod."  # torch.compile puts it before the names of whatever it wraps.


def read_checkpoint(file: File, code: UploadedCode) -> Any:
    """The file's content. A class that it names is taken from the upload where Python cannot import it."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (AttributeError, ModuleNotFoundError) as error:
                if (own := code.find(name, module)) is not None:
                    return own
                if module != "__main__":
                    raise
                message = f"{file.name} needs {name} from the script that saved it, and no uploaded file defines that."
                raise ModelkilnError("missing_files", message, "Upload the file that defines it.", name=name) from error

    pickler = types.ModuleType("pickler")
    vars(pickler).update(Unpickler=Unpickler, load=lambda stream, **settings: Unpickler(stream, **settings).load())
    try:
        if file.kind is Kind.SAFETENSORS:
            return import_module("safetensors.torch").load_file(file.path)
        with file.path.open("rb") as stream:
            return torch.load(stream, map_location="cpu", pickle_module=pickler, weights_only=False)
    except (MemoryError, ModelkilnError):
        raise
    except Exception as error:  # Unpickling raises whatever it trips over.
        raise file.damaged(gist(error)) from error


def whole_module(content: Any, file: File) -> tuple[torch.nn.Module, list[Edit]] | None:
    """The module that was pickled, alone or in a training checkpoint. A loss beside it has no parameters."""
    held = {f"[{name!r}]": each for name, each in content.items()} if isinstance(content, Mapping) else {}
    modules = {
        place: each for place, each in held.items() if isinstance(each, torch.nn.Module) and list(each.parameters())
    }
    if not modules:
        return (content, []) if isinstance(content, torch.nn.Module) else None
    sets = {place: module.state_dict() for place, module in modules.items()}
    place, module = next(iter(modules.items()))
    return module, list(_about_rivals(file, place, sets | _fitting(content, module)))


def fits(content: Any, module: torch.nn.Module) -> bool:
    """Whether the file has weights for all of a module, and none besides under the same prefix."""
    return any(weights.keys() <= module.state_dict().keys() for weights in _fitting(content, module).values())


def load_weights(module: torch.nn.Module, content: Any, file: File) -> list[Edit]:
    """Fill a module from the first set of weights that fits it. Nothing keeps the value that it was built with."""
    name, sets = type(module).__name__, _fitting(content, module)
    if not sets:
        raise _misfit(module, content, file)
    place, weights = next(iter(sets.items()))
    left_over = module.load_state_dict(weights, strict=False).unexpected_keys
    evidence = "It has each of the module's parameters and buffers, with their shapes."
    edits = [Edit.inferred("weights_choice", f"Took the weights from {file.name}, at {place}.", evidence, [file.name])]
    if left_over:
        summary = f"{name} has no place for {listed(left_over)} in {file.name}. Check that `code` builds that model."
        edits.append(Edit.assumed("unused_weights", summary, "They are left out.", left_over))
    return [*edits, *_about_rivals(file, place, sets)]


def _about_rivals(file: File, taken: str, sets: Mapping[str, Weights]) -> Iterator[Edit]:
    if differing := [place for place, other in sets.items() if not are_same(other, sets[taken])]:
        summary = (
            f"{file.name} holds several sets of weights; took {taken}, and not {listed(differing)}. For another, "
            "save it as a file of its own and name that in `weights`."
        )
        yield Edit.assumed("weights_choice", summary, "It comes first.", [file.name])


def _candidates(content: Any, module: torch.nn.Module) -> Iterator[tuple[str, Weights]]:
    """Each set of weights, and each without a prefix that a wrapper such as DataParallel may have given it."""
    first = next(iter(module.state_dict()), "")
    for place, saved in state_dicts(content):
        weights = {name.replace(_COMPILED, ""): tensor for name, tensor in saved.items()}
        ends = (name.removesuffix(first) for name in weights if f".{name}".endswith(f".{first}"))
        for prefix in sorted(
            {"", *ends}, key=lambda each: (each != "", list(weights).index(each + first) if each else 0)
        ):
            own = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
            yield f"{place} under {prefix!r}" if prefix else place, own


def _fitting(content: Any, module: torch.nn.Module) -> dict[str, Weights]:
    return {place: weights for place, weights in _candidates(content, module) if not any(_faults(module, weights))}


def _faults(module: torch.nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """The module's tensors that these weights lack, and those that have another shape in them."""
    own = {name: each for name, each in module.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}
    given = {id(tensor) for name, tensor in own.items() if name in weights}  # A tied weight may be saved once.
    missing = [name for name, each in own.items() if id(each) not in given and not name.endswith("num_batches_tracked")]
    sized = {name: each for name, each in own.items() if name in weights and not torch.nn.parameter.is_lazy(each)}
    return missing, [
        f"{name} is {list(weights[name].shape)} and not {list(tensor.shape)}"
        for name, tensor in sized.items()
        if weights[name].shape != tensor.shape
    ]


def _misfit(module: torch.nn.Module, content: Any, file: File) -> ModelkilnError:
    faults = [_faults(module, weights) for _, weights in _candidates(content, module)]
    missing, misshapen = min(faults, key=lambda each: len(each[0]), default=_faults(module, {}))
    name = type(module).__name__
    hint = 'Build the model as it was for training. `code` can give arguments: "model.py:Net(classes=3)".'
    if missing:
        message = f"{file.name} lacks weights that {name} needs: {listed(missing)}."
        return ModelkilnError("missing_files", message, hint, weights=missing[:100])
    return ModelkilnError("invalid_options", f"{file.name} does not fit {name}: {listed(misshapen, limit=4)}.", hint)
