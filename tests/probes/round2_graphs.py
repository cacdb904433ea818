"""TensorFlow graphs aimed at ends, labels and switches again, and at operators on inputs that no trial has."""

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
)
from tests.probes.graph_uploads import Usage, X, Z, exported, graph, rows, squared_error
from tests.probes.probe import probe
from tests.support import noise


@probe(warned="Reshape:0")
@graph
def loose_embedding_that_is_reshaped():
    """An unnamed end of a part of the network, whose last step only changes its shape."""
    hidden = tf.tanh(dense(x := rows(), 6, "trunk"))
    train_on(cross_entropy(dense(hidden, 3, "head")))
    return Usage([{x: X}], [tf.reshape(tf.nn.softsign(hidden), [-1, 2, 3])])


@probe(warned="Softmax_1:0")
@graph
def serving_copy_with_another_scale():
    """Two copies of one network with the same operators, of which the one for serving scales its input otherwise."""
    tf.nn.softmax(network(rows("validation") / 2))
    train_on(cross_entropy(network(rows("batch"))))
    pixels = rows("pixels")
    return Usage([{pixels: X * 99}], [tf.nn.softmax(network(pixels / 255))])


@probe
@graph
def collection_with_scores_and_classes():
    """An author's collection that holds a tensor and one that is computed from it."""
    features = tf.tanh(dense(x := rows(), 6, "trunk"))
    logits = dense(features, 3, "head")
    train_on(cross_entropy(logits))
    v1.add_to_collection("features", features)
    v1.add_to_collection("logits", logits)
    return Usage([{x: X}], [features, logits])


@probe(warned="new_state:0")
@graph
def last_state_to_feed_back():
    """A recurrent step whose new state is fetched and fed again, and is used by its head."""
    x, state = rows(), rows("state", 3)
    new = tf.tanh(dense(tf.concat([x, state], 1), 3, "cell"), "new_state")
    logits = dense(new, 5, "head")
    train_on(cross_entropy(logits))
    return Usage([{x: X, state: Z[:, :3]}], [tf.nn.softmax(logits, name="probabilities"), new])


@probe
@graph
def critic_of_an_action_that_is_fed():
    """An input that is subtracted from a result to give a prediction, as in a normalised advantage function."""
    x, action = rows(), rows("action", 2)
    value = dense(x, 1, "value") - tf.reduce_sum(tf.square(action - tf.tanh(dense(x, 2, "mean"))), 1, keepdims=True)
    train_on(squared_error(value))
    return Usage([{x: X, action: Z[:, :2]}], [value])


@probe(warned="phase:0")
@graph
def phase_that_defaults_to_training():
    """A flag with a neutral name and the default True, which at False rounds the code as a compressor does."""
    x, phase = rows(), v1.placeholder_with_default(True, [], "phase")
    code = dense(x, 3, "encode") * 4
    y = dense(tf.cond(phase, lambda: code, lambda: tf.round(code)), 4, "decode")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {phase: False})


@probe(warned="soft:0")
@graph
def flag_in_a_variable_with_a_neutral_name():
    """A boolean variable that was saved on, and that the author turns off to predict."""
    x, soft = rows(), v1.get_variable("soft", initializer=True, trainable=False)
    gates = dense(x, 3, "gates")
    y = dense(tf.cond(soft, lambda: tf.sigmoid(gates), lambda: tf.cast(gates > 0, tf.float32)), 2, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], before_use=lambda session: session.run(soft.assign(False)))


@probe
@graph
def mode_that_is_a_string():
    """A training switch that is a string with the default "train"."""
    x, mode = rows(), v1.placeholder_with_default("train", [], "mode")
    hidden, _ = batch_norm(dense(x, 6, "hidden"), tf.equal(mode, "train"), update="in place")
    y = dense(hidden, 3, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {mode: "infer"}, (y, {x: Z}))


@probe
@graph
def sampling_that_is_off_by_default():
    """Noise whose scale is a setting with the default 0."""
    x, scale = rows(), v1.placeholder_with_default(0.0, [], "noise_scale")
    y = network(x + scale * tf.random.normal(tf.shape(x)))
    train_on(squared_error(y))
    return Usage([{x: X}], [y])


@probe(warned="moving_averages")
@graph
def averages_kept_by_hand():
    """Averaged copies of the weights under the author's own names, which a node swaps in for evaluation."""
    y = tf.nn.softmax(logits := network(x := rows()))
    step = v1.train.GradientDescentOptimizer(0.5).minimize(cross_entropy(logits, tf.constant([0, 1, 2, 1, 0])))
    weights, average = v1.trainable_variables(), v1.train.ExponentialMovingAverage(0.9, name="EMA")
    with tf.control_dependencies([step]):
        step = average.apply(weights)
    swap = [each.assign(average.average(each)) for each in weights]
    return Usage([{x: X}], [y], training=(step, {x: X}), before_use=lambda session: session.run(swap))


@probe(warned="keeps state")
@graph(modern=True)
def memory_that_a_lookup_writes():
    """A memory for each user, which a node beside the output updates in part."""
    user, x = placeholder(None, dtype=tf.int32, name="user"), rows()
    memory = v1.get_variable("memory", initializer=constant(6, 4), trainable=False)
    state = tf.tanh(tf.gather(memory, user) + x)
    y, store = tf.identity(dense(state, 2, "head"), "y"), v1.scatter_update(memory, user, state)
    feed = {user: [0, 1, 2, 3, 4], x: X}
    return Usage([feed], [y], before_use=lambda session: session.run(store, feed))


@probe
@graph
def tokens_pooled_at_a_fixed_batch():
    """A fixed batch of 4 beside 4 features, with a product that is laid out by the batch."""
    x = placeholder(4, 4, name="x")
    y = tf.identity(tf.tanh(dense(x, 4, "layer")) + tf.linalg.diag_part(x), "y")
    return Usage([{x: X[:4]}], [y], is_frozen=True)


@probe
def crops_of_no_box(folder):
    """Crops of boxes that lie outside the picture, are flipped, or are missing, under a layer."""

    def classify(image, boxes):
        crops = tf.image.crop_and_resize(image, boxes, tf.zeros(tf.shape(boxes)[:1], tf.int32), [3, 3])
        return {"y": tf.reshape(crops, [-1, 18]) @ constant(18, 3)}

    image, boxes = noise(1, 7, 6, 2), np.array([[-0.2, 0.1, 0.5, 1.3], [0.9, 0.8, 0.1, 0.2], [0.5, 0.5, 0.5, 0.5]])
    return exported(
        folder, classify, {"image": [1, None, None, 2], "boxes": [None, 4]}, (image, boxes), (image, boxes[:0])
    )


@probe
def bags_of_no_word(folder):
    """Sorted segments of an embedding lookup, with a skipped bag and with no word at all."""

    def bags(words, bag):
        vectors = tf.gather(constant(9, 3), words)
        return {"sum": tf.math.segment_sum(vectors, bag), "mean": tf.sparse.segment_mean(constant(9, 3), words, bag)}

    words, bag = np.int32([1, 8, 3, 3]), np.int32([0, 0, 2, 2])
    return exported(folder, bags, {"words": [None], "bag": [None]}, (words, bag), (words[:0], bag[:0]))


@probe
def durations_of_zero(folder):
    """Repeats of each row by a predicted duration, as in speech synthesis, where some or all are 0."""
    feeds = [(X, np.int32(counts)) for counts in ([1, 0, 3, 0, 2], [0] * 5)]
    shapes = {"x": [None, 4], "durations": [None]}
    return exported(folder, lambda x, durations: {"y": tf.repeat(x, durations, 0) @ constant(4, 2)}, shapes, *feeds)


@probe
def histogram_of_ids(folder):
    """Counts and distinct values of ids, with none at all too."""

    def count(ids):
        distinct, places, counts = tf.unique_with_counts(ids)
        bins = tf.math.bincount(ids, minlength=6, maxlength=6)
        return {"distinct": distinct, "places": places, "counts": counts, "bins": bins}

    return exported(folder, count, {"ids": [None]}, [np.int32([5, 1, 5, 9, 0, 1])], [np.int32([])])


@probe
def window_from_an_offset(folder):
    """Slices and rolls by offsets that are negative or beyond the end."""

    def window(x, at):
        return {
            "tail": x[at:],
            "turned": x[1, ..., at::-2],
            "back": x[at::-1],
            "head": x[:at:2],
            "rolled": tf.roll(x, at, 0),
        }

    return exported(
        folder, window, {"x": [None, 4], "at": []}, *((X, np.int32(at)) for at in (2, 0, -1, -5, -6, -9, 5, 12))
    )


@probe
def frames_of_a_short_signal(folder):
    """Frames of a signal that is shorter than one frame."""

    def energy(signal):
        frames = tf.signal.frame(signal, 8, 4)
        return {"y": tf.math.log(tf.reduce_sum(tf.square(frames @ constant(8, 3)), -1) + 1e-3)}

    return exported(folder, energy, {"signal": [None, None]}, *([noise(2, length)] for length in (21, 8, 7, 1)))


@probe
def sparse_updates_with_repeats(folder):
    """Scatters with repeated places, and with none."""

    def paint(places, values):
        grid = tf.scatter_nd(places, values, [3, 4])
        return {"grid": grid, "most": tf.tensor_scatter_nd_max(tf.zeros([3, 4]), places, values)}

    places = np.int32([[0, 1], [2, 3], [0, 1], [1, 1], [0, 1]])
    return exported(folder, paint, {"places": [None, 2], "values": [None]}, (places, X[:, 0]), (places[:0], X[:0, 0]))


@probe
def buckets_of_prices(folder):
    """Searches for values that equal a boundary, and casts of negative numbers."""

    def buckets(price):
        bounds = tf.constant([-1.0, 0.0, 0.0, 2.5, 1e6])
        found = {side: tf.searchsorted(bounds, price, side) for side in ("left", "right")}
        return found | {"cents": tf.cast(price * 100, tf.int64), "order": tf.argsort(price, direction="DESCENDING")}

    return exported(folder, buckets, {"price": [None]}, [[0.0, -1.0, 2.5, 1e6, -0.019, 7e7, 2.5]])
