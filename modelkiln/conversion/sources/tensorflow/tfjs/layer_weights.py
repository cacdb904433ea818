"""Give a Keras model the weights of a TensorFlow.js manifest, which go by name and not by position."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tfjs.files import Weight

_BY_PATH = re.compile(r"(.*/)?vars/\d+")
# TensorFlow.js adds a direction to the name of a Bidirectional layer's inner one each time it saves or loads it.
_DIRECTION = re.compile(r"(forward|backward)_.*")


class _Place(NamedTuple):
    """Where in a model some weights are. Only stacked cells have more than one in a place."""

    layers: tuple[str, ...]  # Those that hold it, from the outermost.
    kind: str


def assign_weights(model: Any, weights: list[Weight], file: File, scratch: Path) -> None:
    if weights and all(_BY_PATH.fullmatch(weight.name) for weight in weights):
        _load_by_path(model, weights, scratch / "tfjs.weights.h5")
        return
    wanted, seen = defaultdict(list), set()
    for place, variable in _variables_in(model, ()):
        if id(variable) not in seen:  # A shared layer is saved once.
            seen.add(id(variable))
            wanted[place].append(variable)
    given = defaultdict(list)
    for weight in weights:
        given[_place_of(weight.name, list(wanted))].append(weight)

    if unfit := [
        "/".join((*place.layers, place.kind))
        for place, variables in wanted.items()
        if [tuple(each.shape) for each in variables] != [each.values.shape for each in given[place]]
    ]:
        message = f"The weights manifest of {file.name} lacks a weight of the right name and shape for {listed(unfit)}."
        hint = "Upload the files as TensorFlow.js or its converter wrote them, with the weights of frozen layers too."
        raise ModelkilnError("corrupt_model" if weights else "missing_files", message, hint)
    if given[None]:
        message = f"No layer of {file.name} has the weights {listed(weight.name for weight in given[None])}."
        raise ModelkilnError("corrupt_model", message, "Upload the files as TensorFlow.js or its converter wrote them.")
    for place, variables in wanted.items():
        for variable, weight in zip(variables, given[place], strict=True):
            variable.assign(weight.values.astype(variable.numpy().dtype))


def _load_by_path(model: Any, weights: list[Weight], path: Path) -> None:
    """Weights that were converted from a .keras file are named for their places in it, so that file is made again."""
    with h5py.File(path, "w") as file:
        file.update(dict(weights))
        file.require_group("vars")
    model.load_weights(str(path))


def _variables_in(layer: Any, holders: tuple[str, ...]) -> Iterator[tuple[_Place, Any]]:
    inner = list(layer._flatten_layers(include_self=False, recursive=False))
    for each in inner:
        direction = _DIRECTION.fullmatch(each.name) if hasattr(layer, "backward_layer") else None
        is_numbered_anew = type(each).__name__.endswith(("Cell", "Cells"))
        name = () if is_numbered_anew else (direction[1] if direction else each.name,)
        yield from _variables_in(each, (*holders, *name))
    held = {id(variable) for each in inner for variable in each.weights}
    yield from ((_Place(holders, _kind(each.name)), each) for each in layer.weights if id(each) not in held)


def _place_of(name: str, places: list[_Place]) -> _Place | None:
    """The one place whose layers make up the most of a weight's name. A layer's own name may have slashes in it."""
    scopes = name.split("/")[:-1]
    directions = [match[1] for scope in scopes if (match := _DIRECTION.fullmatch(scope))]
    path = f"/{'/'.join([*scopes, *directions])}/"
    scores = {
        place: (sum(len(layer) for layer in place.layers if f"/{layer}/" in path), -len(place.layers) * bool(scopes))
        for place in places
        if place.kind == _kind(name)
    }
    best = max(scores.values(), default=(0, 0))
    winners = [place for place, score in scores.items() if score == best]
    return winners[0] if len(winners) == 1 and (best[0] or not scopes) else None


def _kind(name: str) -> str:
    """The last part of a weight's name. Keras 3 calls a depthwise kernel `kernel`, and people rename it back."""
    return name.rpartition("/")[2].partition(":")[0].replace("depthwise_kernel", "kernel")
