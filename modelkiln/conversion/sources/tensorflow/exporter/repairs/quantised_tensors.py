"""QuantizeV2 and Dequantize, between which a tensor holds integers. tf2onnx has neither."""

import numpy as np
import onnx
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.exporter.repairs.levels import Levels, along_axis, rounded
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

ONNX_TYPES = {
    tf.qint8.as_datatype_enum: onnx.TensorProto.INT8,
    tf.qint16.as_datatype_enum: onnx.TensorProto.INT16,
    tf.quint16.as_datatype_enum: onnx.TensorProto.UINT16,
    tf.qint32.as_datatype_enum: onnx.TensorProto.INT32,
}
_REAL = np.float32


@repairs("QuantizeV2")
def quantise(site: Site) -> None:
    op, (values, low, high), mode = site.op, site.inputs, site.attribute("mode")
    levels = _levels(site, site.node.output[0])
    lowest, highest = map(_REAL, levels)
    # The range is widened to hold zero, and to have a least width.
    least_width = op(
        "Mul", op("Max", op("Abs", low), op("Abs", high), _REAL(1)), _REAL(site.attribute("ensure_minimum_range"))
    )
    low = op("Min", low, _REAL(0))
    high = op("Max", high, op("Add", low, least_width), _REAL(0))
    if mode == "SCALED":
        scale = levels.scaling(site, low, high)[0]
        low, high = op("Div", lowest, scale), op("Div", highest, scale)
    else:
        scale = op("Div", highest - lowest, op("Sub", high, low))
    factor, start = along_axis(site, scale), along_axis(site, low)
    clamped = op("Max", op("Min", values, along_axis(site, high)), start)
    if mode == "SCALED":
        steps = rounded(site, op("Mul", clamped, factor), site.attribute("round_mode"))
    elif mode == "MIN_COMBINED":
        steps = rounded(site, op("Add", op("Mul", op("Sub", clamped, start), factor), lowest), "HALF_AWAY_FROM_ZERO")
    else:
        steps, first = (rounded(site, op("Mul", each, factor), "HALF_AWAY_FROM_ZERO") for each in (values, start))
        steps = op("Max", op("Min", op("Sub", steps, op("Sub", first, lowest)), highest), lowest)
    site.becomes(site.cast(steps, site.dtype(site.node.output[0])), low, high)


@repairs("Dequantize")
def dequantise(site: Site) -> None:
    op, mode = site.op, site.attribute("mode")
    lowest, highest = map(_REAL, _levels(site, site.inputs[0]))
    steps, (low, high) = site.cast(site.inputs[0], _REAL), (along_axis(site, name) for name in site.inputs[1:])
    if mode == "SCALED":
        step = op("Div", high, highest)
        result = op("Mul", steps, op("Max", step, op("Div", low, lowest)) if lowest < 0 else step)
    else:
        step = op("Div", op("Sub", high, low), highest - lowest)
        if mode == "MIN_FIRST":
            on_a_step = op("Mul", rounded(site, op("Div", low, step), "HALF_AWAY_FROM_ZERO"), step)
            low = op("Where", op("Equal", low, high), low, on_a_step)
        result = op("Add", op("Mul", op("Sub", steps, lowest), step), low)
    site.becomes(site.cast(result, site.dtype(site.node.output[0])))


def _levels(site: Site, integers: str) -> Levels:
    limits = np.iinfo(site.dtype(integers))
    is_narrow = site.attribute("mode") == "SCALED" and site.attribute("narrow_range")
    return Levels(limits.min + bool(is_narrow), limits.max)
