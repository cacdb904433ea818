"""One direction of a fused LSTM or RNN. `tflite/recurrent.py` says what the roles of its operands stand for.

ONNX's LSTM cannot clip its cell state, and TensorFlow's converter clips every one to ±10. So it serves only where the
state cannot grow that far, and the others become a Scan.
"""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.recurrence import (
    Step,
    part,
    recurrent_op,
    scan,
    swap_time_and_batch,
)
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_GATES = "iofc"  # In ONNX's order.
_FUNCTIONS = {"RELU": "Relu", "TANH": "Tanh"}
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_NORM_EPSILON = np.float32(1e-8)


class _Pass:
    """The operands of one direction, with the weights of all gates stacked."""

    def __init__(self, site: Site, gates: str) -> None:
        self.site, self.operands = site, dict(zip(site.attribute("roles").split(), site.inputs, strict=True))
        self._is_backward, self._rank = bool(site.attribute("is_backward")), site.rank(self.operands["x"])
        self._gate_count = len(gates)
        self.units, self.width = site.sizes(self.operands["r_c"])[0], site.sizes(self.operands["r_c"])[-1]
        self.steps = 1 if self._rank == 2 else site.sizes(self.operands["x"])[not site.attribute("is_time_major")]
        if "i" in gates and "w_i" not in self.operands:
            self._couple_input_gate()
        for role in (f"r_{gate}" for gate in gates if site.rank(self.operands["r_c"]) == 1):  # It holds a diagonal.
            self.operands[role] = site.op("Mul", self.operands[role], np.eye(self.units, dtype=np.float32))
        self.x, self.w, self.r, self.b = self.operands["x"], *(self._stacked(kind, gates) for kind in "wrb")
        if "a_c" in self.operands:
            self.x = site.op("Concat", self.x, self.operands["auxiliary"], axis=2)
            self.w = site.op("Concat", self.w, self._stacked("a", gates), axis=1)

    def _couple_input_gate(self) -> None:
        """Make the input gate one less the forget gate, which is the sigmoid of the opposite sum."""
        for kind in (kind for kind in "warpbn" if f"{kind}_f" in self.operands):
            forget = self.operands[f"{kind}_f"]
            self.operands[f"{kind}_i"] = forget if kind == "n" else self.site.op("Neg", forget)

    def _stacked(self, kind: str, gates: str) -> str:
        return self.site.op("Concat", *(self.operands[f"{kind}_{gate}"] for gate in gates), axis=0)

    def _time_first(self, sequence: str) -> str:
        if self._rank == 2:
            return self.site.with_axes("Unsqueeze", sequence, [0])
        return sequence if self.site.attribute("is_time_major") else swap_time_and_batch(self.site, sequence)

    def input_sums(self, *, with_bias: bool = True) -> str:
        """What the input adds to the gates, step by step."""
        # The product comes first, since ONNX Runtime can crash on fusing a float16 Transpose into a MatMul.
        sums = self.site.op("MatMul", self.x, self.site.op("Transpose", self.w, perm=[1, 0]))
        return self._time_first(self.site.op("Add", sums, self.b) if with_bias else sums)

    def as_scan(self, step: Step, sums: str, widths: dict[str, int]) -> list[str]:
        """Scan over the input's `sums`. `widths` has the states by role."""
        op, states = self.site.op, []
        for role, width in widths.items():
            shape = op("Concat", op("Gather", op("Shape", sums), np.array([1])), np.array([width]), axis=0)
            states.append((self.operands.get(role) or op("Expand", np.float32(0), shape), width))
        return scan(self.site, step, states, [(sums, self._gate_count * self.units)], is_backward=self._is_backward)

    def as_operator(self, operator: str, states: str, **attributes: list[str]) -> list[str]:
        site = self.site
        biases = site.op("Concat", self.b, np.zeros(self.units * self._gate_count, np.float32), axis=0)
        operands = (self.w, self.r, biases, "", *(self.operands.get(role, "") for role in states))
        sequence, *last = recurrent_op(
            site,
            operator,
            self._time_first(self.x),
            *(each and site.with_axes("Unsqueeze", each, [0]) for each in operands),
            hidden_size=self.units,
            direction="reverse" if self._is_backward else "forward",
            **attributes,
        )
        return [site.with_axes("Squeeze", sequence, [1]), *(site.with_axes("Squeeze", each, [0]) for each in last)]

    def finish(self, sequence: str, *last_states: str) -> None:
        if self._rank == 2:
            sequence = last_states[0]
        elif not self.site.attribute("is_time_major"):
            sequence = swap_time_and_batch(self.site, sequence)
        self.site.becomes(sequence, *last_states)


@repairs("TFL_RnnPass")
def rnn(site: Site) -> None:
    layer = _Pass(site, "c")
    if function := _FUNCTIONS.get(site.attribute("activation")):
        layer.finish(*layer.as_operator("RNN", "h", activations=[function]))
        return
    recurrent = site.op("Transpose", layer.r, perm=[1, 0])

    def step(body: Site, last: str, sums: str) -> list[str]:
        return [_activated(body, body.op("Add", sums, body.op("MatMul", last, recurrent)))] * 2

    layer.finish(*layer.as_scan(step, layer.input_sums(), {"h": layer.units}))


@repairs("TFL_LstmPass")
def lstm(site: Site) -> None:
    layer, clip = _Pass(site, _GATES), site.attribute("cell_clip")
    # With tanh, each step moves the cell state by at most 1.
    may_clip = clip and ("c" in layer.operands or not 0 < layer.steps <= clip)
    has_extras = site.attribute("gate_limit") or layer.operands.keys() & {"p_f", "n_f", "projection"}
    is_plain = site.attribute("activation") == "TANH" and not may_clip and not has_extras
    layer.finish(*layer.as_operator("LSTM", "hc") if is_plain else _lstm_as_scan(layer))


def _lstm_as_scan(layer: _Pass) -> list[str]:
    site, operands, units = layer.site, layer.operands, layer.units
    recurrent, has_norm = site.op("Transpose", layer.r, perm=[1, 0]), "n_f" in operands
    projection = "projection" in operands and site.op("Transpose", operands["projection"], perm=[1, 0])
    input_sums = layer.input_sums(with_bias=not has_norm)
    if site.attribute("gate_limit"):  # The integer kernel saturates before it adds the recurrent part, too.
        limits = np.repeat(np.array([_limit(site, gate) for gate in _GATES], np.float32), units)
        input_sums = site.op("Min", site.op("Max", input_sums, -limits), limits)

    def step(body: Site, last: str, cell: str, sums: str) -> list[str]:
        op = body.op
        sums = op("Add", sums, op("MatMul", last, recurrent))

        def gate(name: str, seen: str) -> str:
            total = part(body, sums, _GATES.index(name) * units, units)
            if peephole := operands.get(f"p_{name}"):
                total = op("Add", total, op("Mul", peephole, seen))
            total = _clipped(body, total, _limit(site, name))
            if has_norm:
                total = op("Add", op("Mul", _normalised(body, total), operands[f"n_{name}"]), operands[f"b_{name}"])
                total = _clipped(body, total, site.attribute("gate_limit"))
            return _activated(body, total) if name == "c" else op("Sigmoid", total)

        kept, added = op("Mul", gate("f", cell), cell), op("Mul", gate("i", cell), gate("c", cell))
        cell = op("Add", _rounded(body, kept, "cell"), _rounded(body, added, "cell"))
        cell = _clipped(body, cell, site.attribute("cell_clip"))
        result = _rounded(body, op("Mul", gate("o", cell), _activated(body, cell)), "hidden")
        if projection:
            result = op("MatMul", result, projection)
            if "projection_bias" in operands:
                result = op("Add", result, operands["projection_bias"])
            result = _rounded(body, _clipped(body, result, site.attribute("projection_clip")), "result")
        return [result, cell, result]

    return layer.as_scan(step, input_sums, {"h": layer.width, "c": units})


def _limit(site: Site, gate: str) -> float:
    """Where the integer kernel saturates a gate's sum, or 0. A coupled input gate has the forget gate's."""
    return float(site.attribute(f"limit_{gate}") or site.attribute("limit_f", 0))


def _activated(site: Site, tensor: str) -> str:
    activation = site.attribute("activation")
    if activation in _CLIPS:
        return site.op("Clip", tensor, *map(np.float32, _CLIPS[activation]))
    return tensor if activation == "NONE" else site.op(_FUNCTIONS[activation], tensor)


def _clipped(site: Site, tensor: str, limit: float | None) -> str:
    return site.op("Clip", tensor, np.float32(-limit), np.float32(limit)) if limit else tensor


def _normalised(site: Site, tensor: str) -> str:
    centred = site.op("Sub", tensor, site.with_axes("ReduceMean", tensor, [1]))
    variance = site.with_axes("ReduceMean", site.op("Mul", centred, centred), [1])
    return site.op("Div", centred, site.op("Sqrt", site.op("Add", variance, _NORM_EPSILON)))


def _rounded(site: Site, tensor: str, grid: str) -> str:
    """The tensor rounded and saturated as the integer kernel stores it, if the kernel is that one."""
    if not site.attribute(grid):
        return tensor
    step, low, high = map(np.float32, site.attribute(grid))
    return site.op("Mul", site.op("Clip", site.op("Round", site.op("Div", tensor, step)), low, high), step)
