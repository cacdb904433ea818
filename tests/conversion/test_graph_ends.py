"""Graphs whose inputs look like labels, or whose last steps look like a loss. Both sides would share a wrong cut."""

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import cross_entropy, dense, network, placeholder, train_on, v1, variable
from tests.conversion.meaning import Meaning, Models, assert_means
from tests.support import noise

X, OTHER = noise(5, 4), noise(5, 4, seed=1)
MASK = np.float32([[1], [1], [0], [1], [0]])
MODELS = Models()


def rows(name="x", width=4):
    return placeholder(None, width, name=name)


def regress(y):
    train_on(tf.reduce_mean(tf.square(y - v1.placeholder(tf.float32, y.shape, "target"))))
    return y


@MODELS.quick
def named_softplus():
    return Meaning({(x := rows()): X}, [regress(tf.nn.softplus(network(x), "price"))])


@MODELS.further
def unnamed_exponential():
    return Meaning({(x := rows()): X}, [regress(tf.exp(network(x)))])


@MODELS.further
def unnamed_absolute_value_of_a_sum():
    x = rows()
    return Meaning({x: X}, [regress(tf.abs(network(x, 4) + x))])


@MODELS.further
def scaled_inside_the_scope_of_the_loss():
    x = rows()
    y = network(x)
    with tf.name_scope("loss"):
        return Meaning({x: X}, [regress(y * 12.0 + 3.0)])


@MODELS.further
def leaky_unit_written_with_where():
    y = network(x := rows())
    return Meaning({x: X}, [regress(tf.where(y > 0, y, y * 0.1))])


@MODELS.further
def poisson_rate():
    rate = tf.exp(network(x := rows()))
    train_on(tf.reduce_mean(rate - rows("counts", 3) * tf.math.log(rate)))
    return Meaning({x: X}, [rate])


@MODELS.further
def error_of_logarithms():
    y = tf.nn.softplus(network(x := rows()))
    train_on(tf.reduce_mean(tf.square(tf.math.log1p(y) - tf.math.log1p(rows("target", 3)))))
    return Meaning({x: X}, [y])


@MODELS.quick
def mean_and_spread_of_a_gaussian():
    hidden = tf.tanh(dense(x := rows(), 6, "trunk"))
    mean, spread = dense(hidden, 1, "mean"), tf.nn.softplus(dense(hidden, 1, "spread"))
    train_on(tf.reduce_mean(tf.square((rows("target", 1) - mean) / spread) + 2 * tf.math.log(spread)))
    return Meaning({x: X}, [mean, spread])


@MODELS.further
def named_log_probabilities():
    y = tf.nn.log_softmax(network(x := rows()), name="log_probs")
    train_on(-tf.reduce_sum(y * rows("labels", 3)))
    return Meaning({x: X}, [y])


@MODELS.quick
def named_threshold_that_feeds_a_metric():
    score, labels = tf.sigmoid(network(x := rows(), 1)), rows("labels", 1)
    decision = tf.cast(score > 0.5, tf.float32, name="is_fraud")
    tf.reduce_mean(tf.cast(tf.equal(decision, labels), tf.float32))
    train_on(v1.losses.log_loss(labels, score))
    return Meaning({x: X}, [score, decision])


@MODELS.further
def named_anomaly_score():
    x = rows()
    score = tf.reduce_sum(tf.square(network(x, 4) - x), 1, name="anomaly")
    train_on(tf.reduce_mean(score))
    return Meaning({x: X}, [score])


def pooled(x, mask):
    return tf.divide(tf.reduce_sum(tf.tanh(dense(x, 3, "token")) * mask, 0), tf.reduce_sum(mask), "sentence")


@MODELS.quick
def frozen_mean_under_a_mask():
    y = pooled(x := rows(), mask := rows("mask", 1))
    return Meaning({x: X, mask: MASK}, [y], frozen_at=[y])


@MODELS.further
def frozen_mean_under_a_mask_beside_another_end():
    y, tags = pooled(x := rows(), mask := rows("mask", 1)), tf.nn.softmax(dense(x, 2, "tags"))
    return Meaning({x: X, mask: MASK}, [y, tags], frozen_at=[y, tags])


@MODELS.further
def saved_mean_under_a_mask():
    return Meaning({(x := rows()): X, (mask := rows("mask", 1)): MASK}, [pooled(x, mask)])


@MODELS.quick
def trained_mean_under_a_mask():
    return Meaning({(x := rows()): X, (mask := rows("mask", 1)): MASK}, [regress(pooled(x, mask))])


@MODELS.further
def saved_score_of_a_whole_set():
    return Meaning({(x := rows()): X}, [tf.reduce_max(tf.sigmoid(network(x)))])


@MODELS.quick
def logits_times_a_mask_of_legal_moves():
    logits = network(x := rows()) * (legal := rows("legal", 3))
    train_on(cross_entropy(logits))
    return Meaning({x: X, legal: X[:, :3] > 0}, [logits])


@MODELS.further
def logits_less_a_prior():
    logits = network(x := rows()) - (prior := rows("prior", 3))
    train_on(cross_entropy(logits))
    return Meaning({x: X, prior: OTHER[:, :3]}, [logits])


@MODELS.further
def named_sum_under_a_mask():
    y = tf.reduce_sum(network(x := rows()) * (mask := rows("mask", 3)), 1, name="total")
    return Meaning({x: X, mask: X[:, :3] > 0}, [regress(y)], warns="outputs")


@MODELS.quick
def action_fed_as_a_mask():
    values = network(x := rows())
    regress(tf.reduce_sum(values * rows("action", 3), 1))
    return Meaning({x: X}, [values], warns="outputs")


@MODELS.quick
def frozen_distance_to_a_reference():
    y = tf.reduce_sum(tf.square(network(x := rows(), 4) - (reference := rows("reference"))), name="distance")
    return Meaning({x: X, reference: OTHER}, [y], frozen_at=[y], warns="outputs")


@MODELS.further
def frozen_likelihood_of_each_word():
    logits, words = network(x := rows()), placeholder(None, dtype=tf.int64, name="words")
    y = tf.negative(tf.nn.sparse_softmax_cross_entropy_with_logits(words, logits), "likelihood")
    return Meaning({x: X, words: [0, 2, 1, 1, 0]}, [y], frozen_at=[y], warns="outputs")


@MODELS.further
def frozen_at_its_accuracy_alone():
    scores = tf.nn.softmax(network(x := rows()))
    hits = tf.equal(tf.argmax(scores, 1), placeholder(None, dtype=tf.int64))
    return Meaning({x: X}, [scores], frozen_at=[tf.reduce_mean(tf.cast(hits, tf.float32))], warns="outputs")


@MODELS.quick
def frozen_with_its_squared_error():
    y = tf.tanh(network(x := rows()), "y")
    error = tf.reduce_mean(tf.square(y - rows("target", 3)))
    return Meaning({x: X}, [y], frozen_at=[y, error], warns="outputs")


@MODELS.further
def residual_against_the_target_left_to_be_fetched():
    y = regress(network(x := rows()))
    tf.abs(y - v1.get_default_graph().get_tensor_by_name("target:0"), "residual")
    return Meaning({x: X}, [y], warns="outputs")


@MODELS.further
def siamese_pair_that_learns_a_distance():
    left, right = network(x := rows()), network(partner := rows("partner"))
    return Meaning({x: X, partner: OTHER}, [regress(tf.sqrt(tf.reduce_sum(tf.square(left - right), 1)))])


@MODELS.further
def siamese_pair_with_a_contrastive_loss():
    left, right, same = network(x := rows()), network(rows("partner")), placeholder(None, name="same")
    distance = tf.sqrt(tf.reduce_sum(tf.square(left - right), 1), "distance")
    train_on(tf.reduce_mean(same * tf.square(distance) + (1 - same) * tf.square(tf.maximum(1 - distance, 0))))
    return Meaning({x: X}, [left], warns="outputs")


@MODELS.quick
def second_copy_that_only_the_losses_need():
    def split(image):
        both = tf.sigmoid(network(image, 8))
        return tf.sigmoid(both[:, :4]), tf.sigmoid(both[:, 4:])

    (bright, bright_light), (dark, dark_light) = split(high := rows("high")), split(low := rows("low"))
    restored = dark + dense(dark, 4, "denoise")
    pairs = [(dark * dark_light, low), (bright * bright_light, high), (dark * bright_light, high), (restored, bright)]
    train_on(tf.add_n([tf.reduce_mean(tf.abs(one - other)) for one, other in [*pairs, (dark, bright)]]))
    return Meaning({low: X}, [dark, restored])


@MODELS.further
def scores_of_a_user_and_an_item():
    user, item = (placeholder(None, dtype=tf.int32, name=name) for name in ("user", "item"))
    y = tf.reduce_sum(tf.gather(variable("users", 6, 3), user) * tf.gather(variable("items", 7, 3), item), 1)
    return Meaning({user: [0, 5], item: [6, 2]}, [regress(y)])


@MODELS.further
def weights_of_examples_in_the_loss():
    y = network(x := rows())
    train_on(tf.reduce_mean(tf.square(y - rows("target", 3)) * rows("weights", 1)))
    return Meaning({x: X}, [y])


@MODELS.further
def penalty_on_the_mean_activation():
    code = tf.sigmoid(dense(x := rows(), 3, "encode"))
    y, active = dense(code, 4, "decode"), tf.reduce_mean(code, 0)
    train_on(tf.reduce_mean(tf.square(y - x)) + tf.reduce_sum(0.1 * tf.math.log(0.1 / active)))
    return Meaning({x: X}, [y])


@MODELS.further
def named_identity_that_the_loss_reads():
    x = rows()
    return Meaning({x: X}, [regress(tf.identity(tf.square(network(x)) + 1, "variance_estimate"))])


@MODELS.further
def clipped_action():
    return Meaning({(x := rows()): X}, [regress(tf.clip_by_value(network(x), -0.2, 0.2))])


@MODELS.further
def softplus_under_a_huber_loss():
    y = tf.nn.softplus(network(x := rows())) + 0.01
    train_on(v1.losses.huber_loss(rows("target", 3), y))
    return Meaning({x: X}, [y])


@MODELS.quick
def exponential_against_a_scaled_target():
    y = tf.exp(network(x := rows()) * 0.5)
    train_on(tf.reduce_mean(tf.abs(y - rows("target", 3) / 100)))
    return Meaning({x: X}, [y])


@MODELS.further
def rounded_rating_that_nothing_uses():
    y = regress(network(x := rows()))
    return Meaning({x: X}, [tf.round(y * 3)])


@MODELS.further
def denormalised_forecast_that_is_only_plotted():
    y = regress(network(x := rows()))
    v1.summary.scalar("mean", tf.reduce_mean(forecast := tf.add(y * 40, 7.0, "forecast")))
    return Meaning({x: X}, [y, forecast])


@MODELS.further
def unit_embedding_under_a_cosine_loss():
    y = tf.math.l2_normalize(network(x := rows()), 1)
    train_on(-tf.reduce_mean(tf.reduce_sum(y * rows("target", 3), 1)))
    return Meaning({x: X}, [y])


@MODELS.quick
def capsule_lengths_under_a_margin_loss():
    capsules, labels = tf.reshape(network(x := rows(), 6), [-1, 3, 2]), rows("labels", 3)
    y = tf.sqrt(tf.reduce_sum(tf.square(capsules), 2) + 1e-9)
    train_on(tf.reduce_mean(labels * tf.square(tf.nn.relu(0.9 - y)) + (1 - labels) * tf.square(tf.nn.relu(y - 0.1))))
    return Meaning({x: X}, [], warns="outputs")


@MODELS.further
def gain_that_multiplies_the_input():
    y = tf.sigmoid(network(x := rows(), 4)) * (mixture := rows("mixture"))
    return Meaning({x: X, mixture: OTHER}, [regress(y)])


@MODELS.further
def hole_filled_under_a_mask():
    x, mask = rows(), rows("mask")
    y = network(x, 4) * mask + x * (1 - mask)
    return Meaning({x: X, mask: OTHER > 0}, [regress(y)])


@MODELS.further
def scores_of_candidates_that_are_fed():
    scores = tf.gather(network(x := rows(), 9), candidates := placeholder(None, dtype=tf.int32, name="items"), axis=1)
    train_on(cross_entropy(scores))
    return Meaning({x: X, candidates: [8, 0, 3]}, [scores])


@MODELS.further
def frozen_count_of_matches():
    ids = placeholder(None, dtype=tf.int64, name="wanted")
    y = tf.cast(tf.equal(tf.argmax(network(x := rows()), 1), ids), tf.float32, name="verified")
    return Meaning({x: X, ids: [0, 1, 2, 0, 1]}, [y], frozen_at=[y])


@MODELS.further
def frozen_mean_over_frames():
    y = tf.reduce_mean(tf.nn.softmax(network(x := rows())), 0, name="clip")
    return Meaning({x: X}, [y], frozen_at=[y])


@MODELS.further
def saved_cosine_of_two_sentences():
    x, z = rows(), rows("z")
    one, other = (tf.math.l2_normalize(tf.reduce_mean(network(each), 0)) for each in (x, z))
    return Meaning({x: X, z: OTHER}, [tf.reduce_sum(one * other, name="similarity")])


@MODELS.further
def vote_of_a_clip_beside_the_training_of_its_frames():
    train_on(cross_entropy(logits := network(x := rows())))
    return Meaning({x: X}, [tf.reduce_mean(tf.nn.softmax(logits), 0, name="clip")])


@MODELS.quick
def saliency_map_beside_the_training():
    train_on(cross_entropy(logits := network(x := rows())))
    tf.abs(tf.gradients(logits[:, 0], x)[0], "saliency")
    return Meaning({x: X}, [logits], warns="outputs")


@MODELS.further
def model_in_a_scope_called_gradients():
    x = rows()
    with tf.name_scope("gradients"):
        edges = x[:, 1:] - x[:, :-1]
    y = tf.nn.softmax(dense(tf.concat([edges, dense(x, 2, "colour")], 1), 3, "head"))
    return Meaning({x: X}, [y])


@MODELS.quick
def variational_autoencoder():
    hidden = dense(x := rows(), 4, "encode")
    mean, log_variance = hidden[:, :2], hidden[:, 2:]
    code = v1.placeholder_with_default(mean, [None, 2], "code")
    y = tf.sigmoid(dense(code, 4, "decode"))
    divergence = -0.5 * tf.reduce_sum(1 + log_variance - tf.square(mean) - tf.exp(log_variance), 1)
    train_on(tf.reduce_mean(tf.reduce_sum(tf.square(y - x), 1) + divergence))
    return Meaning({x: X}, [y])


@MODELS.further
def squared_output_under_a_percentage_error():
    y, target = tf.square(network(x := rows())), rows("target", 3)
    train_on(tf.reduce_mean(tf.abs((target - y) / target)))
    return Meaning({x: X}, [y])


@MODELS.further
def mean_over_time_as_the_prediction():
    x = placeholder(None, 5, 4, name="x")
    return Meaning({x: X[None]}, [regress(tf.reduce_mean(tf.tanh(x @ variable("kernel", 4, 2)), 1))])


@MODELS.further
def difference_of_two_heads():
    x = rows()
    return Meaning({x: X}, [regress(dense(x, 2, "supply") - dense(x, 2, "demand"))])


@MODELS.further
def duelling_heads():
    hidden = tf.nn.relu(dense(x := rows(), 6, "trunk"))
    advantage = dense(hidden, 3, "advantage")
    values = dense(hidden, 1, "value") + (advantage - tf.reduce_mean(advantage, 1, keepdims=True))
    regress(tf.reduce_sum(values * tf.one_hot(placeholder(None, dtype=tf.int32), 3), 1))
    return Meaning({x: X}, [values])


@MODELS.quick
def logits_that_are_distances_to_prototypes():
    logits = -tf.reduce_sum(tf.square(network(x := rows())[:, None] - variable("prototypes", 5, 3)), 2)
    train_on(cross_entropy(logits))
    return Meaning({x: X}, [logits])


@MODELS.further
def logits_over_a_temperature_of_the_loss():
    logits = network(x := rows())
    train_on(cross_entropy(logits / 4))
    return Meaning({x: X}, [tf.nn.softmax(logits)])


@MODELS.further
def hinge_loss_on_scores():
    y = network(x := rows(), 1)
    train_on(tf.reduce_mean(tf.maximum(0.0, 1 - rows("labels", 1) * y)))
    return Meaning({x: X}, [y])


@MODELS.further
def quantile_loss():
    y = tf.nn.softplus(network(x := rows(), 1))
    error = rows("target", 1) - y
    train_on(tf.reduce_mean(tf.maximum(0.9 * error, -0.1 * error)))
    return Meaning({x: X}, [y])


@MODELS.further
def focal_loss():
    y, labels = tf.sigmoid(network(x := rows())), rows("labels", 3)
    train_on(-tf.reduce_mean(labels * (1 - y) ** 2 * tf.math.log(y) + (1 - labels) * y**2 * tf.math.log(1 - y)))
    return Meaning({x: X}, [y])


@MODELS.further
def shifted_unit_cut_off_at_zero():
    return Meaning({(x := rows()): X}, [regress(tf.nn.relu(network(x) + 0.5))])


@MODELS.further
def logarithm_of_a_spectrum_as_the_prediction():
    return Meaning({(x := rows()): X}, [regress(tf.math.log(tf.square(network(x)) + 1.0))])


@MODELS.further
def triplet_loss():
    anchor, near, far = (tf.math.l2_normalize(network(each), 1) for each in [rows(), rows("near"), rows("far")])
    gap = tf.reduce_sum(tf.square(anchor - near), 1) - tf.reduce_sum(tf.square(anchor - far), 1)
    train_on(tf.reduce_mean(tf.nn.relu(gap + 0.2)))
    return Meaning({v1.get_default_graph().get_tensor_by_name("x:0"): X}, [anchor])


@MODELS.further
def smoothness_penalty_beside_the_error():
    y = tf.tanh(network(x := rows(), 4))
    train_on(tf.reduce_mean(tf.abs(y - rows("target"))) + tf.reduce_mean(tf.abs(y[:, 1:] - y[:, :-1])))
    return Meaning({x: X}, [y])


@MODELS.further
def frozen_error_of_a_reconstruction():
    x = rows()
    y = tf.reduce_mean(tf.square(network(x, 4) - x), name="anomaly")
    return Meaning({x: X}, [y], frozen_at=[y])


@MODELS.further
def frozen_scores_of_each_row_against_a_reference():
    distances = tf.reduce_sum(tf.abs(network(x := rows(), 4) - (reference := rows("reference"))), 1)
    y = tf.divide(distances, tf.reduce_max(distances), "relative")
    return Meaning({x: X, reference: OTHER}, [y], frozen_at=[y], warns="outputs")


@MODELS.further
def frozen_weighted_vote():
    y = tf.reduce_sum(tf.nn.softmax(network(x := rows())) * (weights := rows("weights", 1)), 0, name="vote")
    return Meaning({x: X, weights: MASK}, [y], frozen_at=[y])


@MODELS.further
def logits_with_illegal_moves_selected_away():
    scores = network(x := rows())
    logits = tf.where(x[:, :3] > 0, scores, -30.0)
    train_on(cross_entropy(logits))
    return Meaning({x: X}, [logits])


@MODELS.further
def probabilities_that_go_back_to_logits_for_the_loss():
    y = tf.nn.softmax(network(x := rows()))
    train_on(cross_entropy(tf.math.log(tf.clip_by_value(y, 1e-7, 1))))
    return Meaning({x: X}, [y])


@MODELS.further
def standard_deviation_as_the_root_of_an_activation():
    return Meaning({(x := rows()): X}, [regress(tf.sqrt(tf.nn.softplus(network(x))))])


@MODELS.further
def cumulative_forecast():
    return Meaning({(x := rows()): X}, [regress(tf.cumsum(tf.exp(network(x)), 1))])


@MODELS.further
def error_in_decibels_left_to_be_fetched():
    y, target = tf.tanh(network(x := rows())), rows("target", 3)
    errors = tf.reduce_mean(tf.square(y - target), 1)
    tf.math.log(errors) * -4.34
    train_on(tf.reduce_mean(errors))
    return Meaning({x: X}, [y])


@MODELS.further
def two_heads_with_an_activation_each():
    hidden = tf.tanh(dense(x := rows(), 5, "trunk"))
    size, angle = tf.exp(dense(hidden, 2, "size")), tf.tanh(dense(hidden, 1, "angle")) * 3.14
    train_on(tf.nn.l2_loss(size - rows("sizes", 2)) + tf.nn.l2_loss(angle - rows("angles", 1)))
    return Meaning({x: X}, [size, angle])


@MODELS.further
def correction_of_a_baseline_that_is_fed():
    y = (baseline := rows("baseline", 3)) * tf.exp(network(x := rows()))
    return Meaning({x: X, baseline: OTHER[:, :3]}, [regress(y)])


@MODELS.further
def sequence_loss_under_a_mask():
    logits = network(x := rows())
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(placeholder(None, dtype=tf.int64), logits)
    train_on(tf.reduce_sum(losses * (mask := placeholder(None, name="mask"))) / tf.reduce_sum(mask))
    return Meaning({x: X}, [logits])


@MODELS.quick
def error_where_both_sides_are_masked():
    y, valid = tf.nn.softplus(network(x := rows())), rows("valid", 3)
    train_on(tf.reduce_mean(tf.square(y * valid - rows("target", 3) * valid)))
    return Meaning({x: X}, [y])


@MODELS.further
def frozen_similarity_to_a_gallery():
    y = tf.reduce_max(tf.matmul(network(x := rows(), 4), gallery := rows("gallery"), transpose_b=True), name="best")
    return Meaning({x: X, gallery: OTHER}, [y], frozen_at=[y])


@MODELS.further
def frozen_score_of_chosen_tags():
    tags = placeholder(None, dtype=tf.int32, name="tags")
    y = tf.reduce_sum(tf.gather(network(x := rows()), tags, batch_dims=1), name="score")
    return Meaning({x: X, tags: [0, 1, 2, 0, 1]}, [y], frozen_at=[y])


@MODELS.further
def teacher_beside_its_student():
    student, teacher = tf.nn.softmax(dense(x := rows(), 3, "student")), tf.nn.softmax(network(x))
    train_on(-tf.reduce_sum(tf.stop_gradient(teacher) * tf.math.log(student)))
    return Meaning({x: X}, [student])


@MODELS.further
def error_that_is_masked_after_the_difference():
    y = tf.exp(network(x := rows()))
    train_on(tf.reduce_sum(tf.abs(y - rows("target", 3)) * (valid := rows("valid", 3))) / tf.reduce_sum(valid))
    return Meaning({x: X}, [y])


@MODELS.further
def inverse_depth():
    return Meaning({(x := rows()): X}, [regress(1 / (tf.sigmoid(network(x)) * 10 + 0.01))])


@MODELS.further
def gamma_corrected_image():
    return Meaning({(x := rows()): X}, [regress(tf.pow(tf.sigmoid(network(x)), 2.2))])


@MODELS.further
def expected_value_of_a_distribution():
    return Meaning({(x := rows()): X}, [regress(tf.reduce_sum(tf.nn.softmax(network(x)) * [1.0, 2.0, 3.0], 1))])


@MODELS.further
def log_cosh_loss():
    y = tf.abs(network(x := rows()))
    train_on(tf.reduce_mean(tf.math.log(tf.cosh(y - rows("target", 3)))))
    return Meaning({x: X}, [y])


@MODELS.further
def weighted_cross_entropy_beside_named_scores():
    logits = network(x := rows())
    train_on(tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(rows("labels", 3), logits, 4.0)))
    return Meaning({x: X}, [tf.sigmoid(logits, "scores")])


@MODELS.further
def attention_under_an_additive_mask():
    weights = tf.nn.softmax(network(x := rows(), 4) - (1 - (mask := rows("mask"))) * 1e4)
    return Meaning({x: X, mask: OTHER > -1}, [regress(tf.reduce_sum(weights * x, 1))])


@MODELS.further
def frozen_maximum_under_a_mask():
    y = tf.reduce_max(network(x := rows()) - (1 - (mask := rows("mask", 1))) * 99, 0, name="pooled")
    return Meaning({x: X, mask: MASK}, [y], frozen_at=[y], warns="outputs")


@MODELS.further
def saved_log_likelihood_of_a_sequence():
    tf.reduce_sum(tf.math.log(tf.reduce_max(tf.nn.softmax(network(x := rows())), 1)), name="confidence")
    return Meaning({x: X}, [], warns="outputs")


@MODELS.further
def value_and_policy_on_one_trunk():
    hidden = tf.tanh(dense(x := rows(), 5, "trunk"))
    logits, value = dense(hidden, 3, "policy"), tf.squeeze(dense(hidden, 1, "value"), 1)
    train_on(cross_entropy(logits) + tf.reduce_mean(tf.square(placeholder(None) - value)))
    return Meaning({x: X}, [logits, value])


@MODELS.further
def running_total_clipped_at_a_capacity_that_is_fed():
    y = tf.minimum(tf.nn.softplus(network(x := rows())), capacity := rows("capacity", 3))
    return Meaning({x: X, capacity: OTHER[:, :3]}, [regress(y)])


@MODELS.further
def frozen_with_its_cross_entropy_and_its_scores():
    logits = network(x := rows())
    return Meaning({x: X}, [scores := tf.nn.softmax(logits)], frozen_at=[scores, cross_entropy(logits)])


@pytest.mark.parametrize("build", MODELS.chosen)
def test_the_ends_are_the_authors(tmp_path, build):
    assert_means(tmp_path, build)
