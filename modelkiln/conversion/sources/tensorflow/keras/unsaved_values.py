"""Find what the author's own Keras layers depend on, and the model's file does not hold."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, layers_in


def about_unsaved_arguments(architecture: Config, own: Mapping[str, Any], keras: Any) -> Iterator[Edit]:
    """Warn of the arguments that a class's get_config() leaves out. Keras's default one saves all that were given."""
    defaults, unsaved = (keras.layers.Layer.get_config, keras.Model.get_config), {}
    for layer in layers_in(architecture):
        kind = own.get(layer.get("registered_name") or layer["class_name"])
        if not inspect.isclass(kind) or getattr(kind, "get_config", None) in defaults or "from_config" in vars(kind):
            continue
        for name, parameter in inspect.signature(kind.__init__).parameters.items():
            if parameter.default is not parameter.empty and name not in layer["config"]:
                unsaved[f"{kind.__name__}({name}={parameter.default!r:.40})"] = name
    if unsaved:
        summary = (
            f"Used the defaults in {listed(unsaved)}, since get_config() does not save those arguments. If the model "
            "was made with other values, add them to get_config() and save it again."
        )
        yield Edit.assumed("code", summary, "Keras itself loads the file so.", unsaved.values())


def refuse_random_arrays(model: Any, load_again: Callable[[], Any]) -> None:
    """An array that a layer draws at random and that is no weight is not saved, so the trained model is lost."""
    if not (arrays := list(_arrays_in(model))):
        return
    pairs = zip(arrays, _arrays_in(load_again()), strict=False)
    if drawn := {name: None for (name, one), (_, other) in pairs if not np.array_equal(one, other, equal_nan=True)}:
        message = f"Each time that the model is loaded, {listed(drawn)} has other values, which its file does not hold."
        raise ModelkilnError(
            "missing_files", message, "Make that a weight with add_weight(), and save the model again."
        )


def _arrays_in(model: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of numbers that the author's layers have as attributes. Weights, which are loaded, are left out."""
    weights = set(map(id, model.weights))
    for layer in model._flatten_layers():
        if type(layer).__module__.partition(".")[0] in ("keras", "tf_keras"):
            continue
        for name, held in vars(layer).items():
            for each in held if isinstance(held, list | tuple) else [held]:
                is_an_array = isinstance(each, np.ndarray | tf.__internal__.EagerTensor | tf.Variable)
                if is_an_array and id(each) not in weights and (array := np.asarray(each)).dtype.kind in "biuf":
                    yield f"{type(layer).__name__}.{name}", array
