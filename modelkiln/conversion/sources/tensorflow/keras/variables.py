"""The variables in which a Keras model keeps state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import tensorflow as tf

from modelkiln.conversion.core.state import State


class SavedValues:
    """Some of a model's variables, with the values that they had when it was loaded."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self.variables = list(variables)
        self._values = [tf.constant(variable.numpy()) for variable in self.variables]

    def put_back(self) -> None:
        for variable, value in zip(self.variables, self._values, strict=True):
            variable.assign(value)


def variables_of(model: Any) -> dict[int, tuple[str, Any]]:
    """Each TensorFlow variable that a layer holds, with a name, by the id of its handle.

    `model.variables` lacks the state of recurrent layers.
    """
    found: dict[int, tuple[str, Any]] = {}
    for layer in model._flatten_layers():
        # The attribute that its author chose says more than its place in a list of all the weights.
        for key in sorted(vars(layer), key=lambda key: key.startswith("_") and key != "_states"):
            for name, variable in _held_by(vars(layer)[key], f"{layer.name}/{key.lstrip('_')}"):
                found.setdefault(id(variable.handle), (name, variable))
    return found


@contextmanager
def recurrent_state_of_any_batch(model: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Give stateful layers variables with a free batch, for a trace. Yields each stand-in with the layer's own."""
    pairs: list[tuple[Any, Any]] = []

    def stand_in(variable: Any) -> Any:
        pairs.append((tf.Variable(variable, trainable=False, shape=[None, *variable.shape[1:]]), variable))
        return pairs[-1][0]

    with ExitStack() as patches:
        for layer in model._flatten_layers():
            if not (hasattr(layer, "cell") and getattr(layer, "stateful", False)):
                continue
            # Keras 2 keeps TensorFlow's variables in the layer, and Keras 3 each inside a variable of its own.
            places = (
                [(layer, "_states")]
                if "_states" in vars(layer)
                else [(each, "_value") for each in tf.nest.flatten(layer.states)]
            )
            for attributes, key in ((vars(owner), key) for owner, key in places):
                patches.enter_context(
                    mock.patch.dict(attributes, {key: tf.nest.map_structure(stand_in, attributes[key])})
                )
        yield pairs


def possible_state(model: Any, state: Sequence[State]) -> SavedValues:
    """The variables of another copy of the model that may be these pieces: all that have the shape of one."""
    shapes = {piece.initial.shape for piece in state}
    variables = (variable for _, variable in variables_of(model).values()) if state else ()
    return SavedValues(variable for variable in variables if variable.numpy().shape in shapes)


def _held_by(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    value = getattr(value, "_value", value)  # Keras 3 wraps its variables.
    if isinstance(value, tf.Variable):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _held_by(entry, f"{name}/{key}")
