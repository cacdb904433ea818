"""Compare the order of a file's weights with the order in which the model reads them.

Keras loads weights by position, and an .h5 file lists each outermost layer's trainable weights before its others. So
weights that were saved with other parts frozen, or with branches in another order, go into the wrong places.
"""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.recognise.found import natural_order

_Key = tuple[str, str]  # The name of a weight's layer within a nested model, and its own.


def in_the_models_order(weights: Path, model: Any, scratch: Path) -> tuple[Path, list[Edit]]:
    """The file, or a reordered copy, with the edits. It is reordered only within a layer all of whose names match."""
    if not weights.is_file():
        return weights, []
    orders, edits = {}, []
    with h5py.File(weights) as file:
        root = file.get("model_weights", file)
        groups = [name for name in _names(root, "layer_names") if name in root and _names(root[name], "weight_names")]
        layers = [layer for layer in model.layers if layer.weights]
        doubtful = [*_displaced(groups, [layer.name for layer in layers]), *_displaced_by_path(root, model)]
        for group, layer in zip(groups, layers, strict=False):
            saved, wanted = _keys(_names(root[group], "weight_names"), layer)
            if _displaced(saved, wanted) and _is_named_in_full(saved, layer):
                orders[group] = np.array(_ranking(saved))[np.argsort(_ranking(wanted))]
            elif _displaced(_renumbered(saved), _renumbered(wanted)):
                doubtful.append(layer.name)
    if doubtful:
        summary = (
            f"The weights of {listed(doubtful)} are taken by position, as Keras takes them, but their names are in "
            "another order than the model's layers. If the names are right, save the trained model as one .keras file."
        )
        edits.append(Edit.assumed("weights_choice", summary, "Keras ignores the names of weights.", doubtful))
    if not orders:
        return weights, edits
    summary = f"Matched the weights of {listed(orders)} by name, since they were saved with other parts frozen."
    evidence = "The file has a weight of each name that the model has, in another order."
    edits.append(Edit.inferred("weights_choice", summary, evidence, orders).on_both_sides())
    return _reordered(weights, orders, scratch), edits


def _reordered(weights: Path, orders: dict[str, Any], scratch: Path) -> Path:
    path = Path(shutil.copyfile(weights, Path(tempfile.mkdtemp(dir=scratch), "weights.h5")))
    with h5py.File(path, "r+") as file:
        for name, order in orders.items():
            attributes = file.get("model_weights", file)[name].attrs
            attributes["weight_names"] = attributes["weight_names"][order]
    return path


def _displaced(saved: list[Any], wanted: list[Any]) -> list[Any]:
    """The entries that are in other places, if both lists have the same ones."""
    if sorted(saved) != sorted(wanted):
        return []
    return [entry for entry, other in zip(wanted, saved, strict=True) if entry != other]


def _displaced_by_path(group: Any, model: Any) -> Iterator[str]:
    """The same for Keras 3's layout, which numbers the layers of each class and notes their names."""
    held = [(key, entry) for key, entry in group.get("layers", {}).items() if "vars" in entry]
    saved = {entry["vars"].attrs.get("name"): key for key, entry in sorted(held, key=lambda e: natural_order(e[0]))}
    layers = {layer.name: layer for layer in model.layers if layer.weights and layer.name in saved}
    for kind in dict.fromkeys(_stem(saved[name]) for name in layers):
        yield from _displaced(*([name for name in side if _stem(saved[name]) == kind] for side in (saved, layers)))
    for name in (name for name, layer in layers.items() if hasattr(layer, "layers")):
        yield from _displaced_by_path(group["layers"][saved[name]], layers[name])


def _names(group: Any, attribute: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in group.attrs.get(attribute, ())]


def _held_names(layer: Any) -> set[str]:
    return {each.name for part in layer._flatten_layers() for each in getattr(part, "layers", ())}


def _keys(saved_names: list[str], layer: Any) -> tuple[list[_Key], list[_Key]]:
    """The keys of the saved weights, and of the layer's in the order in which Keras fills them."""
    stems = set(map(_stem, _held_names(layer)))
    own = [getattr(weight, "path", weight.name) for weight in (*layer.trainable_weights, *layer.non_trainable_weights)]
    return [_key(name, stems) for name in saved_names], [_key(name, stems) for name in own]


def _key(name: str, stems: Collection[str]) -> _Key:
    *scopes, last = name.partition(":")[0].split("/")
    return next((scope for scope in reversed(scopes) if _stem(scope) in stems), ""), last


def _is_named_in_full(keys: list[_Key], layer: Any) -> bool:
    held = _held_names(layer)
    return all(owner in held for owner, _ in keys) if held else len(set(keys)) == len(keys)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _renumbered(keys: list[_Key]) -> list[tuple[str, int, str]]:
    """The keys with their layers numbered from 0. Each build of a model numbers on from the one before."""
    owners = sorted({owner for owner, _ in keys}, key=lambda owner: (_stem(owner), natural_order(owner)))
    return [(_stem(owner), owners.index(owner), last) for owner, last in keys]


def _ranking(keys: list[_Key]) -> list[int]:
    """The positions of the keys in sorted order. Equal ones, as of a layer's two directions, keep their order."""
    return sorted(range(len(keys)), key=lambda position: keys[position])
