"""Operators that round real numbers to the steps of an integer type."""

import itertools

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tests.sweep.case import Input, among, case, real, weights

X = real(-3, 5, 4)
HALVES = among(np.arange(-40, 40) / 2, -4, 5, 4)
LOWS, HIGHS = np.float32([-1, -3, -0.25, 0, -2]), np.float32([2, 1, 0.25, 4, 2])


def _round_trip(version, low=-3.0, high=2.0, **settings):
    def build(x):
        bounds = {"input_min": tf.cast(low, x.dtype), "input_max": tf.cast(high, x.dtype)}
        operator = getattr(tf.raw_ops, f"QuantizeAndDequantizeV{version}")
        return operator(input=x, **bounds, **{"num_bits": 8, "range_given": True} | settings)

    return build


def _first_version(bits, given):
    """The operator as TensorFlow 1.1 wrote it. It can only be imported now."""

    def build(x):
        text = f"""
            node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
            node {{
                name: "rounded" op: "QuantizeAndDequantize" input: "x"
                attr {{ key: "T" value {{ type: DT_FLOAT }} }}
                attr {{ key: "num_bits" value {{ i: {bits} }} }}
                attr {{ key: "range_given" value {{ b: {given} }} }}
                attr {{ key: "input_min" value {{ f: -3 }} }}
                attr {{ key: "input_max" value {{ f: 2 }} }}
            }}
            versions {{ producer: 21 }}
        """
        return tf.graph_util.import_graph_def(text_format.Parse(text, tf.compat.v1.GraphDef()), {"x": x}, ["rounded:0"])

    return build


def _round_trips():
    for bits, signed, narrow, given, mode in itertools.product(
        (2, 8, 16), (True, False), (True, False), (True, False), ("HALF_TO_EVEN", "HALF_UP")
    ):
        name = f"qdq-{bits}-{'signed' if signed else 'unsigned'}{'-narrow' * narrow}{'-given' * given}-{mode}"
        settings = {"signed_input": signed, "narrow_range": narrow, "range_given": given, "round_mode": mode}
        if signed or not narrow:
            yield case(name, _round_trip(2, num_bits=bits, **settings), X)
    for given, bits in itertools.product((True, False), (4, 8)):
        yield case(f"qdq-v1-{bits}{'-given' * given}", _first_version(bits, given), X)
    for version, given, bits in itertools.product((3, 4), (True, False), (4, 8)):
        yield case(
            f"qdq-v{version}-{bits}{'-given' * given}", _round_trip(version, range_given=given, num_bits=bits), X
        )
    # TensorFlow itself now runs given ranges for each channel only in V3.
    for (version, given), narrow, bits in itertools.product(((2, False), (3, False), (3, True)), (True, False), (4, 8)):
        build = _round_trip(version, LOWS, HIGHS, axis=1, range_given=given, narrow_range=narrow, num_bits=bits)
        yield case(f"qdq-v{version}-{bits}-by-axis{'-given' * given}{'-narrow' * narrow}", build, X)
    for mode in ("HALF_TO_EVEN", "HALF_UP"):
        yield case(f"qdq-halves-{mode}", _round_trip(2, -128.0, 127.0, round_mode=mode), HALVES)
    yield case("qdq-by-axis-opset11", _round_trip(3, LOWS, HIGHS, axis=1), X, options={"opset": 11})
    yield case("qdq-by-the-only-axis", _round_trip(2, LOWS, HIGHS, axis=0, range_given=False), real(5))
    yield case("qdq-of-zeros", _round_trip(2, range_given=False), among([0], -3, 4))
    yield case("qdq-without-a-range", _round_trip(2, 0.0, 0.0), X)
    yield case("qdq-of-doubles", _round_trip(2), Input((-3, 4), "float64"))
    yield case("qdq-of-a-computed-range", lambda x: _round_trip(4, -1.0, tf.reduce_max(tf.abs(x)))(x), X)
    yield case("qdq-in-a-loop", lambda x: tf.map_fn(_round_trip(2, narrow_range=True), x), X)


def _convolution(x):
    """As TensorRT's toolkit quantises a layer: the input as a whole, and the kernel by output channel."""
    kernel = weights(3, 3, 2, 4)
    limits = np.abs(kernel).max((0, 1, 2))
    kernel = _round_trip(3, -limits, limits, axis=3, narrow_range=True)(tf.constant(kernel))
    return tf.nn.relu(tf.nn.conv2d(_round_trip(4, -3.0, 3.0, narrow_range=True)(x), kernel, 1, "SAME") + weights(4))


def _fakes():
    fake = tf.quantization
    for (low, high), bits, narrow in itertools.product(((1, 3), (-4, -1), (-2, 3.3)), (3, 8), (True, False)):
        settings = {"min": float(low), "max": float(high), "num_bits": bits, "narrow_range": narrow}
        name = f"fake-range-{low}-to-{high}-{bits}{'-narrow' * narrow}"
        yield case(name, lambda x, settings=settings: fake.fake_quant_with_min_max_vars(x, **settings), X)
    yield case("fake-range-of-nothing", lambda x: x + fake.fake_quant_with_min_max_vars(x, 0.0, 0.0), X)
    yield case(
        "fake-range-computed", lambda x: fake.fake_quant_with_min_max_vars(x, tf.reduce_min(x), tf.reduce_max(x)), X
    )
    yield case(
        "fake-range-computed-by-channel",
        lambda x: fake.fake_quant_with_min_max_vars_per_channel(x, tf.reduce_min(x, [0, 1]), tf.reduce_max(x, [0, 1])),
        X,
    )


def _through(dtype, mode, low=-3.0, high=2.0, round_mode="HALF_AWAY_FROM_ZERO", **settings):
    def build(x):
        quantised = tf.quantization.quantize(x, low, high, dtype, mode, round_mode, **settings)
        return tf.quantization.dequantize(*quantised, mode, **settings), *quantised[1:]

    return build


def _pairs():
    modes = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
    for dtype, mode in itertools.product((tf.quint8, tf.qint8, tf.quint16, tf.qint16), modes):
        yield case(f"quantise-{dtype.name}-{mode}", _through(dtype, mode), X)
    for mode in modes:
        yield case(f"quantise-above-zero-{mode}", _through(tf.quint8, mode, 1.0, 4.0), X)
        yield case(f"quantise-tiny-range-{mode}", _through(tf.qint8, mode, 0.0, 1e-4), X)
        yield case(f"quantise-halves-{mode}", _through(tf.qint8, mode, -128.0, 127.0), HALVES)
        stored = np.arange(-128, 128, 13).reshape(5, 4)
        yield case(
            f"quantise-weights-{mode}",
            lambda x, mode=mode, stored=stored: (
                x * tf.quantization.dequantize(tf.constant(stored + 128, tf.quint8), -1.0, 2.0, mode)
            ),
            X,
        )
    for mode in ("MIN_COMBINED", "SCALED"):
        yield case(f"quantise-by-axis-{mode}", _through(tf.qint8, mode, LOWS, HIGHS, axis=1), X)
    yield case("quantise-narrow", _through(tf.qint8, "SCALED", narrow_range=True), X)
    yield case("quantise-to-even", _through(tf.qint8, "SCALED", -128.0, 127.0, "HALF_TO_EVEN"), HALVES)
    yield case(
        "quantise-computed", lambda x: _through(tf.quint8, "MIN_FIRST", tf.reduce_min(x), tf.reduce_max(x))(x), X
    )


CASES = [
    *_round_trips(),
    case("qdq-convolution", _convolution, real(-2, 6, 6, 2)),
    *_fakes(),
    *_pairs(),
]
