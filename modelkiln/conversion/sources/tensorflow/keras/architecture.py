"""Walk a Keras architecture, which is plain JSON."""

import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]

MODELS = {"Functional", "Model", "Sequential"}
_KERAS_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(activations|constraints|dtype_policies|engine|initializers|layers|mixed_precision|models"
    r"|ops|quantizers|regularizers)(\.\w+)*)?"
)
_NESTED = ("layers", "layer", "backward_layer", "cell", "cells", "activation")


def normalise(model: Config) -> None:
    """Give every model in it the same form. Raises `ValueError` if it is no model."""
    if "class_name" not in model:
        raise ValueError("its architecture does not begin with a model")
    for entry in list(dictionaries_in(model)):
        if entry.get("class_name") == "Sequential" and isinstance(entry["config"], list):  # Before Keras 2.2.3.
            entry["config"] = {"name": entry.get("name"), "layers": entry["config"]}


def layers_in(layer: Config) -> Iterator[Config]:
    """The layer or model itself, and all that it holds. Each is `{"class_name": …, "config": {…}}`."""
    yield layer
    for inner in children_of(layer):
        yield from layers_in(inner)


def children_of(layer: Config) -> Iterator[Config]:
    for key in _NESTED:
        held = layer["config"].get(key)
        for inner in held if isinstance(held, list) else [held]:
            if isinstance(inner, dict) and isinstance(inner.get("config"), dict):
                yield inner


def activations_of(layer: Config) -> list[str]:
    given = (value for key, value in layer["config"].items() if key.endswith("activation") and value)
    names = (value.get("config") if isinstance(value, dict) else value for value in given)
    return [name for name in names if isinstance(name, str)]


def makes_a_mask(layer: Config) -> bool:
    return layer["class_name"] == "Masking" or bool(layer["config"].get("mask_zero"))


def name_of(layer: Config) -> str:
    return str(layer["config"].get("name") or layer.get("name") or layer["class_name"])


def dictionaries_in(value: Any) -> Iterator[Config]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from dictionaries_in(inner)


def is_from_keras(entry: Config) -> bool:
    """Whether an object's module is Keras's, or is not recorded. Keras records `__main__` as None."""
    return "module" not in entry or bool(_KERAS_MODULES.fullmatch(str(entry["module"])))


def become(layer: Config, class_name: str, **config: Any) -> None:
    """Make it a layer of another class, keeping what every layer has."""
    kept = {key: layer["config"][key] for key in ("name", "dtype", "batch_input_shape") if key in layer["config"]}
    layer.update(class_name=class_name, config=kept | config)
    if "module" in layer:
        layer.update(module=None, registered_name=class_name)
