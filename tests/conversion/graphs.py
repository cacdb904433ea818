"""Build TensorFlow 1 graphs the way training scripts do, and save them."""

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.python.training.moving_averages import assign_moving_average

v1 = tf.compat.v1


@contextlib.contextmanager
def new_graph(modern=False):
    """Reference variables and `Switch` nodes; or, if `modern`, resource variables and `If` nodes."""
    if not modern:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.variable_scope("", use_resource=modern), v1.Session() as session:
            v1.set_random_seed(0)
            yield session
    finally:
        v1.enable_control_flow_v2()


def placeholder(*shape, dtype=tf.float32, name=None):
    return v1.placeholder(dtype, shape, name)


def variable(name, *shape):
    return v1.get_variable(name, shape, initializer=v1.random_normal_initializer(stddev=0.5))


def dense(x, units, scope):
    with v1.variable_scope(scope, reuse=v1.AUTO_REUSE):
        return tf.nn.bias_add(x @ variable("kernel", x.shape[-1], units), variable("bias", units))


def conv(x, filters, scope):
    with v1.variable_scope(scope):
        return tf.nn.conv2d(x, variable("kernel", 3, 3, x.shape[-1], filters), 1, "SAME")


def network(x, classes=3, between=lambda hidden: hidden):
    hidden = between(tf.nn.relu(dense(x, 8, "hidden")))
    hidden.set_shape([None, 8])
    return dense(hidden, classes, "head")


def batch_norm(x, training, fused=False, update="collection", scope="bn"):
    """`training` is a tensor or a Python bool. Returns the result, and a function for the inference form."""
    size = x.shape[-1]
    with v1.variable_scope(scope):
        scale, offset = variable("gamma", size), variable("beta", size)
        averages = [
            v1.get_variable(name, initializer=tf.fill([size], start), trainable=False)
            for name, start in (("moving_mean", 0.0), ("moving_variance", 1.0))
        ]

    def infer(tensor=x):
        return tf.nn.batch_normalization(tensor, *averages, offset, scale, 1e-3)

    def train():
        if fused:
            y, *moments = v1.nn.fused_batch_norm(x, scale, offset, epsilon=1e-3)
        else:
            moments = tf.nn.moments(x, list(range(len(x.shape) - 1)))
            y = tf.nn.batch_normalization(x, *moments, offset, scale, 1e-3)
        pairs = list(zip(averages, moments, strict=True))
        if update != "in place":
            updates = [assign_moving_average(old, new, 0.5, zero_debias=update == "debiased") for old, new in pairs]
            v1.add_to_collection("update_ops", tf.group(updates))
            return y
        with tf.control_dependencies([v1.assign(old, old * 0.5 + new * 0.5) for old, new in pairs]):
            return tf.identity(y)

    return (train() if training is True else tf.cond(training, train, infer)), infer


def cross_entropy(logits, labels=None):
    labels = placeholder(None, dtype=tf.int64, name="labels") if labels is None else labels
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def train_on(loss):
    v1.summary.scalar("loss", loss)
    return v1.train.AdamOptimizer(placeholder(name="learning_rate")).minimize(loss)


def initialise(session):
    session.run(v1.global_variables_initializer())


def save_checkpoint(session, folder, saver=None, name="model.ckpt", **settings):
    if session.run(v1.report_uninitialized_variables(v1.global_variables())).size:
        initialise(session)
    (folder / "upload").mkdir(parents=True, exist_ok=True)
    (saver or v1.train.Saver()).save(session, str(folder / "upload" / name), **settings)
    return folder / "upload"


def save_frozen(session, folder, *outputs, text=False):
    initialise(session)
    graph = v1.graph_util.convert_variables_to_constants(
        session, session.graph.as_graph_def(), [tensor.op.name for tensor in outputs]
    )
    path = folder / "model.pb"
    path.write_bytes(str(graph).encode() if text else graph.SerializeToString())
    return path


def frozen(folder, build, *shape, dtype=tf.float32):
    """A frozen graph from `x` to `y`."""
    with new_graph() as session:
        return save_frozen(session, folder, tf.identity(build(placeholder(*shape, dtype=dtype, name="x")), "y"))


def constant(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).standard_normal(shape) / 2, tf.float32)
