"""Branches and loops, as TensorFlow 2 writes them and as TensorFlow 1 did."""

import tensorflow as tf

from tests.sweep.case import case, real, weights, whole

X = real(-3, -5, 4)


def _branch(x):
    return tf.cond(x[0, 0, 0] > 0, lambda: x * 2, lambda: tf.nn.relu(x) - 1)


def _nested_branches(x):
    return tf.cond(x[0, 0, 1] > 0, lambda: _branch(x), lambda: _branch(-x))


def _counted_loop(x):
    return tf.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, tf.tanh(y @ weights(4, 4))), (0, x))[1]


def _loop_until_small(x):
    return tf.while_loop(lambda y: tf.reduce_max(tf.abs(y)) > 0.3, lambda y: [y / 2], [x])


def _loop_that_may_not_run(x, n):
    return tf.while_loop(lambda i, y: i < n[0], lambda i, y: (i + 1, y + 1), (0, x))[1]


def _growing_loop(x):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, None, 4]))
    return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, tf.concat([y, -y], 1)), (0, x), shapes)[1]


def _written_array(x, read):
    def step(i, array):
        return i + 1, array.write(i, x[0, : i + 1] if read == "concat" else x[:, i] * 2)

    steps = tf.shape(x)[1]
    array = tf.TensorArray(x.dtype, steps, infer_shape=read != "concat", element_shape=[None, 4])
    return getattr(tf.while_loop(lambda i, _: i < steps, step, (0, array))[1], read)()


def _array_filled_in_part(x):
    array = tf.TensorArray(x.dtype, 6, element_shape=[4])
    end = tf.cast(x[0, 0, 0] > 0, tf.int32) * 3
    return tf.while_loop(lambda i, _: i < end, lambda i, a: (i + 1, a.write(i, x[0, 0])), (0, array))[1].stack()


def _branch_in_loop(x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, _branch(y)), (0, x))[1]


BUILDERS = {
    "branch": _branch,
    "nested-branches": _nested_branches,
    "branch-of-constants": lambda x: x + tf.cond(x[0, 0, 0] > 0, lambda: 1.0, lambda: -2.0),
    "branch-with-two-results": lambda x: tf.cond(x[0, 0, 0] > 0, lambda: (x, x + 1), lambda: (-x, x)),
    "branch-to-an-empty-constant": lambda x: tf.shape(
        tf.cond(x[0, 0, 0] > -9, lambda: tf.squeeze(x[:1, :, :1]), lambda: tf.zeros([0]))
    )[0],
    "printing": lambda x: tf.compat.v1.Print(x, [x], first_n=0) + 1,
    "counted-loop": _counted_loop,
    "loop-until-small": _loop_until_small,
    "growing-loop": _growing_loop,
    "branch-in-loop": _branch_in_loop,
    "stacked-array": lambda x: _written_array(x, "stack"),
    "array-filled-in-part": _array_filled_in_part,
    "map": lambda x: tf.map_fn(lambda row: tf.nn.softmax(row * 2), x),
    "nested-map": lambda x: tf.map_fn(lambda row: tf.map_fn(tf.tanh, row), x),
    "scan": lambda x: tf.scan(lambda total, row: tf.tanh(total + row), x),
    "scan-backwards": lambda x: tf.scan(lambda total, row: tf.tanh(total + row), x, reverse=True),
    "fold": lambda x: tf.foldl(lambda total, row: total * 0.5 + row, x),
}

CASES = [
    *(
        entry
        for style, is_old in (("v2", False), ("v1", True))
        for entry in (
            *(case(f"{name}-{style}", build, X, old_control_flow=is_old) for name, build in BUILDERS.items()),
            case(
                f"loop-that-may-not-run-{style}",
                _loop_that_may_not_run,
                X,
                whole(1, within=(0, 0)),
                old_control_flow=is_old,
            ),
            case(f"joined-array-{style}", lambda x: _written_array(x, "concat"), X, old_control_flow=is_old),
        )
    ),
    case(
        "switch-case",
        lambda x, n: tf.switch_case(n[0], [lambda: x, lambda: -x, lambda: x * x]),
        X,
        whole(1, within=(1, 1)),
        refused="Case",
    ),
]
