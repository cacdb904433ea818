"""Ranks, orders of axes and sizes that are known only at run time."""

import itertools

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, case, real, weights

X = real(-2, 3, -4)


def _hidden(x):
    """The same tensor, with a rank that TensorFlow cannot infer."""
    return tf.reshape(x, tf.boolean_mask(tf.shape(x), tf.shape(x) >= 0))


def _of_either_rank(x):
    return tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: x[0])


def _reversed_as_of_old(x):
    return tf.transpose(x, tf.rank(x) - 1 - tf.range(tf.rank(x)))


def _last_two_swapped(x):
    return tf.transpose(x, tf.concat([tf.range(tf.rank(x) - 2), [tf.rank(x) - 1, tf.rank(x) - 2]], 0))


ON_ANY_RANK = {
    "rank": tf.rank,
    "transpose": tf.transpose,
    "transpose-as-of-old": _reversed_as_of_old,
    "transpose-last-two": _last_two_swapped,
    "transpose-in-fixed-order": lambda x: tf.transpose(x, [1, 2, 0]),
    "transpose-of-nothing": lambda x: tf.transpose(x[:, :0]),
    "transpose-of-flags": lambda x: tf.transpose(x > 0),
    "softmax": tf.nn.softmax,
    "tensordot": lambda x: tf.tensordot(x, weights(3, 2), [[1], [0]]),
    "rows-normalised": lambda x: tf.transpose(tf.transpose(x) / tf.transpose(tf.reduce_sum(tf.abs(x) + 1, -1))),
    **{name: getattr(tf, f"reduce_{name}") for name in ("sum", "mean", "max", "min", "logsumexp")},
    "any": lambda x: tf.reduce_any(x > 5),
    "norm": tf.norm,
    "top-k": lambda x: tf.math.top_k(x, 2).values,
    "argmax": lambda x: tf.argmax(x, -1),
    "segment-mean": lambda x: tf.math.segment_mean(x, tf.range(tf.shape(x)[0]) * 2),
}
RANKS = [
    *(case(f"any-rank-{name}", lambda x, build=build: build(_hidden(x)), X) for name, build in ON_ANY_RANK.items()),
    case("any-rank-opset11", lambda x: tf.transpose(_hidden(x)), X, options={"opset": 11}),
    case("any-rank-opset18", lambda x: tf.transpose(_hidden(x)), X, options={"opset": 18}),
    case("any-rank-of-a-scalar", lambda x: tf.transpose(_hidden(x[0, 0, 0])), X),
    case("any-rank-squeezed", lambda x: tf.reshape(tf.transpose(tf.squeeze(x)), [-1]), X),
    case("any-rank-from-branches", lambda x: tf.rank(_of_either_rank(x)), X),
    case("any-rank-from-branches-transposed", lambda x: tf.reshape(tf.transpose(_of_either_rank(x)), [-1]), X),
    case("order-from-the-data", lambda x: tf.transpose(x, tf.argsort(x[0, :, 0])), real(2, 3, 4, within=(0, 1))),
    case("order-as-an-input", tf.transpose, X, Input((3,), "int32", make=lambda random, _: random.permutation(3))),
]

TRANSPOSED = {
    "1d": (1, lambda x, sizes, **settings: tf.nn.conv1d_transpose(x, weights(3, 2, 4), sizes, 2, **settings)),
    "2d": (2, lambda x, sizes, **settings: tf.nn.conv2d_transpose(x, weights(3, 2, 2, 4), sizes, 2, **settings)),
    "3d": (3, lambda x, sizes, **settings: tf.nn.conv3d_transpose(x, weights(3, 2, 3, 2, 4), sizes, 2, **settings)),
    "depthwise": (
        2,
        lambda x, sizes, **settings: tf.nn.depthwise_conv2d_backprop_input(
            sizes, weights(3, 2, 2, 2), x, [1, 2, 2, 1], **settings
        ),
    ),
}


def _sizes(shape, count, padding, extra):
    """Sizes that a strided convolution reduces to `shape`. `extra` picks one of the two that there are."""
    spatial = [2 * shape[axis + 1] - 1 + extra + (padding == "VALID") * (2, 1, 2)[axis] for axis in range(count)]
    return [shape[0], *spatial, 2]


def _transposed():
    for (name, (count, convolve)), padding, extra in itertools.product(TRANSPOSED.items(), ("SAME", "VALID"), (0, 1)):
        shape = [2, *(4, 3, 2)[:count], 4]
        sizes = _sizes(shape, count, padding, extra)

        def given(x, sizes, convolve=convolve, padding=padding):
            return convolve(x, sizes, padding=padding)

        def computed(x, settings=(count, padding, extra), given=given):
            return given(x, tf.stack(_sizes(tf.shape(x), *settings)))

        def like(x, other, given=given):
            return given(x, tf.shape(other)) + other

        label = f"sized-deconv-{name}-{padding}-{extra}"
        as_input = Input((count + 2,), "int32", make=lambda *_, sizes=sizes: sizes)
        yield case(f"{label}-fixed", lambda x, given=given, sizes=sizes: given(x, sizes), real(*shape))
        yield case(f"{label}-computed", computed, real(*(-size for size in shape[:-1]), 4))
        yield case(f"{label}-as-an-input", given, real(*shape), as_input, needs_samples=count == 1)
        yield case(f"{label}-like-another", like, real(-2, *shape[1:]), real(-2, *sizes[1:]))


def _backwards(x, sizes, kernel):
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=sizes, filter=kernel, out_backprop=x, strides=[1, 2, 2, 1], padding="SAME"
    )


def _in_a_loop(x):
    def step(number, total):
        return number + 1, total + tf.reduce_sum(_backwards(x, tf.shape(x)[1:3] * 2 - number, weights(3, 3, 2, 4)))

    return tf.while_loop(lambda number, _: number < 2, step, (0, 0.0))[1]


CASES = [
    *RANKS,
    *_transposed(),
    *(
        case(f"sized-deconv-in-a-loop-{style}", _in_a_loop, real(-2, -3, 2, 4), old_control_flow=style == "v1")
        for style in ("v1", "v2")
    ),
    case(
        "sized-deconv-of-two-sizes",
        lambda x: _backwards(x, tf.shape(x)[1:3] * 2, weights(3, 3, 2, 4)),
        real(-2, -3, -4, 4),
    ),
    case(
        "sized-deconv-with-a-kernel-input",
        _backwards,
        real(1, 5, 5, 4),
        Input((4,), "int32", make=lambda *_: np.array([1, 10, 9, 2])),
        real(3, 3, 2, 4),
    ),
]
