"""TensorFlow graphs aimed at the choice of inputs, outputs and weights, at training mode, and at empty tensors."""

import numpy as np
import tensorflow as tf

from tests.conversion.graphs import (
    batch_norm,
    constant,
    cross_entropy,
    dense,
    network,
    placeholder,
    train_on,
    v1,
    variable,
)
from tests.probes.graph_uploads import Usage, X, Z, exported, graph, rows, squared_error
from tests.probes.probe import Upload, probe
from tests.support import noise

LABELS = [0, 1, 2, 1, 0]


@probe
@graph
def pyramid_with_no_scale():
    """A loop that runs zero times, whose joined boxes go into suppression."""
    x = rows()
    scales = tf.shape(x)[0] // 3
    arrays = [tf.TensorArray(tf.float32, scales, infer_shape=False, element_shape=s) for s in ([None, 4], [None])]

    def step(i, boxes, scores):
        part = tf.sigmoid(x[:: i + 1] @ constant(4, 5))
        return i + 1, boxes.write(i, part[:, :4]), scores.write(i, part[:, 4])

    _, boxes, scores = tf.while_loop(lambda i, *_: i < scales, step, (0, *arrays))
    boxes = boxes.concat()
    y = tf.gather(boxes, tf.image.non_max_suppression(boxes, scores.concat(), 5), name="y")
    return Usage([{x: noise(9, 4)}, {x: X[:2]}], [y], is_frozen=True)


@probe
@graph
def map_over_no_detection():
    """A map over the rows that pass a threshold, when none does."""
    x = rows()
    found = tf.boolean_mask(x, x[:, 0] > 0.2)
    y = tf.identity(tf.map_fn(lambda row: tf.tanh(row[:3] * 2), found), "y")
    return Usage([{x: X}, {x: -abs(X)}], [y], is_frozen=True)


@probe
def scan_over_no_step(folder):
    """A TensorFlow 2 loop that stacks as many steps as it is asked for, which may be none."""

    def forecast(x, steps):
        def step(i, state, array):
            state = tf.tanh(state @ constant(4, 4))
            return i + 1, state, array.write(i, state)

        array = tf.TensorArray(tf.float32, steps, element_shape=[1, 4])
        return {"y": tf.while_loop(lambda i, *_: i < steps, step, (0, x[None], array))[2].stack()}

    return exported(folder, forecast, {"x": [4], "steps": []}, (X[0], np.int32(3)), (X[0], np.int32(0)))


@probe
def best_of_no_candidate(folder):
    """Reductions over a selection that is empty."""

    def summary(x):
        kept = tf.boolean_mask(x, x[:, 0] > 0.3)
        return {"best": tf.reduce_max(kept, 0), "total": tf.reduce_sum(kept, 0), "any": tf.reduce_any(kept > 1)}

    return exported(folder, summary, {"x": [None, 4]}, [X], [-abs(X)])


@probe(warned="Sign:0")
@graph
def loose_features_beside_the_classes():
    """An unnamed end that uses only a part of the weights."""
    hidden = dense(x := rows(), 6, "trunk")
    code = tf.tanh(dense(hidden, 2, "code"))
    train_on(cross_entropy(dense(code, 3, "head")))
    return Usage([{x: X}], [tf.sign(code)])


@probe(warned="Tanh_1:0")
@graph
def decoder_fed_by_itself():
    """An autoencoder whose decoder is built again on a code that is fed, to generate."""
    x, z = rows(), rows("z", 2)
    train_on(tf.reduce_mean(tf.square(tf.tanh(dense(dense(x, 2, "encode"), 4, "decode")) - x)))
    return Usage([{z: Z[:, :2]}], [tf.tanh(dense(z, 4, "decode"))])


@probe(warned="Tanh_1:0")
@graph
def two_encoders_that_share_weights():
    """Two ends with the same weights and separate inputs, which are no copies: they pool differently."""
    query, page = placeholder(None, 3, 4, name="query"), placeholder(None, 6, 4, name="page")
    ends = [tf.tanh(dense(tf.reduce_mean(query, 1), 3, "shared")), tf.tanh(dense(tf.reduce_max(page, 1), 3, "shared"))]
    return Usage([{query: noise(2, 3, 4), page: noise(2, 6, 4)}], ends)


@probe
@graph
def towers_on_halves_of_the_batch():
    """Training on two devices, each with a half of the batch, and the joined predictions."""
    x, labels = rows(), placeholder(None, dtype=tf.int64, name="labels")
    logits = [network(part) for part in tf.split(x, 2)]
    train_on(tf.add_n([cross_entropy(*pair) for pair in zip(logits, tf.split(labels, 2), strict=True)]))
    return Usage([{x: X[:4]}, {x: X[:2]}], [tf.nn.softmax(tf.concat(logits, 0))])


@probe(warned="moving_averages")
@graph
def averaged_weights_for_evaluation():
    """A checkpoint whose author restores the moving averages of the weights to evaluate."""
    y = tf.nn.softmax(logits := network(x := rows()))
    step = v1.train.GradientDescentOptimizer(0.5).minimize(cross_entropy(logits, tf.constant(LABELS)))
    average, weights = v1.train.ExponentialMovingAverage(0.9), v1.trainable_variables()
    with tf.control_dependencies([step]):
        step = average.apply(weights)

    def restore_averages(session):
        session.run([each.assign(average.average(each)) for each in weights])

    return Usage([{x: X}], [y], training=(step, {x: X}), before_use=restore_averages)


@probe(warned="Removed dropout")
@graph
def dropout_that_ignores_the_training_flag():
    """As in Tacotron, one dropout stays on at inference, while a flag turns the others off."""
    x, training = rows(), placeholder(dtype=tf.bool, name="is_training")
    hidden = tf.nn.relu(dense(tf.nn.dropout(tf.nn.relu(dense(x, 16, "prenet")), 0.5), 8, "hidden"))
    y = dense(tf.cond(training, lambda: tf.nn.dropout(hidden, 0.1), lambda: hidden), 3, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {training: False})


@probe(warned="moving statistics")
@graph
def batch_statistics_that_ignore_the_training_flag():
    """Normalisation that is wired to the batch's statistics, in a graph that has a flag for inference."""
    x, training = rows(), placeholder(dtype=tf.bool, name="is_training")
    hidden, _ = batch_norm(dense(x, 6, "hidden"), True)
    y = dense(tf.cond(training, lambda: tf.nn.dropout(hidden, 0.1), lambda: hidden), 3, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {training: False}, (v1.get_collection("update_ops"), {x: Z * 3}))


@probe
@graph
def batch_norm_by_an_exponential_moving_average():
    """The much copied batch norm that applies an `ExponentialMovingAverage` inside a branch."""
    x, phase = rows(), placeholder(dtype=tf.bool, name="phase")
    hidden, average = dense(x, 6, "hidden"), v1.train.ExponentialMovingAverage(0.5)
    moments = tf.nn.moments(hidden, [0])

    def with_update():
        with tf.control_dependencies([average.apply(moments)]):
            return [tf.identity(each) for each in moments]

    mean, variance = tf.cond(phase, with_update, lambda: [average.average(each) for each in moments])
    y = dense(tf.nn.batch_normalization(hidden, mean, variance, None, None, 1e-3), 3, "head")
    train_on(squared_error(y))
    return Usage([{x: X}, {x: X[:1]}], [y], {phase: False}, (y, {x: Z, phase: True}))


@probe
@graph
def statistics_blended_by_a_number():
    """A training switch that is a number with the default 1, and blends statistics without a branch."""
    x, training = rows(), v1.placeholder_with_default(1.0, [], "is_training")
    hidden = dense(x, 6, "hidden")
    stored = [v1.get_variable(name, initializer=tf.ones(6), trainable=False) for name in ("mean", "variance")]
    pairs = list(zip(stored, tf.nn.moments(hidden, [0]), strict=True))
    mean, variance = (training * new + (1 - training) * old for old, new in pairs)
    y = dense((hidden - mean) * tf.math.rsqrt(variance + 1e-3), 3, "head")
    train_on(squared_error(y))
    updates = [v1.assign(old, 0.5 * old + 0.5 * new) for old, new in pairs]
    return Usage([{x: X}], [y], {training: 0}, (updates, {x: Z}))


@probe(warned="is_training:0")
@graph
def scale_of_classical_dropout_without_a_branch():
    """A flag with the default True that is only cast, and scales the result."""
    x, training = rows(), v1.placeholder_with_default(True, [], "is_training")
    y = tf.nn.softmax(network(x) / (1 + 3 * tf.cast(training, tf.float32)))
    return Usage([{x: X}], [y], {training: False})


@probe
@graph
def mode_kept_in_an_integer_variable():
    """A training mode that is an integer variable, saved while it was on."""
    x, mode = rows(), v1.get_variable("mode", initializer=1, trainable=False)
    hidden, _ = batch_norm(dense(x, 6, "hidden"), tf.equal(mode, 1))
    y = dense(hidden, 3, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], before_use=lambda session: session.run(mode.assign(0)))


@probe(warned="style:0")
@graph
def second_input_with_a_dummy_default():
    """An input of a fixed shape, whose default is only there to let the graph be built."""
    x, style = placeholder(1, 4, name="x"), v1.placeholder_with_default(tf.zeros([1, 4]), [1, 4], "style")
    return Usage([{x: X[:1], style: Z[:1]}], [tf.tanh(dense(x, 3, "content") + dense(style, 3, "look"), "y")])


@probe(warned="preprocessing")
def scaling_before_a_queue(folder):
    """The author's input is preprocessed on its way into a queue."""
    with tf.Graph().as_default(), v1.Session() as session:
        x, queue = rows(), tf.queue.FIFOQueue(20, tf.float32, [4])
        fill = queue.enqueue_many(x / 255 - 0.5)
        y = tf.nn.softmax(network(queue.dequeue_many(5)), name="y")
        session.run([v1.global_variables_initializer(), fill], {x: X})
        v1.train.Saver().save(session, str(folder / "upload" / "model"))
        return Upload(folder / "upload", [([X], [session.run(y)])])


@probe(warned="preprocessing")
def scaling_before_a_dataset(folder):
    """The author's input is preprocessed before a dataset that maps nothing."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = rows()
        batches = v1.data.make_initializable_iterator(v1.data.Dataset.from_tensor_slices(x / 255 - 0.5).batch(8))
        y = tf.nn.softmax(network(batches.get_next()), name="y")
        session.run([v1.global_variables_initializer(), batches.initializer], {x: X})
        v1.train.Saver().save(session, str(folder / "upload" / "model"))
        return Upload(folder / "upload", [([X], [session.run(y)])])


@probe(warned="keeps state")
@graph
def state_that_is_stored_after_a_decay():
    """A recurrent state that a node beside the output writes back."""
    x, state = placeholder(1, 4, name="x"), v1.get_variable("state", initializer=tf.zeros([1, 4]), trainable=False)
    new = tf.tanh(dense(x, 4, "input") + state @ variable("recurrent", 4, 4))
    y, store = tf.identity(dense(new, 2, "head"), "y"), v1.assign(state, 0.9 * new)
    return Usage([{x: X[:1]}], [y], before_use=lambda session: session.run(store, {x: Z[:1]}))


@probe
def table_of_large_keys(folder):
    """A table whose keys and values are beyond what float32 and int32 hold."""
    keys = np.array([2**40 + 1, 2**40, -7, 0])
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys[::-1] * 3 + 1), -(2**35))
    feed = np.array([[2**40, 2**40 + 2], [-7, 0], [2**40 + 1, 1]])
    return exported(folder, lambda ids: {"y": table.lookup(ids)}, {"ids": [None, 2]}, [feed], table=table)


@probe
def neighbours_in_a_gallery(folder):
    """Independent first axes, ties in a ranking, and a gallery that is smaller than the count asked for."""

    def nearest(queries, gallery):
        scores = tf.matmul(queries, gallery, transpose_b=True)
        best = tf.math.top_k(scores, tf.minimum(3, tf.shape(gallery)[0]))
        return {"scores": best.values, "rows": best.indices}

    shapes = {"queries": [None, 4], "gallery": [None, 4]}
    return exported(folder, nearest, shapes, (X, Z[:2]), (X[:1], np.ones((7, 4))), (X, Z[:0]))


@probe
def sequences_of_no_length(folder):
    """Reversal, masks and the last step of sequences whose length may be 0."""

    def encode(x, lengths):
        mask = tf.sequence_mask(lengths, tf.shape(x)[1], tf.float32)[..., None]
        total = tf.reduce_sum(x * mask, 1)
        last = tf.reduce_sum(x * tf.one_hot(lengths - 1, tf.shape(x)[1])[..., None], 1)
        mean = tf.math.divide_no_nan(total, tf.reduce_sum(mask, 1))
        return {"reversed": tf.reverse_sequence(x, lengths, 1, 0), "mean": mean, "last": last}

    feed = noise(3, 4, 2), np.int32([0, 4, 2])
    return exported(folder, encode, {"x": [None, None, 2], "lengths": [None]}, feed)


@probe
def clock_features(folder):
    """Remainders and quotients of negative and very large times."""

    def features(seconds, angle):
        hours = tf.cast(seconds // 3600 % 24, tf.int32)
        return {"hour": tf.one_hot(hours, 24), "turn": angle % 360.0, "laps": angle // 360.0}

    feed = np.array([-1, 1_700_000_000_123, -86_401, 0]), [-0.5, 720.0, -360.0, 1e6]
    return exported(folder, features, {"seconds": [None], "angle": [None]}, feed)


@probe
def messages_to_nodes_without_edges(folder):
    """Segment reductions over a graph with lone nodes, with dropped ids, and with no edge."""

    def gather_messages(nodes, edges):
        messages, count = tf.gather(nodes, edges[:, 0]), tf.shape(nodes)[0]
        return {
            "sum": tf.math.unsorted_segment_sum(messages, edges[:, 1], count),
            "mean": tf.math.unsorted_segment_mean(messages, edges[:, 1], count),
        }

    edges = np.int32([[0, 1], [2, 1], [4, 0], [3, -1], [0, 1], [1, 2]])
    return exported(folder, gather_messages, {"nodes": [None, 4], "edges": [None, 2]}, (X, edges), (X, edges[:0]))
