"""TensorFlow graphs with loops over lengths, networks in a chain, and switches in unusual places."""

import numpy as np
import tensorflow as tf
from tf_keras.src.layers.rnn import legacy_cells

from tests.conversion.graphs import (
    batch_norm,
    constant,
    conv,
    cross_entropy,
    dense,
    network,
    placeholder,
    train_on,
    v1,
    variable,
)
from tests.probes.graph_uploads import Usage, X, Z, exported, graph, rows, squared_error
from tests.probes.probe import probe
from tests.support import noise


def _tagger(cell):
    x, lengths = placeholder(None, 6, 4, name="x"), placeholder(None, dtype=tf.int32, name="lengths")
    steps, _ = v1.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)
    y = tf.nn.softmax(steps @ variable("tags", 3, 2), name="y")
    return Usage([{x: noise(3, 6, 4), lengths: each} for each in ([6, 1, 3], [2, 3, 1], [0, 0, 0], [0, 6, 2])], [y])


@probe
@graph
def plain_cell_over_short_sequences():
    """`dynamic_rnn` with a cell that is not fused, on a batch in which no sequence fills the time axis."""
    return _tagger(legacy_cells.BasicRNNCell(3))


@probe
@graph
def lstm_over_short_sequences():
    """The same with a cell that is fused, and with sequences of no length."""
    return _tagger(legacy_cells.LSTMCell(3))


@probe
@graph
def classifier_beside_a_decoder():
    """An encoder for a classifier and a decoder, under two losses, whose probabilities are left unnamed."""
    code = tf.nn.relu(dense(x := rows(), 3, "encode"))
    logits = dense(code, 3, "classes")
    train_on(cross_entropy(logits) + 0.1 * tf.reduce_sum(tf.square(dense(code, 4, "decode") - x)))
    return Usage([{x: X}], [tf.nn.softmax(logits)])


@probe(warned="`outputs` settles it")
@graph
def actor_whose_critic_is_trained_in_place():
    """One critic that is trained on a target, and whose mean trains the actor before it."""
    action = tf.tanh(dense(x := rows(), 2, "actor"))
    value = dense(tf.nn.relu(dense(x, 5, "state") + dense(action, 5, "action")), 1, "value")
    train_on(squared_error(value))
    v1.train.AdamOptimizer(name="actor_step").minimize(-tf.reduce_mean(value), var_list=v1.trainable_variables("actor"))
    return Usage([{x: X}], [action])


@probe(refused="separate inputs")
@graph
def mask_that_separates_a_source():
    """A separator whose waveform goes through a fixed transform before the loss, as the target does."""
    x, clean, basis = rows(), rows("clean"), constant(4, 6)
    voice = x * tf.sigmoid(dense(x, 4, "mask"))
    train_on(tf.reduce_mean(tf.abs(tf.abs(voice @ basis) - tf.abs(clean @ basis))))
    return Usage([{x: X}], [voice])


@probe
@graph
def student_of_a_frozen_teacher():
    """Distillation from a teacher in the same graph, at a temperature."""
    x = rows()
    soft, logits = tf.stop_gradient(tf.nn.softmax(dense(x, 3, "teacher") / 4)), network(x)
    train_on(tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(soft, logits / 4)))
    return Usage([{x: X}], [tf.nn.softmax(logits)])


@probe
@graph
def segmenter_with_ignored_pixels():
    """A loss on the pixels whose label is not 255, after the logits are resized to the labels."""
    x, labels = placeholder(None, None, None, 2, name="x"), placeholder(None, None, None, dtype=tf.int32, name="labels")
    logits = conv(x, 3, "head")
    flat, wanted = tf.reshape(tf.image.resize(logits, tf.shape(labels)[1:]), [-1, 3]), tf.reshape(labels, [-1])
    valid = tf.where(tf.not_equal(wanted, 255))[:, 0]
    train_on(cross_entropy(tf.gather(flat, valid), tf.gather(wanted, valid)))
    return Usage([{x: noise(2, 5, 3, 2)}], [logits])


@probe
@graph
def augmentation_under_the_training_flag():
    """Random flips and dropout under one flag, in a frozen graph."""
    x, training = placeholder(None, 4, 4, 2, name="x"), v1.placeholder_with_default(True, [], "phase")
    shown = tf.cond(training, lambda: tf.image.random_flip_left_right(x), lambda: x)
    hidden = tf.reduce_mean(conv(shown, 3, "first"), [1, 2])
    y = tf.identity(tf.cond(training, lambda: tf.nn.dropout(hidden, 0.5), lambda: hidden), "y")
    return Usage([{x: noise(2, 4, 4, 2)}], [y], {training: False}, is_frozen=True)


@probe
@graph
def flag_made_from_the_keep_probability():
    """Batch norm that is in training mode whenever the keep probability is below 1."""
    x, keep = rows(), placeholder(name="keep")
    hidden, _ = batch_norm(dense(x, 6, "hidden"), keep < 1, update="in place")
    y = dense(tf.nn.dropout(hidden, 1 - keep), 2, "head")
    train_on(squared_error(y))
    return Usage([{x: X[:1]}, {x: X}], [y], {keep: 1}, (y, {x: Z, keep: 0.5}))


@probe
@graph
def batch_size_that_is_fed():
    """A size of the batch that is an input, beside the data that it reshapes."""
    x, size = rows(), placeholder(dtype=tf.int32, name="batch_size")
    y = tf.nn.softmax(tf.reshape(network(x, 6), [size, 2, 3]) + tf.zeros([size, 1, 1]), name="y")
    return Usage([{x: X, size: 5}, {x: X[:1], size: 1}], [y])


@probe
def search_that_ends_on_a_match(folder):
    """A loop that marks rows until it meets a sentinel, in an array for all rows."""

    def until_sentinel(x):
        count = tf.shape(x)[0]
        end = tf.reduce_min(tf.where(tf.equal(x[:, 0], -999.0), tf.range(count), count))
        array = tf.TensorArray(tf.float32, count, element_shape=[4])
        return {
            "y": tf.while_loop(lambda at, _: at < end, lambda at, a: (at + 1, a.write(at, tf.tanh(x[at]))), (0, array))[
                1
            ].stack()
        }

    return exported(folder, until_sentinel, {"x": [None, 4]}, [X], [np.where(np.arange(5)[:, None] == 2, -999, X)])


@probe
def peaks_of_a_flat_map(folder):
    """Peaks by pooling and equality, on a map with plateaus and on one with nothing above the threshold."""

    def peaks(heat):
        is_peak = tf.equal(heat, tf.nn.max_pool2d(heat, 3, 1, "SAME")) & (heat > 0.5)
        places = tf.where(is_peak)
        return {"places": places, "scores": tf.gather_nd(heat, places)}

    feeds = [noise(1, 5, 6, 1).round()], [np.ones((2, 2, 1, 1))], [np.zeros((1, 3, 3, 1))]
    return exported(folder, peaks, {"heat": [None, None, None, 1]}, *feeds)
