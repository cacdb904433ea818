"""Activations, arithmetic, reductions and normalisation."""

from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, case, real, weights, whole

X = real(-3, 5, 4)
POSITIVE = real(-3, 5, 4, within=(0.01, 9))
FLAGS = Input((-3, 5), "bool")


def _nonzero(dtype):
    return Input(
        (-3, 9), dtype, make=lambda random, shape: random.integers(1, 8, shape) * random.choice([-1, 1], shape)
    )


def unary():
    everywhere = (
        *("abs", "asinh", "atan", "ceil", "cos", "erf", "erfc", "exp", "expm1", "floor", "log_sigmoid", "negative"),
        *("rint", "round", "sigmoid", "sign", "sin", "sinh", "softplus", "square", "tanh", "is_finite", "is_nan"),
    )
    for name in everywhere:
        yield case(name, getattr(tf.math, name), X)
    for name in ("log", "log1p", "reciprocal", "rsqrt", "sqrt"):
        yield case(name, getattr(tf.math, name), POSITIVE)
    for name in (
        "elu",
        "gelu",
        "leaky_relu",
        "log_softmax",
        "relu",
        "relu6",
        "selu",
        "silu",
        "softmax",
        "softsign",
        "crelu",
    ):
        yield case(name, getattr(tf.nn, name), X)
    yield case("expm1-near-zero", lambda x: tf.math.expm1(x * 1e-6) * 1e6, X)
    yield case("log1p-near-zero", lambda x: tf.math.log1p(x * 1e-6) * 1e6, POSITIVE)
    yield case("softplus-of-large", lambda x: tf.math.softplus(x * 20), X)
    yield case("gelu-tanh", partial(tf.nn.gelu, approximate=True), X)
    yield case("leaky-by-maximum", lambda x: tf.maximum(0.1 * x, x), X)
    yield case("maximum-with-steeper-slope", lambda x: tf.maximum(1.5 * x, x), X)
    yield case("thresholded", lambda x: x * tf.cast(x > 1, x.dtype), X)
    yield case("hard-swish", lambda x: x * tf.nn.relu6(x + 3) / 6, X)
    yield case("clip", lambda x: tf.clip_by_value(x, -1, 2.5), X)
    yield case("clip-by-norm", lambda x: tf.clip_by_norm(x, 2, axes=[1]), X)
    for opset, axis in product((11, 17), (1, 2)):
        yield case(f"softmax-axis{axis}-opset{opset}", partial(tf.nn.softmax, axis=axis), X, options={"opset": opset})
    for dtype in ("int32", "int64", "bool", "float16", "float64"):
        yield case(f"cast-to-{dtype}", partial(tf.cast, dtype=dtype), X)
    yield case("cast-there-and-back", lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32) + x, X)
    yield case(
        "cast-through-half",
        lambda x: (tf.cast(tf.cast(x, tf.float16), tf.float32) - x) * 1e3,
        real(-3, 5, within=(1, 2)),
        tolerance=1e-3,
        needs_retry=True,
    )
    yield case("saturate-cast", lambda x: tf.saturate_cast(x * 50, tf.uint8), X)
    yield case(
        "fake-quant", lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.0, 3.0), real(-3, 7, within=(-2, 4))
    )
    yield case(
        "fake-quant-narrow",
        lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.3, 1.3, narrow_range=True),
        real(-3, 7, within=(-2, 2)),
    )
    yield case(
        "fake-quant-4-bits",
        lambda x: tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 6.0, num_bits=4),
        real(-3, 7, within=(-1, 7)),
    )

    per_channel = partial(tf.quantization.fake_quant_with_min_max_vars_per_channel, min=[-1, 0, -3.0], max=[1, 6, 0.5])
    yield case("fake-quant-per-channel", per_channel, real(-5, 3, within=(-4, 7)))


def binary():
    divisions = {
        "floordiv": tf.math.floordiv,
        "floormod": tf.math.floormod,
        "truncatediv": tf.truncatediv,
        "truncatemod": tf.truncatemod,
    }
    for (name, divide), dtype in product(divisions.items(), ("int32", "int64")):
        yield case(f"{name}-{dtype}", divide, whole(-3, 9, dtype=dtype), _nonzero(dtype), needs_samples=True)
        yield case(
            f"{name}-{dtype}-by-constant",
            lambda x, divide=divide: [divide(x, 7), divide(x, -3)],
            whole(-3, 9, dtype=dtype),
        )
    yield case("floordiv-of-large", lambda x: (x + 2**40) // 3, whole(-3, 9, dtype="int64"))
    for name in ("floordiv", "floormod"):
        yield case(f"{name}-float", lambda x, name=name: [divisions[name](x, 1.5), divisions[name](x, -2.0)], X)
    for name in (
        "maximum",
        "minimum",
        "squared_difference",
        "divide_no_nan",
        "multiply_no_nan",
        "atan2",
        "less_equal",
        "not_equal",
    ):
        yield case(name, getattr(tf.math, name), X, X)
    for name in ("maximum", "minimum", "greater_equal", "equal", "truediv"):
        yield case(f"{name}-int", lambda x, name=name: getattr(tf.math, name)(x, 3), whole(-3, 9))
    yield case("maximum-of-large-ints", lambda x: tf.maximum(x + 2**40, 2**40 + 3), whole(-3, 9, dtype="int64"))
    yield case(
        "maximum-of-large-ints-opset11", lambda x: tf.maximum(x + 2**30, 2**30 + 3), whole(-3, 9), options={"opset": 11}
    )
    yield case("pow", lambda x: [x**2, x**3, tf.abs(x) ** 0.7], X)
    yield case("pow-int", lambda x: x**3, whole(-3, 9))
    yield case("abs-sign-int", lambda x: [tf.abs(x), tf.sign(x), -x, tf.square(x)], whole(-3, 9))
    yield case("clip-int", lambda x: tf.clip_by_value(x, -4, 9), whole(-3, 9))
    yield case("uint8-arithmetic", lambda x: x // 3 + 200, whole(-3, 9, dtype="uint8", within=(0, 255)))
    yield case("bitwise", lambda x: [tf.bitwise.bitwise_and(x, 6), tf.bitwise.bitwise_xor(x, -3)], whole(-3, 9))
    yield case("shifts", lambda x: [tf.bitwise.left_shift(x, 2), tf.bitwise.right_shift(x, 1)], whole(-3, 9))
    yield case("logic", lambda a, b: [a & b, a | ~b, tf.math.logical_xor(a, b), tf.equal(a, b)], FLAGS, FLAGS)
    yield case("add-n", lambda x: tf.add_n([x, x * x, -x]), X)
    yield case("where", lambda x: tf.where(x > 0, x, 0.5 * x), X)
    yield case("where-hides-nan", lambda x: tf.where(x > 0, tf.math.log(x), tf.zeros_like(x)), X)
    yield case("where-hides-infinity", lambda x: tf.compat.v1.where(tf.equal(x, 0), x, 1 / x), X)
    yield case("where-by-row", lambda x: tf.compat.v1.where(x[:, 0, 0] > 0, x, -x), X)
    yield case("where-bool", lambda a, b: tf.where(a, b, ~b), FLAGS, FLAGS)


def products():
    for first, second in product((False, True), repeat=2):
        yield case(
            f"matmul-transposed-{first}-{second}",
            partial(tf.matmul, transpose_a=first, transpose_b=second),
            real(-2, 4, 4),
            real(-2, 4, 4),
        )
    yield case("matmul-broadcast", lambda x: x @ weights(4, 3), X)
    yield case("gemm-scaled", lambda x: 2.0 * (x @ weights(4, 3)) + 0.5 * tf.constant(weights(3)), real(-3, 4))
    yield case("gemm-scaled-by-vector", lambda x: (x @ weights(4, 3)) * weights(3) + weights(3), real(-3, 4))
    yield case("gemm-with-wider-addend", lambda x: x @ weights(4, 1) + weights(1, 5), real(-3, 4))
    yield case("tensordot", lambda x: tf.tensordot(x, weights(4, 5, 2), [[2, 1], [0, 1]]), X)
    for equation in ("bij,bkj->bik", "bij,bij->b", "...j,...j->...", "bij,bkl->bijkl"):
        yield case(f"einsum-{equation}", partial(tf.einsum, equation), X, X)
    yield case("einsum-with-weights", lambda x: tf.einsum("abc,cde->abde", x, weights(4, 2, 3)), X)
    yield case("band-part", lambda x: [tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 2)], X)
    yield case("diagonals", lambda x: [tf.linalg.diag_part(x), tf.linalg.diag(x)], X)
    yield case("eye", lambda x: tf.eye(tf.shape(x)[1]) + x[0], real(-2, -4, -4), needs_samples=True)
    yield case("svd", lambda x: tf.linalg.svd(x, compute_uv=False), X, refused="Svd")


def reductions():
    for name, axis in product(("sum", "mean", "max", "min", "prod"), (None, 1, (0, -1), ())):
        reduce = partial(getattr(tf, f"reduce_{name}"), axis=axis, keepdims=axis == 1)
        yield case(f"reduce-{name}-{axis}", reduce, real(-2, 3, 2))
    for name in ("sum", "mean", "max", "prod"):
        yield case(f"reduce-{name}-int", partial(getattr(tf, f"reduce_{name}"), axis=1), whole(-3, 4, within=(-9, 9)))
    for name in ("logsumexp", "variance", "std", "euclidean_norm"):
        yield case(f"reduce-{name}", partial(getattr(tf.math, f"reduce_{name}"), axis=1), X)
    for opset in (11, 13, 18, 21):
        yield case(
            f"reductions-opset{opset}",
            lambda x: [tf.reduce_sum(x, 1), tf.reduce_mean(x, [1, 2]), tf.reduce_max(x, -1)],
            X,
            options={"opset": opset},
        )
    yield case("reduce-all-any", lambda a: [tf.reduce_all(a, 1), tf.reduce_any(a, 1), tf.reduce_any(a)], FLAGS)
    yield case("count-nonzero", lambda x: tf.math.count_nonzero(x, 1), X)
    yield case(
        "global-pools",
        lambda x: [tf.reduce_mean(x, [1, 2]), tf.reduce_max(x, [1, 2], keepdims=True)],
        real(-2, -5, -6, 3),
    )
    yield case(
        "argmax-with-ties",
        lambda x: [tf.argmax(x, 1), tf.argmin(x, -1, output_type=tf.int32)],
        whole(-3, 9, within=(0, 2)),
    )
    yield case("top-k", lambda x: tf.math.top_k(x, 3), X)
    yield case("top-k-with-ties", lambda x: tf.math.top_k(tf.round(x / 4), 3), X)
    yield case("sort", lambda x: [tf.sort(x, 1), tf.argsort(x, direction="DESCENDING")], real(-3, 5, 4, within=(-1, 1)))
    for exclusive, reverse in product((False, True), repeat=2):
        yield case(f"cumsum-{exclusive}-{reverse}", partial(tf.cumsum, axis=1, exclusive=exclusive, reverse=reverse), X)
    yield case("cumprod", lambda x: tf.math.cumprod(x, 1), real(-3, 5, within=(-2, 2)))
    yield case("segment-sum", lambda x: tf.math.unsorted_segment_sum(x, [2, 0, 2], 4), real(3, 5))


def normalisation():
    image, mean, variance = real(-2, 5, 6, 3), weights(3), np.abs(weights(3)) + 0.1
    fused = partial(tf.compat.v1.nn.fused_batch_norm, scale=weights(3) + 1, offset=weights(3))
    for epsilon in (1e-5, 1e-3, 0.1):
        yield case(
            f"fused-batch-norm-{epsilon}",
            lambda x, e=epsilon: fused(x, mean=mean, variance=variance, epsilon=e, is_training=False)[0],
            image,
        )
    yield case("fused-batch-norm-of-the-batch", lambda x: fused(x, is_training=True)[0], image)
    yield case(
        "batch-norm-after-conv",
        lambda x: fused(
            tf.nn.conv2d(x, weights(1, 1, 3, 3), 1, "SAME"), mean=mean, variance=variance, is_training=False
        )[0],
        image,
    )
    for axes in ([-1], [1], [1, 2], [1, 2, 3]):
        yield case(
            f"moments-{axes}",
            lambda x, axes=axes: tf.nn.batch_normalization(
                x, *tf.nn.moments(x, axes, keepdims=True), mean, variance, 1e-3
            ),
            image,
        )
    yield case("l2-normalize", lambda x: tf.math.l2_normalize(x, -1), X)
    yield case("norm", lambda x: [tf.norm(x, axis=1), tf.norm(x, 1, axis=-1)], X)
    for radius, beta in ((2, 0.75), (5, 0.5)):
        yield case(
            f"lrn-{radius}",
            partial(tf.nn.local_response_normalization, depth_radius=radius, bias=2, alpha=0.1, beta=beta),
            real(-2, 3, 3, 8),
        )
    yield case("image-standardisation", tf.image.per_image_standardization, image)
    yield case("grayscale", tf.image.rgb_to_grayscale, image)


CASES = [*unary(), *binary(), *products(), *reductions(), *normalisation()]
