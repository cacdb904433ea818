"""Graphs whose inputs look like labels, or whose last steps look like a loss. Both sides would share a wrong cut."""

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import cross_entropy, dense, network, placeholder, train_on, v1, variable
from tests.conversion.meaning import Meaning, assert_means
from tests.support import noise

X, OTHER = noise(5, 4), noise(5, 4, seed=1)
MASK = np.float32([[1], [1], [0], [1], [0]])
MODELS = []


def model(build):
    MODELS.append(build)
    return build


def rows(name="x", width=4):
    return placeholder(None, width, name=name)


def regress(y):
    train_on(tf.reduce_mean(tf.square(y - v1.placeholder(tf.float32, y.shape, "target"))))
    return y


@model
def named_softplus():
    return Meaning({(x := rows()): X}, [regress(tf.nn.softplus(network(x), "price"))])


@model
def unnamed_exponential():
    return Meaning({(x := rows()): X}, [regress(tf.exp(network(x)))])


@model
def unnamed_absolute_value_of_a_sum():
    x = rows()
    return Meaning({x: X}, [regress(tf.abs(network(x, 4) + x))])


@model
def scaled_inside_the_scope_of_the_loss():
    x = rows()
    y = network(x)
    with tf.name_scope("loss"):
        return Meaning({x: X}, [regress(y * 12.0 + 3.0)])


@model
def leaky_unit_written_with_where():
    y = network(x := rows())
    return Meaning({x: X}, [regress(tf.where(y > 0, y, y * 0.1))])


@model
def poisson_rate():
    rate = tf.exp(network(x := rows()))
    train_on(tf.reduce_mean(rate - rows("counts", 3) * tf.math.log(rate)))
    return Meaning({x: X}, [rate])


@model
def error_of_logarithms():
    y = tf.nn.softplus(network(x := rows()))
    train_on(tf.reduce_mean(tf.square(tf.math.log1p(y) - tf.math.log1p(rows("target", 3)))))
    return Meaning({x: X}, [y])


@model
def mean_and_spread_of_a_gaussian():
    hidden = tf.tanh(dense(x := rows(), 6, "trunk"))
    mean, spread = dense(hidden, 1, "mean"), tf.nn.softplus(dense(hidden, 1, "spread"))
    train_on(tf.reduce_mean(tf.square((rows("target", 1) - mean) / spread) + 2 * tf.math.log(spread)))
    return Meaning({x: X}, [mean, spread])


@model
def named_log_probabilities():
    y = tf.nn.log_softmax(network(x := rows()), name="log_probs")
    train_on(-tf.reduce_sum(y * rows("labels", 3)))
    return Meaning({x: X}, [y])


@model
def named_threshold_that_feeds_a_metric():
    score, labels = tf.sigmoid(network(x := rows(), 1)), rows("labels", 1)
    decision = tf.cast(score > 0.5, tf.float32, name="is_fraud")
    tf.reduce_mean(tf.cast(tf.equal(decision, labels), tf.float32))
    train_on(v1.losses.log_loss(labels, score))
    return Meaning({x: X}, [score, decision])


@model
def named_anomaly_score():
    x = rows()
    score = tf.reduce_sum(tf.square(network(x, 4) - x), 1, name="anomaly")
    train_on(tf.reduce_mean(score))
    return Meaning({x: X}, [score])


def pooled(x, mask):
    return tf.divide(tf.reduce_sum(tf.tanh(dense(x, 3, "token")) * mask, 0), tf.reduce_sum(mask), "sentence")


@model
def frozen_mean_under_a_mask():
    y = pooled(x := rows(), mask := rows("mask", 1))
    return Meaning({x: X, mask: MASK}, [y], frozen_at=[y])


@model
def frozen_mean_under_a_mask_beside_another_end():
    y, tags = pooled(x := rows(), mask := rows("mask", 1)), tf.nn.softmax(dense(x, 2, "tags"))
    return Meaning({x: X, mask: MASK}, [y, tags], frozen_at=[y, tags])


@model
def saved_mean_under_a_mask():
    return Meaning({(x := rows()): X, (mask := rows("mask", 1)): MASK}, [pooled(x, mask)])


@model
def trained_mean_under_a_mask():
    return Meaning({(x := rows()): X, (mask := rows("mask", 1)): MASK}, [regress(pooled(x, mask))])


@model
def saved_score_of_a_whole_set():
    return Meaning({(x := rows()): X}, [tf.reduce_max(tf.sigmoid(network(x)))])


@model
def logits_times_a_mask_of_legal_moves():
    logits = network(x := rows()) * (legal := rows("legal", 3))
    train_on(cross_entropy(logits))
    return Meaning({x: X, legal: X[:, :3] > 0}, [logits])


@model
def logits_less_a_prior():
    logits = network(x := rows()) - (prior := rows("prior", 3))
    train_on(cross_entropy(logits))
    return Meaning({x: X, prior: OTHER[:, :3]}, [logits])


@model
def named_sum_under_a_mask():
    y = tf.reduce_sum(network(x := rows()) * (mask := rows("mask", 3)), 1, name="total")
    return Meaning({x: X, mask: X[:, :3] > 0}, [regress(y)], warns="outputs")


@model
def action_fed_as_a_mask():
    values = network(x := rows())
    regress(tf.reduce_sum(values * rows("action", 3), 1))
    return Meaning({x: X}, [values], warns="outputs")


@model
def frozen_distance_to_a_reference():
    y = tf.reduce_sum(tf.square(network(x := rows(), 4) - (reference := rows("reference"))), name="distance")
    return Meaning({x: X, reference: OTHER}, [y], frozen_at=[y], warns="outputs")


@model
def frozen_likelihood_of_each_word():
    logits, words = network(x := rows()), placeholder(None, dtype=tf.int64, name="words")
    y = tf.negative(tf.nn.sparse_softmax_cross_entropy_with_logits(words, logits), "likelihood")
    return Meaning({x: X, words: [0, 2, 1, 1, 0]}, [y], frozen_at=[y], warns="outputs")


@model
def frozen_at_its_accuracy_alone():
    scores = tf.nn.softmax(network(x := rows()))
    hits = tf.equal(tf.argmax(scores, 1), placeholder(None, dtype=tf.int64))
    return Meaning({x: X}, [scores], frozen_at=[tf.reduce_mean(tf.cast(hits, tf.float32))], warns="outputs")


@model
def frozen_with_its_squared_error():
    y = tf.tanh(network(x := rows()), "y")
    error = tf.reduce_mean(tf.square(y - rows("target", 3)))
    return Meaning({x: X}, [y], frozen_at=[y, error], warns="outputs")


@model
def residual_against_the_target_left_to_be_fetched():
    y = regress(network(x := rows()))
    tf.abs(y - v1.get_default_graph().get_tensor_by_name("target:0"), "residual")
    return Meaning({x: X}, [y], warns="outputs")


@model
def siamese_pair_that_learns_a_distance():
    left, right = network(x := rows()), network(partner := rows("partner"))
    return Meaning({x: X, partner: OTHER}, [regress(tf.sqrt(tf.reduce_sum(tf.square(left - right), 1)))])


@model
def siamese_pair_with_a_contrastive_loss():
    left, right, same = network(x := rows()), network(rows("partner")), placeholder(None, name="same")
    distance = tf.sqrt(tf.reduce_sum(tf.square(left - right), 1), "distance")
    train_on(tf.reduce_mean(same * tf.square(distance) + (1 - same) * tf.square(tf.maximum(1 - distance, 0))))
    return Meaning({x: X}, [left], warns="outputs")


@model
def second_copy_that_only_the_losses_need():
    def split(image):
        both = tf.sigmoid(network(image, 8))
        return tf.sigmoid(both[:, :4]), tf.sigmoid(both[:, 4:])

    (bright, bright_light), (dark, dark_light) = split(high := rows("high")), split(low := rows("low"))
    restored = dark + dense(dark, 4, "denoise")
    pairs = [(dark * dark_light, low), (bright * bright_light, high), (dark * bright_light, high), (restored, bright)]
    train_on(tf.add_n([tf.reduce_mean(tf.abs(one - other)) for one, other in [*pairs, (dark, bright)]]))
    return Meaning({low: X}, [dark, restored])


@model
def scores_of_a_user_and_an_item():
    user, item = (placeholder(None, dtype=tf.int32, name=name) for name in ("user", "item"))
    y = tf.reduce_sum(tf.gather(variable("users", 6, 3), user) * tf.gather(variable("items", 7, 3), item), 1)
    return Meaning({user: [0, 5], item: [6, 2]}, [regress(y)])


@model
def weights_of_examples_in_the_loss():
    y = network(x := rows())
    train_on(tf.reduce_mean(tf.square(y - rows("target", 3)) * rows("weights", 1)))
    return Meaning({x: X}, [y])


@model
def penalty_on_the_mean_activation():
    code = tf.sigmoid(dense(x := rows(), 3, "encode"))
    y, active = dense(code, 4, "decode"), tf.reduce_mean(code, 0)
    train_on(tf.reduce_mean(tf.square(y - x)) + tf.reduce_sum(0.1 * tf.math.log(0.1 / active)))
    return Meaning({x: X}, [y])


@pytest.mark.parametrize("build", MODELS)
def test_the_ends_are_the_authors(tmp_path, build):
    assert_means(tmp_path, build)
