"""TensorFlow graphs with several networks and losses, signatures with settings, and loops that read their data."""

import numpy as np
import tensorflow as tf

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


@probe(refused="Tanh:0 from x:0")
@graph
def upscaler_with_two_losses():
    """A generator under an error of pixels and a discriminator, which sees the target as the real example."""
    x, target = rows(), rows("target", 6)
    made = tf.tanh(dense(x, 6, "generator"))
    on_real, on_made = (dense(tf.nn.relu(dense(each, 3, "judge")), 1, "verdict") for each in (target, made))
    train_on(tf.reduce_mean(tf.abs(made - target)) + tf.reduce_mean(on_real) - tf.reduce_mean(on_made))
    return Usage([{x: X}], [made])


@probe(warned="`outputs` settles it")
@graph
def actor_under_its_critic():
    """An actor whose action goes on into a critic, the mean of which is the only loss."""
    action = tf.tanh(dense(x := rows(), 2, "actor")) * 2
    train_on(-tf.reduce_mean(dense(tf.nn.relu(dense(tf.concat([x, action], 1), 5, "critic")), 1, "value")))
    return Usage([{x: X}], [action])


@probe(warned="whether Tanh:0")
@graph
def two_translators_in_a_cycle():
    """Two generators that are trained to undo each other."""
    a, b = rows("a"), rows("b")
    to_b, to_a = (lambda x: tf.tanh(dense(x, 4, "to_b"))), (lambda x: tf.tanh(dense(x, 4, "to_a")))
    made_b, made_a = to_b(a), to_a(b)
    train_on(tf.reduce_mean(tf.abs(to_a(made_b) - a)) + tf.reduce_mean(tf.abs(to_b(made_a) - b)))
    return Usage([{a: X, b: Z}], [made_b, made_a])


@probe
@graph
def labels_smoothed_and_weighted_by_class():
    """Labels that pass through a table of weights and a smoothing before they meet the model."""
    logits, labels = network(x := rows()), placeholder(None, dtype=tf.int32, name="labels")
    soft = tf.one_hot(labels, 3) * 0.9 + 0.1 / 3
    train_on(tf.reduce_mean(tf.gather([1.0, 2.0, 5.0], labels) * tf.nn.softmax_cross_entropy_with_logits(soft, logits)))
    return Usage([{x: X}], [tf.nn.softmax(logits)])


@probe
@graph
def margin_that_the_label_adds():
    """An angular margin, for which the label changes the logits before the loss."""
    code, labels = tf.math.l2_normalize(dense(x := rows(), 5, "trunk"), 1), placeholder(None, dtype=tf.int64, name="y")
    cosines = code @ tf.math.l2_normalize(variable("centres", 5, 3), 0)
    train_on(cross_entropy(30 * (cosines - 0.35 * tf.one_hot(labels, 3)), labels))
    return Usage([{x: X}], [cosines])


@probe
@graph
def heads_at_two_depths():
    """A picture's classes, with an auxiliary head that only training uses."""
    x, labels = placeholder(None, None, None, 2, name="x"), placeholder(None, dtype=tf.int64, name="labels")
    early = tf.nn.relu(conv(x, 3, "first"))
    logits = dense(tf.reduce_mean(tf.nn.relu(conv(early, 4, "second")), [1, 2]), 3, "head")
    train_on(cross_entropy(logits, labels) + cross_entropy(dense(tf.reduce_max(early, [1, 2]), 3, "aside"), labels))
    return Usage([{x: noise(2, 1, 7, 2)}, {x: noise(1, 4, 4, 2) * 255}], [logits])


@probe
@graph(modern=True)
def flag_that_is_negated_for_one_layer():
    """One flag called `deterministic`, which is negated for batch norm and chooses a keep probability."""
    x, fixed = rows(), v1.placeholder_with_default(False, [], "deterministic")
    hidden, _ = batch_norm(dense(x, 6, "hidden"), tf.logical_not(fixed), update="in place")
    y = dense(tf.nn.dropout(hidden, tf.where(fixed, 0.0, 0.4)), 2, "head")
    train_on(squared_error(y))
    return Usage([{x: X[:1]}], [y], {fixed: True}, (y, {x: Z}))


@probe
@graph
def keep_probabilities_in_one_vector():
    """The keep probabilities of two layers in one input with a default."""
    x, keep = rows(), v1.placeholder_with_default([0.8, 0.5], [2], "keep")
    y = dense(tf.nn.dropout(tf.tanh(dense(tf.nn.dropout(x, 1 - keep[0]), 5, "hidden")), 1 - keep[1]), 2, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {keep: [1, 1]})


@probe
@graph
def temperature_annealed_by_the_step():
    """A result that depends on the saved count of steps, through a branch too."""
    x, step = rows(), v1.get_variable("global_step", initializer=tf.constant(0, tf.int64), trainable=False)
    scores = network(x) * (1 + tf.cast(step, tf.float32))
    y = tf.nn.softmax(tf.cond(step > 2, lambda: scores, lambda: scores / 10))
    return Usage([{x: X}], [y], training=(step.assign_add(1),))


@probe
@graph
def mean_picture_in_an_untrained_variable():
    """Preprocessing by a variable that a placeholder fills once, and an assertion on the range."""
    x, mean = rows(), v1.get_variable("mean", initializer=tf.zeros(4), trainable=False)
    given = placeholder(4, name="given_mean")
    with tf.control_dependencies([v1.assert_less_equal(x, 255.0)]):
        y = tf.nn.softmax(network((x - mean) / 64))
    return Usage([{x: X * 50}], [y], training=(mean.assign(given), {given: [120, 110, 100, 90]}))


@probe
def thresholds_and_counts_in_a_signature(folder):
    """A signature's scalar settings, which bound a ranking and choose a branch."""

    def rank(x, count, least, training):
        best = tf.math.top_k(tf.nn.softmax(x @ constant(4, 6)), count)
        scores = tf.cond(training, lambda: best.values, lambda: tf.where(best.values >= least, best.values, 0.0))
        return {"scores": scores, "classes": best.indices}

    feeds = [(X, np.int32(count), 0.2, training) for count in (0, 1, 6) for training in (False, True)]
    return exported(folder, rank, {"x": [None, 4], "count": [], "least": [], "training": []}, *feeds)


@probe
def loop_up_to_the_longest_sequence(folder):
    """A recurrence that stops at the longest of the lengths, with an array for the padded length."""

    def encode(x, lengths):
        def step(at, state, array):
            state = tf.where((at < lengths)[:, None], tf.tanh(x[:, at] + state), state)
            return at + 1, state, array.write(at, state)

        longest, array = tf.reduce_max(lengths), tf.TensorArray(tf.float32, tf.shape(x)[1], element_shape=[2, 3])
        _, last, array = tf.while_loop(lambda at, *_: at < longest, step, (0, tf.zeros([2, 3]), array))
        return {"steps": array.stack(), "last": last}

    feeds = [(noise(2, 5, 3), np.int32(lengths)) for lengths in ([5, 2], [1, 3], [0, 0])]
    return exported(folder, encode, {"x": [2, None, 3], "lengths": [2]}, *feeds)


@probe(refused="does not match")
def pieces_joined_from_the_back(folder):
    """An array that is written from its last place to its first, and then joined."""

    def join(x):
        count = tf.shape(x)[0]
        array = tf.TensorArray(tf.float32, count, infer_shape=False, element_shape=[None, 4])
        _, array = tf.while_loop(
            lambda at, _: at >= 0, lambda at, a: (at - 1, a.write(at, x[: at + 1])), (count - 1, array)
        )
        return {"y": array.concat()}

    return exported(folder, join, {"x": [None, 4]}, [X], [X[:1]])


@probe
def rows_routed_to_experts(folder):
    """A partition and its stitching, where one expert gets no row."""

    def route(x):
        expert = tf.cast(x[:, 0] > 2.9, tf.int32)
        parts = [part @ constant(4, 2, seed=seed) for seed, part in enumerate(tf.dynamic_partition(x, expert, 2))]
        return {"y": tf.dynamic_stitch(tf.dynamic_partition(tf.range(tf.shape(x)[0]), expert, 2), parts)}

    return exported(folder, route, {"x": [None, 4]}, [X], [X + 3], [X + 9])


@probe
def words_outside_the_vocabulary(folder):
    """A table of strings with an empty key, other scripts and words that differ only in case."""
    words = ["", "Straße", "straße", "日本", " "]
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, np.arange(1, 6)), 0)
    feed = np.array([[*words[:3], "STRASSE"], [*words[3:], "  ", "日"]], object)

    def embed(words):
        return {"y": tf.gather(constant(6, 2), table.lookup(words))}

    return exported(folder, embed, {"words": [None, None]}, [feed], table=table)
