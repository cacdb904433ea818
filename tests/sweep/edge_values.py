"""Values that ordinary trials miss: far tails, signed zeros, large integers, ties, repeats and empty results."""

from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf

from tests.sweep.case import among, case, real, weights, whole

TAILS = among([-80, -60, -40, -25, -19, -17, -12, -5, -1, 0, 1, 5, 12, 17, 25, 60, 80], -3, 17)
EXTREMES = among([-1e30, -1e4, -200, -104, -89, -20, 0, 20, 89, 104, 200, 1e4, 1e30], -3, 13)
ZEROS = among([0.0, -0.0, 1, -1, 1e-30, -1e-30, 1e30, -1e30], -16, 16)
NOT_FINITE = among([np.nan, np.inf, -np.inf, 0, 1, -1], -4, 12)
BASES = {"int32": (2**24, 2**30), "int64": (2**24, 2**31, 2**32, 2**53, 2**60)}


def _large(dtype):
    """Neighbours that float32, and for int64 also int32 and float64, cannot tell apart."""
    values = [sign * (base + step) for base, step, sign in product(BASES[dtype], (0, 1, 3), (1, -1))]
    return among([*values, 0, 1, -1], -6, 11, dtype=dtype)


def tails():
    exact = partial(case, is_relative=True)
    after_sigmoid = {
        "log": tf.math.log,
        "power": lambda s: s**0.1,
        "root": tf.sqrt,
        "rsqrt": tf.math.rsqrt,
        "reciprocal": tf.math.reciprocal,
        "divisor": lambda s: 3 / s,
        "log-with-epsilon": lambda s: tf.math.log(s + 1e-12),
        "log-of-clipped": lambda s: tf.math.log(tf.clip_by_value(s, 1e-20, 1)),
        "power-of-slice": lambda s: tf.concat([s[:, :4], tf.reshape(s, [-1, 17])], 1) ** 0.2,
        "share": lambda s: s / tf.reduce_sum(s, 1, keepdims=True),
        "log-of-product": lambda s: tf.math.log(tf.sqrt(s) * 0.5),
    }
    for name, function in after_sigmoid.items():
        yield case(f"sigmoid-into-{name}", lambda x, f=function: f(tf.sigmoid(x)), TAILS, is_relative="log" not in name)
    yield exact("sigmoid-into-normalisation", lambda x: tf.math.l2_normalize(tf.sigmoid(x / 8 - 30), 1), TAILS)
    denormal = among([-87, -87.5, -88, -88.5, -89, -100], -3, 6)
    yield case("sigmoid-into-log-of-denormals", lambda x: tf.math.log(tf.sigmoid(x)), denormal)
    yield case("erfc-into-log", lambda x: tf.math.log(tf.math.erfc(x / 9)), TAILS)
    yield exact("erfc-into-divisor", lambda x: 1 / tf.math.erfc(x), real(-9, 40, within=(-3, 9)))
    yield case("softplus-into-log", lambda x: tf.math.log(tf.math.softplus(x)), TAILS)
    yield exact("softplus-into-divisor", lambda x: 1 / tf.math.softplus(x), TAILS, tolerance=2e-3)
    yield case("softmax-into-log", lambda x: tf.math.log(tf.nn.softmax(x / 3)), TAILS)
    yield exact("tanh-near-zero", lambda x: tf.tanh(x * 1e-9) / 1e-9, TAILS)
    for name in ("softplus", "log_sigmoid", "sigmoid", "tanh", "erf", "asinh", "atan", "softsign"):
        yield case(f"{name}-of-extremes", getattr(tf.math, name), EXTREMES)
    for name in ("softmax", "log_softmax", "elu", "selu", "silu", "gelu"):
        yield case(f"{name}-of-extremes", getattr(tf.nn, name), EXTREMES)
    yield case("logsumexp-of-extremes", partial(tf.reduce_logsumexp, axis=1), EXTREMES)
    masked = among([-1e9, -1e9, -1e9, 0.5, 2], -20, 3)
    yield case("softmax-of-masked-rows", lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x)], masked)


def zeros():
    yield case("atan2-at-zeros", tf.atan2, ZEROS, ZEROS)
    yield case("atan2-of-infinities", tf.atan2, NOT_FINITE, NOT_FINITE)
    for name in ("divide_no_nan", "multiply_no_nan"):
        yield case(f"{name}-of-infinities", getattr(tf.math, name), NOT_FINITE, NOT_FINITE)
    for name in ("less", "less_equal", "greater_equal", "not_equal"):
        yield case(f"{name}-of-nan", getattr(tf.math, name), NOT_FINITE, NOT_FINITE)
    yield case("greater_equal-of-nan-opset11", tf.greater_equal, NOT_FINITE, NOT_FINITE, options={"opset": 11})
    yield case("tests-of-nan", lambda x: [tf.math.is_nan(x), tf.math.is_inf(x), tf.math.is_finite(x)], NOT_FINITE)
    yield case("zeros-like-nan", lambda x: tf.where(tf.math.is_finite(x), x, tf.zeros_like(x)), NOT_FINITE)
    yield case("power-at-zero", lambda x: [x**0.0 + x, tf.abs(x) ** 0.5, 0.0 ** tf.abs(x)], ZEROS)
    yield case("normalising-zeros", lambda x: tf.math.l2_normalize(x, -1), among([0, 0, 0, 0, 1e-9, 2], -20, 2))
    yield case("cast-of-tiny-to-bool", lambda x: tf.cast(x, tf.bool), ZEROS)


def large_integers():
    for dtype in BASES:
        x, edge = _large(dtype), BASES[dtype][-1] + 1
        functions = {
            "floordiv": lambda x: [x // 7, x // -1000],
            "floormod": lambda x: [x % 7, x % -1000],
            "truncatediv": lambda x: [tf.truncatediv(x, 7), tf.truncatemod(x, 7)],
            "order": lambda x, e=edge: [x > e, x < e, x >= e, x <= e, x > 2**24],
            "equality": lambda x, e=edge: [tf.equal(x, e), tf.not_equal(x, e)],
            "extremes": lambda x, e=edge: [tf.maximum(x, e - 1), tf.minimum(x, 2**24 + 1), tf.maximum(x, 0)],
            "clip": lambda x, e=edge: [tf.clip_by_value(x, -e, e), tf.nn.relu(x)],
            "sign": lambda x: [tf.sign(x), tf.abs(x), -x],
            "sum": lambda x: tf.reduce_sum(x // 16, 1),
            "mean": lambda x: tf.reduce_mean(x // 16, 1),
            "product": lambda x: tf.reduce_prod(tf.stack([x // 16, x % 5 + 1], -1), -1),
            "reduce-extremes": lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 1)],
            "cumsum": lambda x: tf.cumsum(x // 16, 1),
            "argmax": lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)],
            "top-k": lambda x: tf.math.top_k(x, 4),
            "select": lambda x: tf.where(x % 2 > 0, x, -x),
            "pad": lambda x, e=edge: tf.pad(x, [[0, 0], [1, 2]], constant_values=e),
            "moving": lambda x: tf.tile(tf.concat([tf.transpose(x)[::-1], tf.transpose(x)], 0), [1, 2]),
            "range": lambda x: tf.range(x[0, 0], x[0, 0] + 7, 3),
            "cast": lambda x: [tf.cast(x, other) for other in ("int32", "int64", "float32", "bool")],
            "unique": lambda x: tf.unique(tf.reshape(x, [-1])),
            "matmul": lambda x: tf.matmul(x // 64, np.arange(22).reshape(11, 2) % 3),
        }
        for name, function in functions.items():
            yield case(f"large-{dtype}-{name}", function, x)
        largest = 1290 if dtype == "int32" else 2_097_151
        bases = among([largest, -largest, largest - 2, 257, 0, -1], -3, 6, dtype=dtype)
        yield case(f"large-{dtype}-power", lambda x: [x**3, tf.square(x)], bases)
        exponents = whole(-3, 40, dtype=dtype, within=(0, 19 if dtype == "int32" else 39))
        yield case(f"large-{dtype}-exponent", lambda n: 3 ** tf.abs(n), exponents, needs_samples=True)
    wide = among([2**24 + 2, -(2**24) - 2, 2**31, 2**40, -(2**40), 0.9, -0.9], -3, 7)
    yield case("large-floats-to-int64", lambda x: tf.cast(x, tf.int64), wide)
    close = among([1, 1 + 1e-12, 1 - 1e-12, 2], -5, 4, dtype="float64")
    yield case("close-doubles", lambda x: [x > 1, tf.argmax(x, 1), tf.math.top_k(x, 2).indices], close)


def ties_and_repeats():
    tied, ids = among([0, 1, 1, 2, 2, -0.0], -4, 40), whole(9, within=(0, 3))
    yield case("ties-in-argmax", lambda x: [tf.argmax(x, 1), tf.argmin(x, 1), tf.argmax(x, 0)], tied)
    for k in (1, 3, 30, 40):
        yield case(f"ties-in-top-{k}", partial(tf.math.top_k, k=k), tied)
    yield case("ties-in-argsort", lambda x: [tf.argsort(x, stable=True), tf.argsort(x, 0, "DESCENDING")], tied)
    yield case("ties-in-pooling", lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "VALID"), among([0, 1], -2, 4, 6, 3))
    for name in ("sum", "max", "min", "prod", "mean"):
        reduce = getattr(tf.math, f"unsorted_segment_{name}")
        yield case(f"repeats-in-unsorted-{name}", partial(reduce, num_segments=6), real(9, 2), ids, needs_samples=True)
        with_gaps = partial(getattr(tf.math, f"segment_{name}"), segment_ids=[0, 0, 2, 2, 2, 5])
        yield case(f"gaps-in-segment-{name}", with_gaps, real(6, 2))
    dropping = partial(tf.math.unsorted_segment_sum, segment_ids=[1, -1, 0, 1], num_segments=3)
    yield case("segment-that-is-dropped", dropping, real(4, 2))
    for name in ("add", "sub", "max", "min", "update"):
        scatter = getattr(tf, f"tensor_scatter_nd_{name}")
        yield case(
            f"repeats-in-scatter-{name}",
            lambda x, ids, scatter=scatter: scatter(weights(4, 2), ids[:, None], x),
            real(9, 2),
            ids,
            needs_samples=True,
        )
    yield case("repeats-in-bincount", lambda ids: tf.math.bincount(ids, minlength=6), ids, needs_samples=True)


def empty_results():
    rare = real(-3, 5, within=(-1, 1))  # Validation's wider ranges do pass the threshold.
    of_nothing = {
        "itself": lambda kept: kept * 2,
        "sum": tf.reduce_sum,
        "mean": tf.reduce_mean,
        "max": lambda kept: [tf.reduce_max(kept), tf.reduce_min(kept)],
        "any": lambda kept: [tf.reduce_any(kept > 3), tf.reduce_all(kept > 3)],
        "reshape": lambda kept: tf.reshape(tf.stack([kept] * 2, 1), [2, tf.size(kept)]),
        "matmul": lambda kept: kept[:, None] @ weights(1, 3),
        "top-k": lambda kept: tf.math.top_k(kept, tf.minimum(tf.size(kept), 2)),
        "concat": lambda kept: tf.concat([kept, [1.0]], 0),
        "softmax": lambda kept: tf.nn.softmax(tf.stack([kept, -kept], 1)),
    }
    for name, function in of_nothing.items():
        yield case(f"empty-{name}", lambda x, f=function: f(tf.gather_nd(x, tf.where(x > 1))), rare)


CASES = [*tails(), *zeros(), *large_integers(), *ties_and_repeats(), *empty_results()]
