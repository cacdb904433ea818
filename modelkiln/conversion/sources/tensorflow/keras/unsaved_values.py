"""Find what the author's own Keras layers depend on, and the model's file does not hold."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, layers_in

_FOR_TRAINING = ("constraint", "initializer", "regularizer")
_FREE_SIZE = 32


def about_unsaved_arguments(architecture: Config, own: Mapping[str, Any], keras: Any) -> Iterator[Edit]:
    """Warn of the arguments that a class's get_config() leaves out. Keras's default one saves all that were given."""
    defaults, unsaved = (keras.layers.Layer.get_config, keras.Model.get_config), {}
    for layer in layers_in(architecture):
        kind = own.get(layer.get("registered_name") or layer["class_name"])
        if not inspect.isclass(kind) or getattr(kind, "get_config", None) in defaults:
            continue
        for name, default in _optional_arguments(kind):
            if name not in layer["config"] and not name.endswith(_FOR_TRAINING):
                unsaved[f"{kind.__name__}({name}={default!r:.40})"] = name
    if unsaved:
        summary = (
            f"get_config() does not save the arguments in {listed(unsaved)}, so they may have those defaults. If the "
            "model was made with other values, add them to get_config() and save it again."
        )
        yield Edit.assumed("code", summary, "Keras itself loads the file so.", unsaved.values())


def _optional_arguments(kind: type) -> Iterator[tuple[str, Any]]:
    """Those of a class and of the author's classes that its `**kwargs` reach, with their defaults."""
    for base in (base for base in kind.__mro__[:-1] if "__init__" in vars(base) and _is_the_authors(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        yield from ((each.name, each.default) for each in parameters if each.default is not each.empty)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return


def _is_the_authors(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("keras", "tf_keras", "tensorflow")


def refuse_random_values(model: Any, load: Callable[[], Any]) -> None:
    """A value that a layer draws at random and that is no weight is not saved, so the trained model is lost."""
    if not (values := list(_values_in(model))):
        return
    pairs = zip(values, _values_in(again := load()), strict=False)
    drawn = {name: None for (name, one), (_, other) in pairs if not np.array_equal(one, other, equal_nan=True)}
    if drawn and not _compute_the_same(again, load()):  # A call would move the state of `model` itself.
        message = f"Each time that the model is loaded, {listed(drawn)} has other values, which its file does not hold."
        raise ModelkilnError(
            "missing_files", message, "Make that a weight with add_weight(), and save the model again."
        )


def _values_in(model: Any) -> Iterator[tuple[str, Any]]:
    """The numbers that the author's layers have as attributes. Weights, which are loaded, are left out."""
    weights = set(map(id, model.weights))
    for layer in (layer for layer in model._flatten_layers() if _is_the_authors(type(layer))):
        for name, held in vars(layer).items():
            for each in held if isinstance(held, list | tuple) else [held]:
                is_numeric = isinstance(each, np.ndarray | np.number | tf.__internal__.EagerTensor | tf.Variable)
                is_numeric |= type(each) in (int, float) and not name.startswith("_")
                if is_numeric and id(each) not in weights and (array := np.asarray(each)).dtype.kind in "biuf":
                    yield f"{type(layer).__name__}.{name}", array


def _compute_the_same(model: Any, other: Any) -> bool:
    """Whether one call shows that. A subclass, which does not say what it takes, cannot be called yet."""
    random = np.random.default_rng(0)

    def drawn(spec: Any) -> Any:
        return tf.cast(2 * random.random([size or _FREE_SIZE for size in spec.shape]), spec.dtype)

    try:
        feed = tf.nest.map_structure(drawn, model.inputs[0] if len(model.inputs) == 1 else model.input)
        results = (tf.nest.flatten(each(feed, training=False)) for each in (model, other))
        return all(map(np.array_equal, *results))
    except (AttributeError, TypeError, ValueError, tf.errors.OpError):
        return False
