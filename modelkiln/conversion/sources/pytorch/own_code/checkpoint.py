"""Open a file from torch.save() or safetensors, and put its weights into a module."""

import pickle
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.pytorch.own_code.saved_state import SavedState, saved_states
from modelkiln.conversion.sources.pytorch.program import Weights
from modelkiln.conversion.sources.pytorch.weights import are_same, tensors_in
from modelkiln.conversion.sources.uploaded_code import UploadedCode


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
    sets = {place: tensors_in(module.state_dict()) for place, module in modules.items()}
    place, module = next(iter(modules.items()))
    return module, list(_about_rivals(file, place, sets | _by_place(_fitting(content, module))))


def weights_beside(content: Any, module: torch.nn.Module) -> list[str] | None:
    """The tensors outside the prefix of a module's weights. None unless those are all there, with no more under it."""
    states, own = _fitting(content, module), module.state_dict().keys()
    return _beside(states) if any(state.weights.keys() <= own for state in states) else None


def _beside(states: list[SavedState]) -> list[str]:
    """The tensors that share a state_dict with the first of these, and belong to none of the others."""
    prefixes = tuple(state.prefix for state in states if state.place == states[0].place)
    return [name for name in tensors_in(states[0].whole) if not name.startswith(prefixes)]


def load_weights(module: torch.nn.Module, content: Any, file: File) -> tuple[str, list[Edit]]:
    """Fill a module from the first set of weights that fits it, and return the prefix of their names in the file.

    Nothing keeps the value that it was built with.
    """
    name, states = type(module).__name__, _fitting(content, module)
    if not states:
        raise _misfit(module, content, file)
    place, left_over = str(states[0]), [*states[0].load_into(module), *_beside(states)]
    evidence = "It has each of the module's parameters and buffers, with their shapes."
    edits = [Edit.inferred("weights_choice", f"Took the weights from {file.name}, at {place}.", evidence, [file.name])]
    if left_over:
        summary = f"{name} has no place for {listed(left_over)} in {file.name}. Check that `code` builds that model."
        edits.append(Edit.assumed("unused_weights", summary, "They are left out.", left_over))
    return states[0].prefix, [*edits, *_about_rivals(file, place, _by_place(states))]


def _about_rivals(file: File, taken: str, sets: Mapping[str, Weights]) -> Iterator[Edit]:
    if differing := [place for place, other in sets.items() if not are_same(other, sets[taken])]:
        summary = (
            f"{file.name} holds several sets of weights; took {taken}, and not {listed(differing)}. For another, "
            "save it as a file of its own and name that in `weights`."
        )
        yield Edit.assumed("weights_choice", summary, "It comes first.", [file.name])


def _by_place(states: Iterable[SavedState]) -> dict[str, Weights]:
    return {str(state): state.weights for state in states}


def _fitting(content: Any, module: torch.nn.Module) -> list[SavedState]:
    return [state for state in saved_states(content, module) if not any(_faults(module, state.entries))]


def _faults(module: torch.nn.Module, entries: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """What a module saves and these entries lack, and its tensors that have another shape in them."""
    own, weights = module.state_dict(keep_vars=True), tensors_in(entries)
    tensors = tensors_in(own)
    given = {id(tensor) for name, tensor in tensors.items() if name in weights}  # A tied weight may be saved once.
    missing = [name for name, each in own.items() if not (id(each) in given if name in tensors else name in entries)]
    sized = {name: each for name, each in tensors.items() if name in weights and not torch.nn.parameter.is_lazy(each)}
    return [name for name in missing if not name.endswith("num_batches_tracked")], [
        f"{name} is {list(weights[name].shape)} and not {list(tensor.shape)}"
        for name, tensor in sized.items()
        if weights[name].shape != tensor.shape
    ]


def _misfit(module: torch.nn.Module, content: Any, file: File) -> ModelkilnError:
    faults = [_faults(module, state.entries) for state in saved_states(content, module)]
    missing, misshapen = min(faults, key=lambda each: len(each[0]), default=_faults(module, {}))
    name = type(module).__name__
    hint = 'Build the model as it was for training. `code` can give arguments: "model.py:Net(classes=3)".'
    if missing:
        message = f"{file.name} lacks weights that {name} needs: {listed(missing)}."
        return ModelkilnError("missing_files", message, hint, weights=missing[:100])
    return ModelkilnError("invalid_options", f"{file.name} does not fit {name}: {listed(misshapen, limit=4)}.", hint)
