"""Operators that round real numbers to the steps of an integer type, and back.

tf2onnx takes only eight bits, ignores the way of rounding, and lets a narrow range reach -128. The formulas keep
TensorFlow's order of operations, so that a value between two steps goes to the same one.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.levels import Levels, along_axis, rounded
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs

_PAIRS_BY_AXIS_SINCE = 13


@repairs("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantisation(site: Site) -> None:
    op, values = site.op, site.inputs[0]
    lowest, highest = np.float32(site.attribute("narrow_range")), np.float32(2 ** site.attribute("num_bits") - 1)
    bounds: list[Operand] = [*site.inputs[1:]] or [np.float32(site.attribute(name)) for name in ("min", "max")]
    low, high = _known(site, bounds)
    is_fixed = low is not None and high is not None and not site.operator.endswith("PerChannel")
    if lowest == 0 and highest == 255 and is_fixed and low <= 0 < high:
        site.as_stock()
        return
    width = op("Sub", bounds[1], bounds[0])
    step, is_a_point = op("Div", width, highest - lowest), op("Equal", width, site.number(0))
    per_unit = op("Where", is_a_point, site.number(0), op("Div", highest - lowest, width))
    # The range is moved so that zero is one of its steps.
    zero = op("Sub", lowest, op("Where", is_a_point, site.number(0), op("Div", bounds[0], step)))
    zero = rounded(site, op("Min", op("Max", zero, lowest), highest), "HALF_UP")
    start, end = (op("Mul", op("Sub", level, zero), step) for level in (lowest, highest))
    steps = op("Mul", op("Sub", op("Max", op("Min", values, end), start), start), per_unit)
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
    if is_given and mode == "HALF_TO_EVEN" and _became_a_pair(site, levels, bounds):
        return
    low, high = (along_axis(site, bound) for bound in bounds) if is_given else _extremes(site)
    scale, step, is_set_by_low = levels.scaling(site, low, high)
    if is_given:
        low = op("Where", is_set_by_low, low, op("Mul", step, site.number(levels.lowest)))
        high = op("Where", is_set_by_low, op("Mul", step, site.number(levels.highest)), high)
        values = op("Max", op("Min", values, high), low)
    site.becomes(op("Mul", rounded(site, op("Mul", values, scale), mode), step))


def _known(site: Site, bounds: list[Operand]) -> list[Any]:
    """Each bound's value, or None where it is computed."""
    return [site.constant(bound) if isinstance(bound, str) else bound for bound in bounds]


def _extremes(site: Site) -> tuple[str, str]:
    values, axis = site.inputs[0], site.attribute("axis", -1)
    if axis < 0:
        return site.op("ReduceMin", values, keepdims=0), site.op("ReduceMax", values, keepdims=0)
    others = [each for each in range(site.rank(values)) if each != axis]
    low, high = (site.with_axes(name, values, others) if others else values for name in ("ReduceMin", "ReduceMax"))
    return low, high


def _became_a_pair(site: Site, levels: Levels, bounds: list[Operand]) -> bool:
    """Convert to QuantizeLinear and DequantizeLinear, if it is int8 with a fixed range, as TensorRT takes."""
    values: Operand = site.inputs[0]
    axis = site.attribute("axis", -1)
    low, high = _known(site, bounds)
    is_int8 = levels.highest == 127 and levels.lowest < 0 and site.dtype(site.inputs[0]) == np.float32
    if low is None or high is None or not is_int8 or (axis >= 0 and site.opset < _PAIRS_BY_AXIS_SINCE):
        return False
    step = np.maximum(low / np.float32(levels.lowest), high / np.float32(levels.highest))
    if not (step > 0).all():
        return False
    if (weights := site.constant(site.inputs[0])) is not None:
        # TensorFlow multiplies where ONNX divides, so weights are put on their steps beforehand.
        values = _as_tensorflow_rounds(site, weights, low, high, levels)
    elif levels.lowest > -128:
        values = site.op("Max", values, along_axis(site, step * np.float32(levels.lowest)))
    operands, settings = (step, np.zeros(step.shape, np.int8)), {"axis": axis} if axis >= 0 else {}
    quantised = site.op("QuantizeLinear", values, *operands, **settings)
    site.becomes(site.op("DequantizeLinear", quantised, *operands, **settings))
    return True


def _as_tensorflow_rounds(site: Site, weights: Array, low: Any, high: Any, levels: Levels) -> Array:
    settings = {"narrow_range": levels.lowest > -128, "axis": site.attribute("axis", -1), "range_given": True}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return np.asarray(
            session.run(tf.raw_ops.QuantizeAndDequantizeV2(input=weights, input_min=low, input_max=high, **settings))
        )
