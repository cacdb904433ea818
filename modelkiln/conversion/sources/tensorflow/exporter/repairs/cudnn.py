"""cuDNN's recurrent layers as ONNX's. tf2onnx has only the first version's GRU, and computes that wrongly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs import repeated_results  # noqa: F401  It registers a handler.
from modelkiln.conversion.sources.tensorflow.exporter.repairs.recurrence import (
    part,
    recurrent_op,
    scan,
    swap_time_and_batch,
)
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

# ONNX's operator for each mode, and cuDNN's number for each of its gates.
_MODES = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_relu": ("RNN", [0]), "rnn_tanh": ("RNN", [0])}
_MOST_LAYERS = 64


@dataclass(frozen=True)
class _Sizes:
    """The sizes that say where each weight is among the parameters."""

    gates: int
    directions: int
    layers: int
    features: int
    units: int
    projected: int  # 0 without a projection.

    @property
    def width(self) -> int:
        return self.projected or self.units

    def matrices(self, layer: int) -> list[tuple[int, int]]:
        """The shapes of one direction's matrices: for the input, for the state, and any projection."""
        rows, features = self.gates * self.units, self.directions * self.width if layer else self.features
        return [(rows, features), (rows, self.width), *[(self.projected, self.units)] * bool(self.projected)]

    def weights_before(self, layer: int) -> int:
        return self.directions * sum(rows * columns for each in range(layer) for rows, columns in self.matrices(each))

    @property
    def total(self) -> int:
        return self.weights_before(self.layers) + self.layers * self.directions * 2 * self.gates * self.units


@repairs("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def cudnn_layers(site: Site) -> None:
    """Convert a stack of layers. They compute in float32, the only type for which ONNX Runtime has them."""
    sizes, is_time_major = _sizes_of(site), site.attribute("time_major", True)
    state_count = 2 if site.attribute("rnn_mode") == "lstm" else 1
    x, *states, params = (site.cast(site.inputs[at], np.float32) for at in (*range(1 + state_count), 3))
    if not is_time_major:
        x = swap_time_and_batch(site, x)
        # cuDNN reads the states layer by layer even so.
        states = [_with_first_sizes_swapped(site, each, sizes) for each in states]
    lengths, last_states = _lengths(site), []
    for layer in range(sizes.layers):
        first = [part(site, each, layer * sizes.directions, sizes.directions, axis=0) for each in states]
        convert = _projecting_layer if sizes.projected else _layer
        x, *last = convert(site, sizes, x, lengths, first, _weights(site, sizes, params, layer))
        last_states.append(last)
    last = [site.op("Concat", *each, axis=0) for each in zip(*last_states, strict=True)]
    if not is_time_major:
        x, last = swap_time_and_batch(site, x), [_with_first_sizes_swapped(site, each, sizes) for each in last]
    results = [site.cast(each, site.dtype(site.inputs[0])) for each in (x, *last)]
    site.becomes(*results, *(np.zeros(0, site.dtype(each)) for each in site.node.output[len(results) :]))


def _sizes_of(site: Site) -> _Sizes:
    """The only sizes that fit both the number of parameters and what is known of the operands' shapes."""
    x, h, c = ((site.shape(tensor) or [-1] * 3) for tensor in site.inputs[:3])
    (total,), projected = site.sizes(site.inputs[3]), site.attribute("num_proj", 0)
    gates, directions = len(_MODES[site.attribute("rnn_mode")][1]), 1 + (site.attribute("direction") == "bidirectional")
    units, states = c[2] if projected else h[2], h[0 if site.attribute("time_major", True) else 1]
    if site.attribute("input_mode") == "skip_input" or (site.attribute("input_mode"), x[2]) == ("auto_select", units):
        raise ValueError("its first layer has no input weights (skip_input), and cuDNN does not document that layout")
    fitting = []
    for layers in [states // directions] if states > 0 else range(1, _MOST_LAYERS):
        rest = total - _Sizes(gates, directions, layers, 0, units, projected).total
        features = x[2] if x[2] > 0 else rest // (directions * gates * units)
        sizes = _Sizes(gates, directions, layers, features, units, projected)
        fitting += [sizes] if min(units, features) > 0 and total in (sizes.total, -1) else []
    if len(fitting) != 1:
        raise ValueError("the shapes of its input, state and parameters do not determine its sizes")
    return fitting[0]


def _with_first_sizes_swapped(site: Site, state: str, sizes: _Sizes) -> str:
    if sizes.layers * sizes.directions == 1:
        return swap_time_and_batch(site, state)
    return site.op("Reshape", state, site.op("Gather", site.op("Shape", state), np.array([1, 0, 2])))


def _lengths(site: Site) -> str:
    """The sequences' lengths, or "" if all are known to be whole, as Keras fills them in without a mask."""
    if len(site.inputs) < 5:
        return ""
    lengths, filler = site.inputs[4], site.producer(site.inputs[4])
    values = site.constant(filler.input[0] if filler and filler.type == "Expand" else lengths)
    steps = (site.shape(site.inputs[0]) or [-1] * 3)[not site.attribute("time_major")]
    return "" if values is not None and (values == steps).all() else lengths


def _weights(site: Site, sizes: _Sizes, params: str, layer: int) -> list[str]:
    """One layer's matrices and then its biases, each with a row for each direction and its gates in ONNX's order."""
    op, directions = site.op, sizes.directions
    order = np.array(_MODES[site.attribute("rnn_mode")][1])

    def section(start: int, size: int) -> str:
        return op("Reshape", part(site, params, start, size), np.array([directions, -1]))

    def reordered(tensor: str, groups: int, *shape: int) -> str:
        gates = op("Gather", op("Reshape", tensor, np.array([directions, groups, sizes.gates, -1])), order, axis=2)
        return op("Reshape", gates, np.array([directions, *shape]))

    start, offset = sizes.weights_before(layer), 0
    found: list[str] = []
    matrices = section(start, sizes.weights_before(layer + 1) - start)
    for rows, columns in sizes.matrices(layer):
        matrix, offset = part(site, matrices, offset, rows * columns), offset + rows * columns
        is_a_projection = len(found) == 2
        shape = np.array([directions, rows, columns])
        found.append(op("Reshape", matrix, shape) if is_a_projection else reordered(matrix, 1, rows, columns))
    count = directions * 2 * sizes.gates * sizes.units
    return [*found, reordered(section(sizes.weights_before(sizes.layers) + layer * count, count), 2, -1)]


def _layer(site: Site, sizes: _Sizes, x: str, lengths: str, first: list[str], weights: list[str]) -> list[str]:
    mode = site.attribute("rnn_mode")
    settings: dict[str, Any] = {"direction": "bidirectional" if sizes.directions == 2 else "forward"}
    if mode == "gru":
        settings["linear_before_reset"] = 1
    elif mode == "rnn_relu":
        settings["activations"] = ["Relu"] * sizes.directions
    y, *last = recurrent_op(site, _MODES[mode][0], x, *weights, lengths, *first, hidden_size=sizes.units, **settings)
    if lengths:  # Runtimes differ on the state after an empty sequence.
        has_steps = site.with_axes("Unsqueeze", site.op("Greater", lengths, np.int32(0)), [1])
        last = [site.op("Where", has_steps, new, old) for new, old in zip(last, first, strict=True)]
    if sizes.directions == 1:
        return [site.with_axes("Squeeze", y, [1]), *last]
    return [site.op("Reshape", site.op("Transpose", y, perm=[0, 2, 1, 3]), np.array([0, 0, 2 * sizes.units])), *last]


def _projecting_layer(
    site: Site, sizes: _Sizes, x: str, lengths: str, first: list[str], weights: list[str]
) -> list[str]:
    """An LSTM with a projection, which ONNX's lacks."""
    op, masks = site.op, []
    if lengths:
        times = op("Range", np.array(0), op("Gather", op("Shape", x), np.array(0)), np.array(1))
        lengths = site.with_axes("Unsqueeze", site.cast(lengths, np.int64), [1])
        masks = [site.cast(op("Less", site.with_axes("Unsqueeze", times, [1, 2]), lengths), np.float32)]
    results = [
        _projecting_pass(site, sizes, x, masks, [op("Gather", each, np.array(at)) for each in (*first, *weights)], at)
        for at in range(sizes.directions)
    ]
    sequences, *last = zip(*results, strict=True)
    stacked = (op("Concat", *(site.with_axes("Unsqueeze", each, [0]) for each in states), axis=0) for states in last)
    return [op("Concat", *sequences, axis=2), *stacked]


def _projecting_pass(site: Site, sizes: _Sizes, x: str, masks: list[str], operands: list[str], at: int) -> list[str]:
    (h, c, *matrices, biases), units = operands, sizes.units
    w, r, projection = (site.op("Transpose", each, perm=[1, 0]) for each in matrices)
    bias = site.op("Add", part(site, biases, 0, 4 * units), part(site, biases, 4 * units, 4 * units))

    def step(body: Site, h: str, c: str, sums: str, mask: str = "") -> list[str]:
        op = body.op
        sums = op("Add", sums, op("MatMul", h, r))
        admit, emit, forget = (op("Sigmoid", part(body, sums, gate * units, units)) for gate in range(3))
        new_c = op("Add", op("Mul", forget, c), op("Mul", admit, op("Tanh", part(body, sums, 3 * units, units))))
        new_h = op("MatMul", op("Mul", emit, op("Tanh", new_c)), projection)
        if not mask:
            return [new_h, new_c, new_h]
        is_within = body.cast(mask, bool)
        return [op("Where", is_within, *pair) for pair in ((new_h, h), (new_c, c), (new_h, np.float32(0)))]

    sequences = [(site.op("Add", site.op("MatMul", x, w), bias), 4 * units), *((mask, 1) for mask in masks)]
    return scan(site, step, [(h, sizes.width), (c, units)], sequences, is_backward=bool(at))
