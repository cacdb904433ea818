"""Each function builds a training graph in another author's style, and returns the tensors that they would fetch."""

import pytest
import tensorflow as tf

from tests.conversion.graphs import (
    constant,
    conv,
    cross_entropy,
    dense,
    network,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    train_on,
    v1,
    variable,
)
from tests.support import convert


def accuracy(scores, labels):
    return tf.reduce_mean(tf.cast(tf.equal(tf.argmax(scores, 1), labels), tf.float32))


def only_logits(x):
    logits, labels = network(x), placeholder(None, dtype=tf.int64)
    accuracy(logits, labels)
    train_on(cross_entropy(logits, labels))
    return [logits]


def hand_written_cross_entropy(x):
    scores, labels = tf.nn.softmax(network(x)), placeholder(None, 3)
    accuracy(scores, tf.argmax(labels, 1))
    train_on(-tf.reduce_sum(labels * tf.math.log(tf.clip_by_value(scores, 1e-10, 1.0))))
    return [scores]


def hand_written_binary_cross_entropy(x):
    score, labels = tf.sigmoid(network(x, 1)), placeholder(None, 1)
    train_on(-tf.reduce_mean(labels * tf.math.log(score + 1e-7) + (1 - labels) * tf.math.log(1 - score + 1e-7)))
    return [score]


def sigmoid_loss_on_logits(x):
    logits = network(x)
    train_on(tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(placeholder(None, 3), logits)))
    return [logits]


def softmax_loss_with_one_hot_labels(x):
    logits = network(x)
    loss = v1.losses.softmax_cross_entropy(tf.one_hot(placeholder(None, dtype=tf.int32), 3), logits)
    train_on(loss + 0.01 * tf.add_n([tf.nn.l2_loss(weight) for weight in v1.trainable_variables()]))
    return [logits]


def named_prediction_that_feeds_a_metric(x):
    logits, labels = network(x), placeholder(None, dtype=tf.int64)
    predictions = tf.argmax(logits, 1, name="predictions")
    tf.reduce_mean(tf.cast(tf.equal(predictions, labels), tf.float32))
    train_on(cross_entropy(logits, labels))
    return [logits, predictions]


def scaled_regression(x):
    y = tf.tanh(network(x)) * 127.5 + 127.5
    train_on(v1.losses.mean_squared_error(placeholder(None, 3), y))
    return [y]


def regression_with_absolute_error(x):
    y = tf.squeeze(network(x, 1), 1)
    train_on(tf.reduce_mean(tf.abs(y - placeholder(None))))
    return [y]


def huber_regression(x):
    y = network(x)
    train_on(v1.losses.huber_loss(placeholder(None, 3), y))
    return [y]


def denoiser_that_subtracts(x):
    y = x - network(x, 4)
    train_on(tf.nn.l2_loss(placeholder(None, 4) - y))
    return [y]


def autoencoder(x):
    y = network(x, 4)
    train_on(tf.reduce_mean(tf.pow(x - y, 2)))
    return [y]


def dice_loss(x):
    mask, truth = tf.sigmoid(network(x)), placeholder(None, 3)
    train_on(1 - 2 * tf.reduce_sum(mask * truth) / (tf.reduce_sum(mask) + tf.reduce_sum(truth)))
    return [mask]


def q_learning(x):
    values, action = network(x), placeholder(None, dtype=tf.int32)
    taken = tf.reduce_sum(values * tf.one_hot(action, 3), 1)
    train_on(tf.reduce_mean(tf.square(placeholder(None) - taken)))
    return [values]


def policy_gradient(x):
    policy, action, advantage = tf.nn.softmax(network(x)), placeholder(None, 3), placeholder(None, 1)
    entropy = -tf.reduce_sum(policy * tf.math.log(policy))
    train_on(-tf.reduce_sum(tf.math.log(tf.reduce_sum(policy * action, 1, keepdims=True)) * advantage) - entropy)
    return [policy]


def two_heads(x):
    hidden = tf.nn.relu(dense(x, 8, "trunk"))
    logits, box = dense(hidden, 3, "kind"), dense(hidden, 4, "box")
    scores = tf.nn.softmax(logits)
    train_on(cross_entropy(logits) + tf.reduce_mean(tf.math.squared_difference(box, placeholder(None, 4))))
    return [box, scores]


def summaries_everywhere(x):
    def watched(tensor):
        v1.summary.histogram("values", tensor)
        v1.summary.scalar("sparsity", tf.nn.zero_fraction(tensor))
        v1.summary.scalar("spread", tf.sqrt(tf.reduce_mean(tf.square(tensor - tf.reduce_mean(tensor)))))
        v1.summary.image("picture", tf.cast(tf.reshape(tensor, [-1, 1, tensor.shape[1], 1]) * 255, tf.uint8))
        return tensor

    y = watched(network(x, between=watched))
    train_on(tf.reduce_mean(tf.square(y - placeholder(None, 3))))
    return [y]


def a_second_copy_for_training(x):
    queue = tf.queue.FIFOQueue(9, [tf.float32, tf.int64], [[4], []])
    examples, labels = queue.dequeue_many(6)
    train_on(cross_entropy(network(examples, between=lambda hidden: tf.nn.dropout(hidden, 0.5)), labels))
    return [tf.nn.softmax(network(x))]


def marked_in_a_collection(x):
    embedding = tf.math.l2_normalize(dense(x, 5, "embed"), 1)
    v1.add_to_collection("features", embedding)
    logits = dense(embedding, 3, "classify")
    train_on(cross_entropy(logits))
    return [embedding, logits]


def last_state_of_a_recurrence(x):
    states = tf.scan(
        lambda state, step: tf.tanh(state @ variable("recurrent", 1, 1) + step), tf.transpose(x)[..., None]
    )
    tf.transpose(states, [1, 0, 2])
    logits = dense(states[-1], 3, "head")
    train_on(cross_entropy(logits))
    return [logits]


STYLES = [
    *(only_logits, hand_written_cross_entropy, hand_written_binary_cross_entropy, sigmoid_loss_on_logits),
    *(softmax_loss_with_one_hot_labels, named_prediction_that_feeds_a_metric, scaled_regression, huber_regression),
    *(regression_with_absolute_error, denoiser_that_subtracts, autoencoder, dice_loss, q_learning, policy_gradient),
    *(two_heads, summaries_everywhere, a_second_copy_for_training, marked_in_a_collection, last_state_of_a_recurrence),
]


@pytest.mark.parametrize("modern", [False, True], ids=["reference-variables", "resource-variables"])
@pytest.mark.parametrize("style", STYLES)
def test_the_prediction_is_told_from_the_training_around_it(tmp_path, style, modern):
    with new_graph(modern) as session:
        wanted = {tensor.name for tensor in style(placeholder(None, 4))}
        upload = save_checkpoint(session, tmp_path)

    result = convert(upload).passed()

    assert (result.names("inputs"), set(result.names("outputs"))) == (["Placeholder:0"], wanted)
    assert result.report.assumptions() == []


def test_an_input_that_skips_the_layers_is_not_taken_for_a_label(tmp_path):
    with new_graph() as session:
        small, enlarged, truth = (placeholder(None, None, None, 1) for _ in range(3))
        y = enlarged - tf.nn.depth_to_space(conv(small, 9, "detail"), 3)
        train_on(tf.reduce_mean(tf.square(y - truth)))
        upload = save_checkpoint(session, tmp_path)

    result = convert(upload).passed()

    assert (result.names("inputs"), result.names("outputs")) == ([small.name, enlarged.name], [y.name])


def test_networks_with_separate_inputs_need_a_choice_and_each_suggestion_works(tmp_path):
    with new_graph() as session:
        policy = tf.nn.softmax(dense(placeholder(None, 4, name="state"), 3, "actor"), name="policy")
        value = dense(placeholder(None, 4, name="critic_state"), 1, "critic")
        train_on(tf.reduce_mean(tf.square(value - placeholder(None, 1))))
        upload = save_checkpoint(session, tmp_path)

    suggestions = (
        convert(upload).failed("needs_options", "policy:0", "critic_state:0").error.details["suggested_options"]
    )

    offered = [convert(upload, **options).passed().names("outputs") for options in suggestions]
    assert offered == [[policy.name], [value.name], [policy.name, value.name]]
    assert convert(upload, inputs="state").passed().names("outputs") == [policy.name]
    inspection = convert(upload, step="inspect").outcome.inspection
    assert (inspection.candidate_outputs, inspection.obstacle.code) == ([policy.name, value.name], "needs_options")


def test_a_gan_offers_its_generator(tmp_path):
    def verdict_on(examples, target):
        logits = dense(tf.reshape(examples, [-1, 4]), 1, "discriminator")
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(target(logits), logits))

    with new_graph() as session:
        made = tf.tanh(network(placeholder(None, 2), 4))
        train_on(verdict_on(placeholder(None, 4), tf.ones_like) + verdict_on(made, tf.zeros_like))
        upload = save_checkpoint(session, tmp_path)

    suggestions = convert(upload).failed("needs_options").error.details["suggested_options"]
    assert suggestions[:2] == [{"outputs": ["discriminator/BiasAdd:0"]}, {"outputs": [made.name]}]


def test_a_frozen_graph_keeps_every_end_but_a_loss_frozen_along(tmp_path):
    with new_graph() as session:
        logits = network(placeholder(None, 4, name="x"))
        best, scores = tf.math.top_k(logits, 2, name="best"), tf.nn.softmax(logits, name="scores")
        path = save_frozen(session, tmp_path, best.values, scores, cross_entropy(logits))

    result = convert(path).passed()

    assert (result.names("inputs"), result.names("outputs")) == (["x:0"], ["best:0", "best:1", "scores:0"])


def test_a_mistyped_name_gets_the_nearest(tmp_path):
    with new_graph() as session:
        path = save_frozen(
            session, tmp_path, tf.nn.softmax(network(placeholder(None, 4, name="x")), name="head/scores")
        )

    convert(path, outputs="head/score").failed("invalid_options", "head/scores")
    convert(path, outputs="head/scores:3").failed("invalid_options", "head/scores")
    convert(path, inputs="X[1,4]").failed("invalid_options", "'X'")
    convert(path, inputs="x[1,5]").failed("invalid_options", "[None, 4]")
    convert(path, inputs="head/scores", outputs="Relu").failed("invalid_options", "do not depend")
    convert(path, signature="serving_default").failed("invalid_options", "signature")


@pytest.mark.parametrize("ending", ["named", "bare", "stacked"])
def test_a_loops_counters_constants_and_lists_are_no_outputs(tmp_path, ending):
    with new_graph(modern=True) as session:
        x, kernel = placeholder(None, 4), constant(4, 4)
        _, result = tf.while_loop(lambda turn, _: turn < 3, lambda turn, h: (turn + 1, tf.tanh(h @ kernel)), (0, x))
        result = {"named": tf.nn.softmax, "bare": lambda h: h, "stacked": lambda h: tf.scan(tf.add, h)}[ending](result)
        (tmp_path / "model.pb").write_bytes(session.graph.as_graph_def().SerializeToString())

    assert convert(tmp_path / "model.pb").passed().names("outputs") == [result.name]


def test_a_frozen_graphs_named_end_is_an_output_even_if_it_follows_from_a_shape(tmp_path):
    with new_graph() as session:
        scores = tf.tanh(placeholder(None, 4) @ constant(4, 2), "scores")
        path = save_frozen(session, tmp_path, scores, tf.identity(tf.shape(scores)[0], "count"))

    assert convert(path).passed().names("outputs") == ["scores:0", "count:0"]
