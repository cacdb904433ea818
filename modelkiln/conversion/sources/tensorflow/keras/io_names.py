"""Name a Keras model's inputs and outputs after their layers, and say where such a name may mislead."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import Options


def named(tensors: Sequence[Any]) -> dict[str, Any]:
    """The tensors by the name of the layer that makes each. A layer's further results get a number, as in Keras 2."""
    by_name: dict[str, Any] = {}
    for tensor in tensors:
        layer = _layer_of(tensor)
        choices = (layer, *(f"{layer}_{number}" for number in range(1, len(tensors) + 1)))
        by_name[next(name for name in choices if name not in by_name)] = tensor
    return by_name


def about_names(model: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], options: Options) -> Iterator[Edit]:
    """The edits for the names of those of the model's inputs and outputs that the result has."""
    layers = {layer.name for layer in model.layers} if options.outputs else set(map(_layer_of, model.outputs))
    for name, tensor in outputs.items():
        if name in layers and _layer_of(tensor) != name and not options.rename_outputs:
            summary = (
                f"The output {name} is a further result of the layer {_layer_of(tensor)}, and not that of the layer "
                f"{name}. `rename_outputs` gives it a clearer name."
            )
            yield Edit.assumed("renamed", summary, "A layer's further results are numbered.", [name])
    if not options.rename_inputs:
        yield from _about_keys(_structure(model, "inputs"), inputs, "inputs")
    if not options.rename_outputs:
        yield from _about_keys(_structure(model, "outputs"), outputs, "outputs")


def _about_keys(structure: Any, tensors: Mapping[str, Any], side: str) -> Iterator[Edit]:
    """State the keys of a model that takes or gives a dictionary. One that is another tensor's name is a warning."""
    keys = dict(_keys_in(structure))
    own = {name: keys[id(tensor)] for name, tensor in tensors.items() if keys.get(id(tensor), name) != name}
    if own:
        pairs = listed(f"{name} is '{key}'" for name, key in own.items())
        summary = (
            f"The {side} have their layers' names, and not the keys of the model's dictionary: {pairs}. "
            f"`rename_{side}` gives them other names."
        )
        is_crossed = any(key in tensors for key in own.values())
        yield (Edit.assumed if is_crossed else Edit.inferred)(
            "renamed", summary, "The file has both layer names and dictionary keys.", list(own)
        )


def _keys_in(structure: Any, key: str | None = None) -> Iterator[tuple[int, str]]:
    """The id of each tensor that is the value of a dictionary, at any depth, with its key."""
    if isinstance(structure, Mapping):
        for own_key, value in structure.items():
            yield from _keys_in(value, own_key)
    elif isinstance(structure, list | tuple):
        for value in structure:
            yield from _keys_in(value)
    elif key is not None:
        yield id(structure), key


def _structure(model: Any, side: str) -> Any:
    return getattr(model, f"_{side}_struct", getattr(model, f"_nested_{side}", None))  # Keras 3's, or Keras 2's.


def _layer_of(tensor: Any) -> str:
    return str(tensor._keras_history[0].name)
