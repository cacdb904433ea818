"""TensorFlow graphs in the style of well-known projects, and operators on sizes that coincide."""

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


def _recurrence(steps, state):
    kernel = variable("kernel", 7, 3)

    def step(at, state, array):
        state = tf.tanh(tf.concat([steps[:, at], state], 1) @ kernel)
        return at + 1, state, array.write(at, state)

    array = tf.TensorArray(tf.float32, tf.shape(steps)[1])
    _, last, array = tf.while_loop(lambda at, *_: at < tf.shape(steps)[1], step, (0, state, array))
    return tf.transpose(array.stack(), [1, 0, 2]), last


@probe(warned="while/Exit_1:0")
@graph
def loop_that_starts_from_a_fed_state():
    """A language model whose loop takes a state, and whose last state is fetched to go on."""
    x, start = placeholder(None, None, 4, name="x"), rows("h0", 3)
    steps, last = _recurrence(x, start)
    logits = dense(tf.reshape(steps, [-1, 3]), 5, "head")
    train_on(cross_entropy(logits))
    return Usage([{x: noise(5, 2, 4), start: Z[:, :3]}], [tf.nn.softmax(logits), last])


@probe(warned="h_out:0")
@graph
def cell_whose_memory_has_no_telling_name():
    """A single recurrent step, as in an agent, whose memory is fetched and fed again under short names."""
    x, memory = rows(), rows("h_in", 3)
    new = tf.tanh(dense(tf.concat([x, memory], 1), 3, "cell"), "h_out")
    logits = dense(new, 2, "policy")
    train_on(cross_entropy(logits))
    return Usage([{x: X, memory: Z[:, :3]}], [tf.nn.softmax(logits), new])


@probe(refused="separate inputs")
@graph
def online_and_target_networks():
    """Q-learning with a target network on the next state, which is copied from the online one."""
    state, following, action = rows("s"), rows("s_"), placeholder(None, dtype=tf.int32, name="a")
    values, later = dense(state, 3, "online"), dense(following, 3, "target")
    goal = tf.stop_gradient(placeholder(None, name="r") + 0.9 * tf.reduce_max(later, 1))
    train_on(tf.reduce_mean(tf.square(goal - tf.reduce_sum(values * tf.one_hot(action, 3), 1))))
    return Usage([{state: X}], [values])


@probe
@graph
def clipped_policy_gradient():
    """A policy whose loss takes old probabilities, actions and advantages, with a bonus for entropy."""
    x, action = rows(), placeholder(None, dtype=tf.int32, name="action")
    policy = tf.nn.softmax(network(x))
    ratio = tf.reduce_sum(policy * tf.one_hot(action, 3), 1) / placeholder(None, name="old")
    gain = placeholder(None, name="advantage")
    entropy = -tf.reduce_sum(policy * tf.math.log(policy), 1)
    train_on(-tf.reduce_mean(tf.minimum(ratio * gain, tf.clip_by_value(ratio, 0.8, 1.2) * gain) + 0.01 * entropy))
    return Usage([{x: X}], [policy])


@probe
@graph
def style_transfer_with_a_perceptual_loss():
    """A generator whose picture goes on into a fixed network that only the loss needs."""
    x = placeholder(None, 6, 6, 2, name="x")
    picture = tf.tanh(conv(x, 2, "generator")) * 150 + 127.5

    def features(image):
        return tf.nn.relu(tf.nn.conv2d(image - 120, constant(3, 3, 2, 4), 1, "SAME"))

    train_on(tf.reduce_mean(tf.square(features(picture) - features(x))))
    return Usage([{x: noise(2, 6, 6, 2)}], [picture])


@probe
@graph
def conditional_generator():
    """A generator and a discriminator that share the condition, as in pix2pix."""
    x, real = rows(), rows("real")
    made = tf.tanh(dense(x, 4, "generator"))
    on_real, on_made = (tf.sigmoid(dense(tf.concat([x, each], 1), 1, "judge")) for each in (real, made))
    train_on(-tf.reduce_mean(tf.math.log(on_real) + tf.math.log(1 - on_made)))
    return Usage([{x: X}], [made])


@probe(warned="embeddings:0")
@graph
def embedding_under_a_classifier_for_training():
    """A face embedding that its author named, with a head that only training needs."""
    code = tf.math.l2_normalize(dense(x := rows(), 6, "trunk"), 1, name="embeddings")
    train_on(cross_entropy(dense(code, 9, "logits")))
    return Usage([{x: X}], [code])


@probe
@graph
def teacher_forcing_beside_a_greedy_decoder():
    """A decoder that is fed the target in training, and its own words at inference."""
    x, target = rows(), placeholder(None, 2, dtype=tf.int32, name="target")
    table, start = variable("table", 5, 3), tf.tanh(dense(x, 3, "encode"))

    def decode(word_after):
        first = dense(start, 5, "project")
        return tf.stack([first, dense(tf.tanh(start + tf.gather(table, word_after(first))), 5, "project")], 1)

    train_on(cross_entropy(decode(lambda _: target[:, 0]), target))
    return Usage([{x: X}], [tf.argmax(decode(lambda scores: tf.argmax(scores, 1)), 2)])


@probe
@graph
def batch_renormalisation_in_one_tower():
    """A training tower with batch statistics and a test tower without, on the same input."""
    hidden, infer = batch_norm(dense(x := rows(), 6, "hidden"), True)
    train_on(cross_entropy(dense(tf.nn.dropout(hidden, 0.2), 3, "head")))
    y = tf.nn.softmax(dense(infer(), 3, "head"))
    return Usage([{x: X}, {x: X[:1]}], [y], training=(v1.get_collection("update_ops"), {x: Z}))


@probe
@graph(modern=True)
def standardiser_with_running_sums():
    """Inputs that are standardised by sums which a node of their own updates, as in reinforcement learning."""
    x, batch = rows(), rows("seen")
    total, count = (v1.get_variable(name, initializer=tf.ones(4), trainable=False) for name in ("total", "count"))
    update = total.assign_add(tf.reduce_sum(batch, 0)), count.assign_add(tf.fill([4], 5.0))
    y = tf.tanh(network(tf.clip_by_value(x - total / count, -5, 5)))
    train_on(squared_error(y))
    return Usage([{x: X * 9}], [y], training=(update, {batch: Z}))


@probe(refused="random at inference")
@graph
def stochastic_depth_under_a_keep_probability():
    """A block that is skipped at random by a branch, with a survival probability that is fed."""
    x, survival = rows(), v1.placeholder_with_default(0.8, [], "survival")
    block = tf.tanh(dense(x, 4, "block"))
    y = dense(tf.cond(tf.random.uniform([]) < survival, lambda: x + block / survival, lambda: x), 2, "head")
    train_on(squared_error(y))
    return Usage([{x: X}], [y], {survival: 1})


@probe
def crops_of_the_pictures_own_size(folder):
    """Nearest crops of one pixel, and bilinear ones of the picture's own size, from the second of two pictures."""

    def crop(images, boxes):
        owners = tf.ones(tf.shape(boxes)[:1], tf.int32)
        return {
            "dot": tf.image.crop_and_resize(images, boxes, owners, [1, 3], "nearest", -1),
            "same": tf.image.crop_and_resize(images, boxes, owners, tf.shape(images)[1:3]),
        }

    feed = noise(2, 5, 4, 1), [[0, 0, 1, 1], [0.25, 0.5, 0.5, 0.5], [-1, 0.2, 2, 0.9]]
    return exported(folder, crop, {"images": [None, None, None, 1], "boxes": [None, 4]}, feed)


@probe
def decoder_that_stops_at_once(folder):
    """A loop with a growing array that ends on a token, which may be the first."""

    def decode(x):
        def step(at, state, words):
            return at + 1, tf.tanh(state @ constant(4, 4)), words.write(at, tf.argmax(state[0]))

        words = tf.TensorArray(tf.int64, 0, dynamic_size=True, element_shape=[])
        goes_on = lambda at, state, _: (at < 6) & (tf.argmax(state[0]) != 3)  # noqa: E731
        return {"words": tf.while_loop(goes_on, step, (0, x, words))[2].stack()}

    return exported(folder, decode, {"x": [1, 4]}, *([row[None]] for row in (*X, np.arange(4.0))))


@probe
def array_that_is_filled_in_part(folder):
    """A loop that ends before it has written all of its array, whose other rows are zeros."""

    def halve(x):
        array = tf.TensorArray(tf.float32, 5, element_shape=[4])
        goes_on = lambda at, y, _: (at < 5) & (tf.reduce_max(tf.abs(y)) > 1e-4)  # noqa: E731
        return {"y": tf.while_loop(goes_on, lambda at, y, a: (at + 1, y / 2, a.write(at, y)), (0, x, array))[2].stack()}

    return exported(folder, halve, {"x": [4]}, [X[0]], [X[0] * 5e-4], [X[0] * 0])


@probe
def pooling_over_a_whole_free_axis(folder):
    """Padding, tiling and squeezing where a free axis has the size 1."""

    def pool(x):
        edged = tf.pad(x, [[0, 0], [1, 1], [0, 0]], "SYMMETRIC")
        steps = x[:, 1:] - x[:, :-1]
        return {"edged": edged, "change": tf.reduce_sum(steps, 1), "spread": tf.math.reduce_std(x, 1)}

    return exported(folder, pool, {"x": [None, None, 3]}, [noise(2, 4, 3)], [noise(1, 1, 3)], [noise(3, 2, 3) + 1e3])
