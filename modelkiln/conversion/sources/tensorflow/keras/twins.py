"""Second implementations of what `stand_ins.py` and `compatibility.py` supply, in NumPy where that is arithmetic.

They share no code with those, so that a fault in either shows as a difference. Each takes a layer's saved settings.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.keras import bytecode

Shape = list[int | None]
LayerMaker = Callable[..., Any]

_COMMON = ("name", "dtype", "trainable", "batch_input_shape")
_UFUNCS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.true_divide, "**": np.power}


def _gelu(x: Array, approximate: bool = True) -> Any:
    if approximate:
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + tf.math.erf(x / 2**0.5).numpy())  # NumPy has no erf.


def _snake(x: Array, frequency: Any = 1) -> Any:
    return x + (1 - np.cos(2 * frequency * x.astype(np.float64))) / (2 * frequency)


_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "gelu": _gelu,
    "hardshrink": lambda x: np.where((x < -0.5) | (x > 0.5), x, 0),
    "lisht": lambda x: np.tanh(x) * x,
    "mish": lambda x: np.tanh(np.logaddexp(x, 0)) * x,
    "rrelu": lambda x: np.where(x < 0, x * 11 / 48, x),
    "snake": _snake,
    "softshrink": lambda x: np.sign(x) * np.maximum(np.abs(x) - 0.5, 0),
    "tanhshrink": lambda x: x - np.tanh(x),
}


def _in_numpy(compute: Callable[..., Any], tensors: Sequence[Any], shape: Shape) -> Any:
    dtype = tf.as_dtype(tensors[0].dtype)
    if not dtype.is_floating:
        raise TypeError("NumPy and TensorFlow promote integers differently")
    wide = tf.float64 if dtype == tf.float64 else tf.float32

    def run(*arrays: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(compute(*arrays), wide.as_numpy_dtype)

    result = tf.numpy_function(run, [tf.cast(tensor, wide) for tensor in tensors], wide)
    result.set_shape(shape)
    return tf.cast(result, dtype)


def activation_twins() -> dict[str, Callable[[Any], Any]]:
    def twin(compute: Callable[[Array], Any]) -> Callable[[Any], Any]:
        return lambda x: _in_numpy(compute, [x], list(x.shape))

    return {f"Addons>{name}": twin(compute) for name, compute in _ACTIVATIONS.items()}


def _run_bytecode(code: str, x: Array) -> Any:
    instructions, constants = next(bytecode.readings_of(code))
    stack: list[Any] = []
    variables = {0: x}
    for action, argument in instructions:
        if action in _UFUNCS:
            stack[-2:] = [_UFUNCS[action](*stack[-2:])]
        elif action == "negate":
            stack[-1] = np.negative(stack[-1])
        elif action == "store":
            variables[argument] = stack.pop()
        elif action != "return":
            stack.append(variables[argument] if action == "load" else np.array(constants[argument], x.dtype))
    return stack[0]


def _upsample(x: Array, factors: dict[int, int]) -> Array:
    """Bilinear upsampling in which output pixel i lies at input position i / factor."""
    for axis, factor in factors.items():
        below, steps = np.divmod(np.arange(x.shape[axis] * factor), factor)
        share = (steps / factor).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = x.take(below, axis) * (1 - share) + x.take(below + 1, axis, mode="clip") * share
    return x


def _pool(x: Array, bins: dict[int, int], reduce: Callable[..., Any]) -> Array:
    for axis, count in bins.items():
        x = np.stack([reduce(part, axis) for part in np.split(x, count, axis)], axis)
    return x


def _normalise(x: Array, weights: Sequence[Array], config: dict[str, Any]) -> Any:
    last = np.moveaxis(x.astype(np.float64), config["axis"], -1)
    inner = tuple(range(1, x.ndim))
    groups = np.split(last, last.shape[-1] if config["groups"] == -1 else config["groups"], -1)
    centred = [group - group.mean(inner, keepdims=True) for group in groups]
    scaled = [group / np.sqrt(group.var(inner, keepdims=True) + config["epsilon"]) for group in centred]
    gamma, beta = weights[0] if config["scale"] else 1, weights[-1] if config["center"] else 0
    return np.moveaxis(np.concatenate(scaled, -1) * gamma + beta, -1, config["axis"])


def _by_axis(sizes: Sequence[int], data_format: str) -> dict[int, int]:
    return dict(enumerate(sizes, 1 if data_format == "channels_last" else 2))


def _numpy_layer(keras: Any) -> LayerMaker:
    class NumPyLayer(keras.layers.Layer):  # type: ignore[misc]
        """A layer that calls `compute` with its inputs and weights. `sizes` gives the axes that it changes."""

        def __init__(
            self,
            config: dict[str, Any],
            compute: Callable[..., Any],
            sizes: Callable[[Shape], dict[int, int | None]] = lambda _shape: {},
            weight_shapes: Callable[[Shape], list[Shape]] = lambda _shape: [],
            passes_masks: bool = False,
        ) -> None:
            super().__init__(**{key: config[key] for key in _COMMON if key in config})
            self._compute, self._sizes, self._weight_shapes = compute, sizes, weight_shapes
            self._passes_masks = passes_masks

        def build(self, input_shape: Any) -> None:
            for number, shape in enumerate(self._weight_shapes(list(input_shape))):
                self.add_weight(name=f"weight_{number}", shape=shape, initializer="zeros")

        def call(self, inputs: Any) -> Any:
            tensors = tf.nest.flatten(inputs)
            shape = list(tensors[0].shape)
            for axis, size in self._sizes(shape).items():
                shape[axis] = size
            return _in_numpy(self._compute, [*tensors, *self.weights], shape)

        def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
            return previous_mask if self._passes_masks else None

    return NumPyLayer


def layer_twins(keras: Any) -> dict[str, LayerMaker]:
    """A maker for each class, by its name in the file."""
    layer, layers = _numpy_layer(keras), keras.layers

    def upsampling(**config: Any) -> Any:
        factors = _by_axis(config["size"], config["data_format"])

        def sizes(shape: Shape) -> dict[int, int | None]:
            return {axis: (shape[axis] or 0) * factor or None for axis, factor in factors.items()}

        return layer(config, lambda x: _upsample(x, factors), sizes)

    def pooling(reduce: Callable[..., Any]) -> LayerMaker:
        def make(**config: Any) -> Any:
            bins = _by_axis(config["output_size"], config["data_format"])
            return layer(config, lambda x: _pool(x, bins, reduce), lambda _shape: bins)

        return make

    def normalisation(**config: Any) -> Any:
        def shapes(shape: Shape) -> list[Shape]:
            return [[shape[config["axis"]]]] * int(config["scale"] + config["center"])

        return layer(config, lambda x, *own: _normalise(x, own, config), weight_shapes=shapes, passes_masks=True)

    def maxout(**config: Any) -> Any:
        axis, units = config["axis"], config["num_units"]
        return layer(config, lambda x: np.max(np.split(x, x.shape[axis] // units, axis), 0), lambda _: {axis: units})

    def bidirectional(**config: Any) -> Any:
        made = layers.Bidirectional.from_config(config)
        for direction in (made.forward_layer, made.backward_layer):
            direction.zero_output_for_mask = False
        return made

    return {
        "Lambda": lambda **config: layer(config, lambda x: _run_bytecode(config["function"], x)),
        "UpSampling2D": upsampling,
        "Bidirectional": bidirectional,
        "GRU": lambda **config: layers.GRU.from_config(config | {"reset_after": False}),
        "CuDNNGRU": lambda **config: layers.GRU(recurrent_activation="sigmoid", reset_after=True, **config),
        "CuDNNLSTM": lambda **config: layers.LSTM(recurrent_activation="sigmoid", **config),
        "Addons>GELU": lambda **config: layer(config, lambda x: _gelu(x, config["approximate"]), passes_masks=True),
        "Addons>Snake": lambda **config: layer(config, _snake, weight_shapes=lambda _shape: [[]]),
        "Addons>Maxout": maxout,
        "Addons>StochasticDepth": lambda **config: layer(config, lambda x, y: y * config["survival_probability"] + x),
        "Addons>GroupNormalization": normalisation,
        "Addons>InstanceNormalization": lambda **config: normalisation(**config | {"groups": -1}),
        "Addons>SpectralNormalization": lambda **config: layers.SpectralNormalization.from_config(config),
        **{f"Addons>AdaptiveAveragePooling{rank}D": pooling(np.mean) for rank in (1, 2, 3)},
        **{f"Addons>AdaptiveMaxPooling{rank}D": pooling(np.max) for rank in (1, 2, 3)},
    }
