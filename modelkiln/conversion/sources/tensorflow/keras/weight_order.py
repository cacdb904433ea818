"""Put the weights of a separate .h5 file in the order in which the model reads them.

Such a file lists a nested model's trainable weights before the others, and Keras loads them by position. So weights
that were saved after layers were frozen or unfrozen would go into the wrong places.
"""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed

_Key = tuple[str | None, str]  # The names of a weight's layer and of the weight.


def in_the_models_order(weights: Path, model: Any, scratch: Path) -> tuple[Path, list[Edit]]:
    """The file, or a reordered copy and the edit that says so. It is reordered only where all of the names match."""
    if not weights.is_file():
        return weights, []
    with h5py.File(weights) as file:
        orders = _new_orders(file.get("model_weights", file), model)
    if not orders:
        return weights, []
    path = Path(shutil.copyfile(weights, Path(tempfile.mkdtemp(dir=scratch), "weights.h5")))
    with h5py.File(path, "r+") as file:
        for name, order in orders.items():
            attributes = file.get("model_weights", file)[name].attrs
            attributes["weight_names"] = attributes["weight_names"][order]
    summary = f"Matched the weights of {listed(orders)} by name, since they were saved with other layers frozen."
    evidence = "The file has a weight of each name that the model has, in another order."
    return path, [Edit.inferred("weights_choice", summary, evidence, orders).on_both_sides()]


def _new_orders(root: Any, model: Any) -> dict[str, Any]:
    """For each group that is in another order than its layer, the positions to take its weights from."""
    groups = [name for name in _names(root, "layer_names") if name in root and _names(root[name], "weight_names")]
    orders = {}
    for group, layer in zip(groups, (layer for layer in model.layers if layer.weights), strict=False):
        held = {each.name for part in layer._flatten_layers() for each in getattr(part, "layers", ())}
        saved = [_key(name, held) for name in _names(root[group], "weight_names")]
        own = (*layer.trainable_weights, *layer.non_trainable_weights)
        wanted = [_key(getattr(weight, "path", weight.name), held) for weight in own]
        if saved != wanted and all(owner for owner, _ in saved + wanted) and sorted(saved) == sorted(wanted):
            orders[group] = order = np.empty(len(saved), int)
            order[_ranking(wanted)] = _ranking(saved)
    return orders


def _names(group: Any, attribute: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in group.attrs.get(attribute, ())]


def _key(name: str, layers: Collection[str]) -> _Key:
    *scopes, last = name.partition(":")[0].split("/")
    return next((scope for scope in reversed(scopes) if scope in layers), None), last


def _ranking(keys: list[_Key]) -> list[int]:
    """The positions of the keys in sorted order. Equal ones, as of a layer's two directions, keep their order."""
    return sorted(range(len(keys)), key=lambda position: keys[position])
