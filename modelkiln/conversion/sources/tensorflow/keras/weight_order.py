"""Compare the order of a file's weights with the order in which the model reads them.

Keras loads weights by position, and an .h5 file lists each outermost layer's trainable weights before its others. So
weights that were saved with other parts frozen, or with branches in another order, go into the wrong places.
"""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.recognise.found import natural_order


class _Key(NamedTuple):
    """A weight's name, less the scopes that are no layers."""

    layers: tuple[str, ...]  # Those that hold it, within an outermost one.
    name: str

    @property
    def kind(self) -> tuple[str, ...]:
        return (*map(_stem, self.layers), self.name)


def in_the_models_order(weights: Path, model: Any, scratch: Path) -> tuple[Path, list[Edit]]:
    """The file, or a reordered copy, with the edits. It is reordered only within a layer all of whose names match."""
    if not weights.is_file():
        return weights, []
    orders, edits = {}, []
    with h5py.File(weights) as file:
        root = file.get("model_weights", file)
        groups = [name for name in _names(root, "layer_names") if name in root and _names(root[name], "weight_names")]
        layers = [layer for layer in model.layers if layer.weights]
        doubtful = [*_displaced_layers(groups, layers), *_displaced_by_path(root, model)]
        for group, layer in zip(groups, layers, strict=False):
            saved, wanted = _keys(_names(root[group], "weight_names"), layer)
            found, needed = _numbered(saved), _numbered(wanted)
            if not _is_displaced(found, needed):
                continue
            if _is_proven(saved, wanted, layer, is_whole="model_config" in file.attrs):
                orders[group] = [found.index(entry) for entry in needed]
            else:
                doubtful.append(layer.name)
    if doubtful:
        summary = (
            f"The weights of {listed(doubtful)} are taken by position, as Keras loads them, but their names are in "
            "another order than the model's layers. If the names are right, save the trained model as one .keras file."
        )
        edits.append(Edit.assumed("weights_choice", summary, "Keras ignores the names of weights.", doubtful))
    if not orders:
        return weights, edits
    summary = f"Matched the weights of {listed(orders)} by name, since the file lists them in another order."
    evidence = "The file has a weight of each name that the model has."
    edits.append(Edit.inferred("weights_choice", summary, evidence, orders).on_both_sides())
    return _reordered(weights, orders, scratch), edits


def _is_proven(saved: list[_Key], wanted: list[_Key], layer: Any, *, is_whole: bool) -> bool:
    """Whether the names show where each weight belongs."""
    if len(set(saved)) < len(saved):
        return False
    # Numbers have to match only where they tell two weights apart. Keras numbers cells afresh on loading.
    if len({key.kind for key in saved}) < len(saved) and sorted(saved) != sorted(wanted):
        return False
    # A whole model's file says which of its layers are frozen. If those change places, they were renamed.
    held = {each.name for part in layer._flatten_layers() for each in getattr(part, "layers", ())}
    within = [
        [[name for name in (*key.layers, key.name) if name not in held] for key in keys] for keys in (saved, wanted)
    ]
    return not is_whole or within[0] != within[1]


def _reordered(weights: Path, orders: dict[str, Any], scratch: Path) -> Path:
    path = Path(shutil.copyfile(weights, Path(tempfile.mkdtemp(dir=scratch), "weights.h5")))
    with h5py.File(path, "r+") as file:
        for name, order in orders.items():
            attributes = file.get("model_weights", file)[name].attrs
            attributes["weight_names"] = attributes["weight_names"][order]
    return path


def _is_displaced(saved: list[Any], wanted: list[Any]) -> bool:
    """Whether the lists have the same entries in another order."""
    return saved != wanted and sorted(saved) == sorted(wanted)


def _displaced_layers(saved_names: list[str], layers: list[Any]) -> list[str]:
    """The layers whose places in the file have the names of others."""
    both = saved_names, [layer.name for layer in layers]
    saved, wanted = (_numbered([_Key((name,), "") for name in names]) for names in both)
    if not _is_displaced(saved, wanted):
        return []
    return [layer.name for layer, found, needed in zip(layers, saved, wanted, strict=True) if found != needed]


def _displaced_by_path(group: Any, model: Any) -> Iterator[str]:
    """The same for Keras 3's layout, which numbers the layers of each class and notes their names."""
    entries, held = defaultdict(list), group.get("layers", {})
    for key in sorted(held, key=natural_order):
        entries[_stem(key).replace("_", "")].append(held[key])
    for kind, saved in entries.items():
        layers = [layer for layer in model.layers if type(layer).__name__.lower() == kind]
        if any(layer.weights for layer in layers):
            yield from _displaced_layers([str(entry.get("vars", entry).attrs.get("name")) for entry in saved], layers)
        for entry, layer in zip(saved, layers, strict=False):
            yield from _displaced_by_path(entry, layer) if hasattr(layer, "layers") else ()


def _names(group: Any, attribute: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in group.attrs.get(attribute, ())]


def _keys(saved_names: list[str], layer: Any) -> tuple[list[_Key], list[_Key]]:
    """The keys of the saved weights, and of the layer's in the order in which Keras fills them."""
    own = [getattr(weight, "path", weight.name) for weight in (*layer.trainable_weights, *layer.non_trainable_weights)]
    paths = [[name.partition(":")[0].split("/") for name in names] for names in (saved_names, own)]
    # Releases differ in the scopes that they put in a name, such as a cell's or a nested model's.
    stems = {_stem(part.name) for part in layer._flatten_layers(include_self=False) if not hasattr(part, "layers")}
    stems = stems.intersection(*({_stem(scope) for path in side for scope in path[:-1]} for side in paths))
    saved, wanted = (
        [_Key(tuple(scope for scope in path[:-1] if _stem(scope) in stems), path[-1]) for path in side]
        for side in paths
    )
    return saved, wanted


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _numbered(keys: list[_Key]) -> list[tuple[tuple[str, ...], int]]:
    """Each key's kind, and its number within that. A model's layers are numbered on from those of an earlier build."""
    alike = defaultdict(list)
    for key in sorted(keys, key=lambda key: [natural_order(name) for name in key.layers]):
        alike[key.kind].append(key)
    return [(key.kind, alike[key.kind].index(key)) for key in keys]
