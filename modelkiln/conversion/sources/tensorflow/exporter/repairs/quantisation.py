"""Operators that round real numbers to the steps of an integer type, and back.

They stay arithmetic, in TensorFlow's order of operations, so that a value between two steps goes to the same one.
tf2onnx writes QuantizeLinear and DequantizeLinear, whatever the way of rounding. ONNX Runtime fuses the layers between
such pairs into kernels that round weights again, and that saturate on x86 processors without VNNI.
"""

from typing import Any

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.levels import Levels, along_axis, rounded
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs


@repairs("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantisation(site: Site) -> None:
    op, values = site.op, site.inputs[0]
    lowest, highest = np.float32(site.attribute("narrow_range")), np.float32(2 ** site.attribute("num_bits") - 1)
    bounds: list[Operand] = [*site.inputs[1:]] or [np.float32(site.attribute(name)) for name in ("min", "max")]
    width = op("Sub", bounds[1], bounds[0])
    step = op("Div", width, highest - lowest)
    # A range of no width gives zeros, whatever the values are divided by.
    width, divisor = (op("Where", op("Equal", each, site.number(0)), site.number(1), each) for each in (width, step))
    # The range is moved so that zero is one of its steps.
    zero = op("Sub", lowest, op("Div", bounds[0], divisor))
    zero = rounded(site, op("Min", op("Max", zero, lowest), highest), "HALF_UP")
    start, end = (op("Mul", op("Sub", level, zero), step) for level in (lowest, highest))
    above = op("Sub", op("Max", op("Min", values, end), start), start)
    divides = site.operator == "FakeQuantWithMinMaxVars"
    steps = op("Div", above, divisor) if divides else op("Mul", above, op("Div", highest - lowest, width))
    steps = op("Floor", op("Add", op("Sub", steps, op("Sub", zero, lowest)), site.number(0.5)))
    site.becomes(op("Mul", steps, step))


@repairs("QuantizeAndDequantize", *(f"QuantizeAndDequantizeV{version}" for version in (2, 3, 4)))
def quantise_and_dequantise(site: Site) -> None:
    op, values, is_first = site.op, site.inputs[0], site.operator == "QuantizeAndDequantize"
    bits = int(site.required_constant(site.inputs[3])) if len(site.inputs) > 3 else site.attribute("num_bits")
    levels = Levels.of(bits, signed=site.attribute("signed_input"), narrow=site.attribute("narrow_range"))
    mode, is_given = site.attribute("round_mode", "HALF_TO_EVEN"), site.attribute("range_given")
    bounds: list[Any] = (
        [site.number(site.attribute(f"input_{end}")) for end in ("min", "max")] if is_first else site.inputs[1:3]
    )
    low, high = (along_axis(site, bound) for bound in bounds) if is_given else _extremes(site)
    scale, step, is_set_by_low = levels.scaling(site, low, high)
    if is_given:
        low = op("Where", is_set_by_low, low, op("Mul", step, site.number(levels.lowest)))
        high = op("Where", is_set_by_low, op("Mul", step, site.number(levels.highest)), high)
        values = op("Max", op("Min", values, high), low)
    site.becomes(op("Mul", rounded(site, op("Mul", values, scale), mode), step))


def _extremes(site: Site) -> tuple[str, str]:
    values, axis = site.inputs[0], site.attribute("axis", -1)
    if axis < 0:
        return site.op("ReduceMin", values, keepdims=0), site.op("ReduceMax", values, keepdims=0)
    others = [each for each in range(site.rank(values)) if each != axis]
    low, high = (site.with_axes(name, values, others) if others else values for name in ("ReduceMin", "ReduceMax"))
    return low, high
