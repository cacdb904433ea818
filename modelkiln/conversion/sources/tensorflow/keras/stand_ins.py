"""Layers and activations that we supply in place of ones whose code is not in the file, or has changed."""

import functools
import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.keras import bytecode
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, become

FORMULA = "Modelkiln>Formula"
Tensor = Any


def _snake(x: Tensor, frequency: Tensor = 1.0) -> Tensor:
    return x + tf.square(tf.sin(frequency * x)) / frequency


# Those of tensorflow-addons, with its defaults.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Addons>gelu": lambda x: tf.nn.gelu(x, approximate=True),
    "Addons>hardshrink": lambda x: x * tf.cast(tf.abs(x) > 0.5, x.dtype),
    "Addons>lisht": lambda x: x * tf.tanh(x),
    "Addons>mish": lambda x: x * tf.tanh(tf.nn.softplus(x)),
    "Addons>rrelu": lambda x: tf.nn.leaky_relu(x, (1 / 8 + 1 / 3) / 2),
    "Addons>snake": _snake,
    "Addons>softshrink": lambda x: x - tf.clip_by_value(x, -0.5, 0.5),
    "Addons>tanhshrink": lambda x: x - tf.tanh(x),
}


def _old_bilinear(x: Tensor, size: list[int], data_format: str) -> Tensor:
    """Bilinear upsampling without half-pixel centres."""
    if data_format == "channels_first":
        return tf.transpose(_old_bilinear(tf.transpose(x, [0, 2, 3, 1]), size, "channels_last"), [0, 3, 1, 2])
    result = tf.compat.v1.image.resize_bilinear(x, tf.shape(x)[1:3] * size)
    sizes = [known and known * factor for known, factor in zip(x.shape[1:3], size, strict=True)]
    result.set_shape([None, *sizes, None])
    return result


def _split_axis(x: Tensor, axis: int, sizes: tuple[int, int]) -> Tensor:
    """One of `sizes` is -1."""
    shape = [known or tf.shape(x)[position] for position, known in enumerate(x.shape)]
    parts = [size if size > 0 else shape[axis] // max(sizes) for size in sizes]
    return tf.reshape(x, [*shape[:axis], *parts, *shape[axis + 1 :]])


def _maxout(x: Tensor, num_units: int, axis: int) -> Tensor:
    axis %= len(x.shape)
    return tf.reduce_max(_split_axis(x, axis, (-1, num_units)), axis)


def _adaptive_pooling(x: Tensor, output_size: list[int], data_format: str, is_max: bool) -> Tensor:
    for axis, bins in enumerate(output_size, start=2 if data_format == "channels_first" else 1):
        x = (tf.reduce_max if is_max else tf.reduce_mean)(_split_axis(x, axis, (bins, -1)), axis + 1)
    return x


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "arithmetic": lambda x, expression: bytecode.evaluate(expression, x),
    "old_bilinear": _old_bilinear,
    "mean_over_time": lambda x: tf.reduce_mean(x, 1),
    "gelu": tf.nn.gelu,
    "maxout": _maxout,
    "adaptive_pooling": _adaptive_pooling,
    "stochastic_depth": lambda x, survival_probability: x[0] + survival_probability * x[1],
}


def custom_objects(keras: Any) -> dict[str, Any]:
    """The layers and activations to offer the loader of `keras`, which is the module of Keras 2 or 3."""

    class Formula(keras.layers.Layer):  # type: ignore[misc]
        """A layer without weights."""

        def __init__(self, formula: str, arguments: str, keeps_mask: bool = False, **common: Any) -> None:
            super().__init__(**common)
            self._apply = functools.partial(_FORMULAS[formula], **json.loads(arguments))
            self._keeps_mask = keeps_mask

        def call(self, inputs: Tensor) -> Tensor:
            return self._apply(inputs)

        def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> Tensor:
            return previous_mask if self._keeps_mask else None

    class Snake(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, frequency_initializer: Any = None, **common: Any) -> None:
            super().__init__(**common)
            self.frequency = self.add_weight(name="frequency", shape=(), initializer="ones")

        def call(self, inputs: Tensor) -> Tensor:
            return _snake(inputs, self.frequency)

    return {FORMULA: Formula, "Addons>Snake": Snake, **ACTIVATIONS}


def become_formula(layer: Config, formula: str, *, keeps_mask: bool = False, **arguments: Any) -> None:
    # As text, because Keras would take nested lists and dictionaries for things to track or deserialise.
    become(layer, FORMULA, formula=formula, arguments=json.dumps(arguments), keeps_mask=keeps_mask)


def replace_addon(layer: Config) -> None:
    """Turn a tensorflow-addons layer into one that can be loaded, if we have one for it."""
    kind, config = layer["class_name"].removeprefix("Addons>"), layer["config"]
    if kind.endswith("Normalization") and config.get("axis", -1) < -1:
        return  # Releases of tensorflow-addons differ in the axes that they then reduce.
    if kind in ("GroupNormalization", "InstanceNormalization", "SpectralNormalization"):  # Keras took these in.
        config.update({"groups": -1} if kind == "InstanceNormalization" else {})
        layer["class_name"] = kind.replace("Instance", "Group")
        layer.update({"module": "keras.layers", "registered_name": None} if "module" in layer else {})
    elif kind == "GELU":
        become_formula(layer, "gelu", keeps_mask=True, approximate=config["approximate"])
    elif kind == "Maxout":
        become_formula(layer, "maxout", num_units=config["num_units"], axis=config["axis"])
    elif kind == "StochasticDepth":
        become_formula(layer, "stochastic_depth", survival_probability=config["survival_probability"])
    elif kind.startswith("Adaptive"):
        sizes, layout = config["output_size"], config["data_format"]
        become_formula(layer, "adaptive_pooling", output_size=sizes, data_format=layout, is_max="Max" in kind)
