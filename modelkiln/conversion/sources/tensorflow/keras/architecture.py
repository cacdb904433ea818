"""Walk a Keras architecture, which is plain JSON."""

from collections.abc import Iterator
from typing import Any

from modelkiln.conversion.sources.tensorflow.keras.files import Config

MODELS = {"Functional", "Model", "Sequential"}
_NESTED = ("layers", "layer", "backward_layer", "cell", "cells", "activation")


def layers_in(layer: Config) -> Iterator[Config]:
    """The layer or model itself, and all that it holds. Each is `{"class_name": …, "config": {…}}`."""
    yield layer
    for key in _NESTED:
        held = layer["config"].get(key)
        for inner in held if isinstance(held, list) else [held]:
            if isinstance(inner, dict) and isinstance(inner.get("config"), dict):
                yield from layers_in(inner)


def name_of(layer: Config) -> str:
    return str(layer["config"].get("name") or layer.get("name") or layer["class_name"])


def dictionaries_in(value: Any) -> Iterator[Config]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from dictionaries_in(inner)


def become(layer: Config, class_name: str, **config: Any) -> None:
    """Make it a layer of another class, keeping what every layer has."""
    kept = {key: layer["config"][key] for key in ("name", "dtype", "batch_input_shape") if key in layer["config"]}
    layer.update(class_name=class_name, config=kept | config)
    if "module" in layer:
        layer.update(module=None, registered_name=class_name)
