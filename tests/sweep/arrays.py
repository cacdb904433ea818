"""Loops that write only part of a TensorArray, or write it in another order than from first to last."""

import tensorflow as tf

from tests.sweep.case import case, real, whole

X = real(6, -3)


def _written(size=6, start=0, end=6, step=1, index=lambda i, n: i, before=False, then="stack", **settings):
    """A loop over the rows of x. A bound that is None comes from the second input."""

    def build(x, n):
        first, last = (n[0] if bound is None else bound for bound in (start, end))
        array = tf.TensorArray(x.dtype, size, element_shape=[3], clear_after_read=False, **settings)
        array = array.write(0, -x[0, :3]) if before else array
        array = tf.while_loop(
            lambda i, _: i < last, lambda i, a: (i + step, a.write(index(i, n), x[i, :3] * 2)), (first, array)
        )[1]
        return {"stack": array.stack, "read": lambda: array.read(4), "gather": lambda: array.gather([5, 0, 2])}[then]()

    return build


def _when_positive(x, _):
    def step(i, array):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: array.write(i, x[i, :3]), lambda: array)

    return tf.while_loop(lambda i, _: i < 6, step, (0, tf.TensorArray(x.dtype, 6, element_shape=[3])))[1].stack()


def _collected(x, _):
    def step(i, array):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: array.write(array.size(), x[i, :3]), lambda: array)

    array = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[3])
    return tf.while_loop(lambda i, _: i < 6, step, (0, array))[1].stack()


def _until_large(x, _):
    def step(i, total, array):
        return i + 1, total + tf.abs(x[i, 0]), array.write(i, total)

    start = (0, 0.0, tf.TensorArray(x.dtype, 6, element_shape=[]))
    return tf.while_loop(lambda i, total, _: (i < 6) & (total < 3), step, start)[2].stack()


def _recurrence(x, _):
    array = tf.TensorArray(x.dtype, 7, clear_after_read=False, element_shape=[None]).write(0, x[0])
    return tf.while_loop(lambda i, _: i < 6, lambda i, a: (i + 1, a.write(i + 1, a.read(i) + x[i])), (0, array))[
        1
    ].stack()


def _up_to_a_size(x, _):
    array, end = tf.TensorArray(x.dtype, 40, element_shape=[6]), tf.minimum(tf.shape(x)[1], 40)
    return tf.while_loop(lambda i, _: i < end, lambda i, a: (i + 1, a.write(i, x[:, i])), (0, array))[1].stack()


def _scattered(x, n):
    array = tf.TensorArray(x.dtype, 9, element_shape=[3]).scatter([8, n[0]], x[:2, :3])
    return tf.while_loop(lambda i, _: i < 7, lambda i, a: (i + 1, a.write(i, x[0, :3])), (5, array))[1].stack()


GROWING = {"size": 0, "dynamic_size": True}
BUILDERS = {
    "first-rows": _written(end=3),
    "last-rows": _written(start=2),
    "every-other-row": _written(step=2),
    "backwards": _written(index=lambda i, _: 5 - i),
    "turned": _written(index=lambda i, n: (i + n[0]) % 6),
    "shifted": _written(size=12, index=lambda i, n: i + tf.abs(n[0]) % 6),
    "from-an-input": _written(start=None),
    "up-to-an-input": _written(end=None),
    "never": _written(end=0),
    "after-a-first-write": _written(start=1, before=True),
    "then-read": _written(start=2, then="read"),
    "then-gathered": _written(step=2, then="gather"),
    "growing": _written(**GROWING),
    "growing-from-an-input": _written(start=None, **GROWING),
    "growing-with-gaps": _written(step=2, **GROWING),
    "growing-from-a-size": _written(size=4, end=None, dynamic_size=True),
    "when-positive": _when_positive,
    "collected": _collected,
    "until-large": _until_large,
    "recurrence": _recurrence,
    "up-to-a-size": _up_to_a_size,
    "scattered": _scattered,
    "first-rows-at-once": lambda x, _: (
        tf.TensorArray(x.dtype, 8, element_shape=[3]).scatter(tf.range(6), x[:, :3]).stack()
    ),
}

CASES = [
    case(f"array-{name}-{style}", build, X, whole(1, within=(0, 4)), old_control_flow=style == "v1")
    for style in ("v2", "v1")
    for name, build in BUILDERS.items()
]
