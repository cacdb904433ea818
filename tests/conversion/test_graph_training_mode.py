"""Graphs in which something only looks like a training switch, dropout or batch normalisation, and their opposites."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.conversion.graphs import (
    batch_norm,
    dense,
    frozen,
    initialise,
    network,
    new_graph,
    placeholder,
    save_checkpoint,
    v1,
    variable,
)
from tests.conversion.meaning import Meaning, Models, assert_means, assert_warns
from tests.support import assert_close, convert, noise

X = noise(6, 4) * 2 + 1
MODELS = Models()


def rows():
    return placeholder(None, 4, name="x")


def flag(name, default=None):
    return placeholder(dtype=tf.bool, name=name) if default is None else v1.placeholder_with_default(default, [], name)


def either(condition, first, second):
    return tf.identity(tf.cond(condition, first, second), "y")


def uniform_like(x):
    return tf.random.uniform(tf.shape(x))


def average(name, size, value):
    total = v1.get_variable(name, initializer=tf.zeros(size), trainable=False)
    return total, v1.assign(total, 0.5 * total + 0.5 * value)


@MODELS.quick
def flag_with_train_inside_a_word():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("restrain", True), lambda: tf.tanh(y), lambda: y)])


@MODELS.further
def flag_with_train_among_other_words():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("use_training_statistics", True), lambda: y - 3, lambda: y)])


@MODELS.further
def flag_with_test_inside_a_word():
    y, latest = network(x := rows()), flag("latest")
    return Meaning({x: X, latest: False}, [either(latest, lambda: y * 2, lambda: y)])


@MODELS.quick
def flag_without_a_shape():
    y, mirror = network(x := rows()), v1.placeholder(tf.bool, name="mirror")
    return Meaning({x: X, mirror: True}, [either(mirror, lambda: y[:, ::-1], lambda: y)])


@MODELS.further
def flag_that_centres_on_the_batch():
    y, centre = network(x := rows()), flag("centre")
    return Meaning({x: X, centre: True}, [either(centre, lambda: y - tf.reduce_mean(y, 0), lambda: y)])


@MODELS.quick
def flag_that_averages_two_views_at_inference():
    first, second, training = network(x := rows()), network(x[:, ::-1]), flag("is_training")
    y = either(training, lambda: first, lambda: tf.reduce_mean(tf.stack([first, second]), 0))
    return Meaning({x: X}, [y], {training: False}, "constants")


@MODELS.further
def flag_that_turns_layer_norm_on():
    y, normalise = network(x := rows()), flag("normalise")

    def normalised():
        mean, variance = tf.nn.moments(y, [1], keepdims=True)
        return (y - mean) * tf.math.rsqrt(variance + 1e-3)

    return Meaning({x: X, normalise: True}, [either(normalise, normalised, lambda: y)])


@MODELS.quick
def flag_between_two_models_of_which_one_has_dropout():
    small, large, use_large = dense(x := rows(), 3, "small"), variable("large", 4, 3), flag("use_large")
    y = either(use_large, lambda: tf.nn.dropout(x, 0.5) @ large, lambda: small)
    return Meaning({x: X}, [y], {use_large: False}, "constants")


@MODELS.further
def flag_that_samples():
    y, explore = network(x := rows()), flag("explore")
    noisy = either(explore, lambda: y + tf.random.normal(tf.shape(y)), lambda: y)
    return Meaning({x: X}, [noisy], {explore: False}, "constants")


@MODELS.further
def classical_dropout_that_scales_at_inference():
    hidden, training = dense(x := rows(), 3, "hidden"), flag("phase")
    y = either(training, lambda: hidden * tf.cast(uniform_like(hidden) < 0.8, tf.float32), lambda: hidden * 0.8)
    return Meaning({x: X}, [y], {training: False}, "constants")


@MODELS.further
def number_that_chooses_a_branch():
    y, task = network(x := rows()), placeholder(dtype=tf.int32, name="task")
    return Meaning({x: X, task: 2}, [either(task > 1, lambda: tf.tanh(y), lambda: y)])


@MODELS.further
def mask_after_a_scale():
    x, level = rows(), placeholder(name="corruption")
    y = network(x / 255 * tf.cast(uniform_like(x) >= level, tf.float32))
    return Meaning({x: X}, [y], {level: 0})


@MODELS.quick
def mask_after_a_scale_with_a_strict_comparison():
    x, level = rows(), placeholder(name="corruption")
    y = network(tf.where(uniform_like(x) > level, x * 3, 0.0))
    return Meaning({x: X}, [y], {level: 0})


@MODELS.quick
def dropout_after_a_scale_that_equals_its_own():
    x = rows()
    y = tf.identity(tf.nn.dropout(dense(x, 3, "layer") * 2, 0.5), "y")
    return Meaning({x: X}, [y], stand_in=lambda: dense(x, 3, "layer") * 2)


@MODELS.further
def dropout_before_a_scale_that_equals_its_own():
    x = rows()
    y = tf.identity(tf.nn.dropout(dense(x, 3, "layer"), 0.5) * 2, "y")
    return Meaning({x: X}, [y], stand_in=lambda: dense(x, 3, "layer") * 2)


@MODELS.further
def dropout_scaled_after_its_mask():
    hidden = dense(x := rows(), 3, "layer")
    y = tf.identity(hidden * tf.floor(0.75 + uniform_like(hidden)) / 0.75, "y")
    return Meaning({x: X}, [y], stand_in=lambda: hidden)


@MODELS.further
def dropout_of_whole_examples():
    hidden = dense(x := rows(), 4, "layer")
    y = tf.identity(x + hidden / 0.9 * tf.floor(0.9 + tf.random.uniform([tf.shape(x)[0], 1])), "y")
    return Meaning({x: X}, [y], stand_in=lambda: x + hidden)


@MODELS.further
def keep_probability_that_also_scales_the_result():
    keep = placeholder(name="keep")
    y = tf.identity(tf.nn.dropout(network(x := rows()), 1 - keep) * keep, "y")
    return Meaning({x: X}, [y], {keep: 1}, "constants")


@MODELS.further
def mean_of_the_batch_that_is_only_tracked():
    hidden = dense(x := rows(), 3, "layer")
    mean = tf.reduce_mean(hidden, 0)
    y = tf.identity(tf.concat([hidden, tf.zeros_like(hidden) + tf.tanh(mean)], 1), "y")
    return Meaning({x: X}, [y], training=(average("seen", 3, mean)[1], {x: X + 5}))


@MODELS.quick
def batch_statistics_beside_averages_of_another_tensor():
    hidden = dense(x := rows(), 4, "layer")
    y = tf.identity(tf.nn.batch_normalization(hidden, *tf.nn.moments(hidden, [0]), None, None, 1e-3), "y")
    updates = [average(name, 4, value)[1] for name, value in zip("mv", tf.nn.moments(x, [0]), strict=True)]
    return Meaning({x: X}, [y], warns="inference_mode", training=(updates, {x: X + 5}))


@MODELS.further
def batch_statistics_that_are_summed_and_not_averaged():
    moments = tf.nn.moments(hidden := dense(x := rows(), 3, "layer"), [0])
    y = tf.identity(tf.nn.batch_normalization(hidden, *moments, None, None, 1e-3), "y")
    sums = [v1.get_variable(name, initializer=tf.zeros(3)) for name in "mv"]
    updates = [v1.assign(total, total + value) for total, value in zip(sums, moments, strict=True)]
    return Meaning({x: X}, [y], warns="inference_mode", training=(updates, {x: X + 5}))


@MODELS.further
def instance_norm_whose_statistics_are_tracked():
    x = placeholder(None, 5, 3, name="x")
    moments = tf.nn.moments(scaled := x * variable("gain", 3), [1], keepdims=True)
    y = tf.identity(tf.nn.batch_normalization(scaled, *moments, None, None, 1e-3), "y")
    updates = [average(name, 3, tf.reduce_mean(value, [0, 1]))[1] for name, value in zip("mv", moments, strict=True)]
    return Meaning({x: noise(2, 5, 3)}, [y], training=(updates, {x: noise(2, 5, 3) + 5}))


@MODELS.quick
def layer_norm_by_the_fused_operator():
    hidden = dense(x := rows(), 3, "layer")
    size = tf.shape(hidden)[0]
    folded = tf.reshape(hidden, [1, size, 3, 1])
    y = v1.nn.fused_batch_norm(folded, tf.ones([size]), tf.zeros([size]), data_format="NCHW")[0]
    return Meaning({x: X}, [tf.reshape(y, [-1, 3], "y")])


@MODELS.further
def layer_norm_over_a_stack():
    stack = tf.stack([dense(x := rows(), 3, "first"), dense(x, 3, "second"), dense(x, 3, "third")])
    y = tf.nn.batch_normalization(stack, *tf.nn.moments(stack, [0]), None, None, 1e-3)
    return Meaning({x: X}, [tf.identity(y[0], "y")])


@MODELS.quick
def buffer_that_is_filled_beside_the_output():
    x, past = placeholder(1, 4, name="x"), variable("past", 2, 4)
    y = tf.tanh(dense(tf.reshape(tf.concat([past, x], 0), [1, 12]), 3, "layer"))
    v1.assign(past, tf.concat([past[1:], x], 0))
    return Meaning({x: X[:1]}, [y], warns="inference_mode")


@MODELS.further
def batch_norm_trained_in_a_second_copy():
    y, infer = batch_norm(hidden := dense(x := rows(), 3, "layer"), True)
    v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.square(y - placeholder(None, 3))))
    return Meaning({x: X}, [tf.identity(infer(hidden), "y")], training=(v1.get_collection("update_ops"), {x: X + 5}))


@MODELS.further
def flag_whose_default_is_its_meaning_beside_a_training_flag():
    y, training = network(x := rows()), flag("is_training", True)
    y = tf.cond(flag("clip", True), lambda: tf.tanh(y), lambda: y)
    return Meaning({x: X}, [either(training, lambda: tf.nn.dropout(y, 0.5), lambda: y)], {training: False})


@MODELS.quick
def dropout_under_two_flags_at_once():
    y, training, wanted = network(x := rows()), flag("a"), flag("b")
    y = either(training & wanted, lambda: tf.nn.dropout(y, 0.5), lambda: y)
    return Meaning({x: X}, [y], {training: False, wanted: False})


@MODELS.further
def flag_with_dropout_on_one_side_and_another_activation_on_the_other():
    y, smooth = network(x := rows()), flag("smooth")
    y = either(smooth, lambda: tf.nn.dropout(tf.tanh(y), 0.5), lambda: tf.nn.relu(y))
    return Meaning({x: X}, [y], {smooth: False}, "constants")


@MODELS.further
def flag_between_a_sample_and_the_mean_that_defaults_to_the_mean():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("sample", False), lambda: y + tf.random.normal(tf.shape(y)), lambda: y)])


@MODELS.further
def flag_between_instance_statistics_and_none():
    x, normalise = placeholder(None, 5, 3, name="x"), flag("normalise")
    y = x * variable("gain", 3)
    y = either(
        normalise,
        lambda: tf.nn.batch_normalization(y, *tf.nn.moments(y, [1], keepdims=True), None, None, 1e-3),
        lambda: y,
    )
    return Meaning({x: noise(2, 5, 3), normalise: True}, [y])


@MODELS.further
def flag_between_the_signals_statistics_and_stored_ones():
    x, adapt, stored = rows(), flag("adapt"), (variable("mean", 4), tf.abs(variable("variance", 4)))
    own = tf.nn.moments(x, [0])
    y = either(
        adapt, *(lambda each=each: tf.nn.batch_normalization(x, *each, None, None, 1e-3) for each in (own, stored))
    )
    return Meaning({x: X}, [y], {adapt: False})


@MODELS.further
def temperature_that_turns_sampling_off_at_zero():
    y, heat = network(x := rows()), v1.placeholder_with_default(0.0, [], "heat")
    return Meaning({x: X}, [either(heat > 0, lambda: y + heat * tf.random.normal(tf.shape(y)), lambda: y)])


@MODELS.further
def data_without_a_shape_that_chooses_by_its_own_sign():
    x = v1.placeholder(tf.float32, name="x")
    y = tf.where(x > 0, x, 0.1 * x) + tf.reduce_sum(tf.raw_ops.MatMul(a=x, b=variable("kernel", 4, 2)), [0, 1])
    return Meaning({x: X}, [tf.identity(y, "y")])


@MODELS.further
def threshold_with_a_default():
    y = network(x := rows())
    return Meaning({x: X}, [tf.identity(y * tf.cast(y >= v1.placeholder_with_default(0.3, []), tf.float32), "y")])


@MODELS.further
def dropout_of_weights():
    x, kernel = rows(), variable("kernel", 4, 3)
    return Meaning({x: X}, [tf.matmul(x, tf.nn.dropout(kernel * 3, 0.2), name="y")], stand_in=lambda: x @ kernel * 3)


@MODELS.further
def two_dropouts_with_one_mask():
    hidden = dense(x := rows(), 3, "layer")
    mask = tf.floor(0.5 + uniform_like(hidden)) / 0.5
    return Meaning({x: X}, [tf.add(hidden * mask, tf.tanh(hidden) * mask)], stand_in=lambda: hidden + tf.tanh(hidden))


@MODELS.further
def rate_that_is_a_parameter_of_the_model_and_of_no_dropout():
    y, rate = network(x := rows()), placeholder(name="keep_prob")
    return Meaning({x: X, rate: 0.3}, [tf.identity(y * rate, "y")])


@MODELS.further
def mean_only_normalisation_with_its_average():
    hidden = dense(x := rows(), 3, "layer")
    kept, update = average("mean", 3, mean := tf.reduce_mean(hidden, 0))
    y = tf.subtract(hidden, mean, "y")
    return Meaning({x: X}, [y], training=(update, {x: X + 5}), stand_in=lambda: hidden - kept)


@MODELS.further
def running_mean_that_the_output_subtracts():
    x, level = placeholder(1, 4, name="x"), variable("level", 4)
    v1.assign_add(level, 0.1 * (tf.reduce_mean(x, 0) - level))
    return Meaning({x: X[:1]}, [tf.tanh(dense(x - level, 3, "layer"))], warns="inference_mode")


@MODELS.further
def weights_that_are_loaded_through_placeholders():
    y = network(x := rows())
    for weight in v1.trainable_variables():
        v1.assign(weight, v1.placeholder(tf.float32, weight.shape))
    return Meaning({x: X}, [y])


@MODELS.quick
def keras_layers_under_one_flag():
    x, training = placeholder(None, 3, 3, 2, name="x"), flag("phase", True)
    layers = [tf_keras.layers.BatchNormalization(), tf_keras.layers.SpatialDropout2D(0.5)]
    hidden = layers[1](layers[0](x, training=training), training=training)
    return Meaning({x: noise(2, 3, 3, 2)}, [tf.identity(hidden, "y")], {training: False})


@MODELS.further
def gaussian_dropout_under_a_flag():
    y, training = network(x := rows()), flag("is_training")
    y = either(training, lambda: y * tf.random.normal(tf.shape(y), 1.0, 0.3), lambda: y)
    return Meaning({x: X}, [y], {training: False}, "constants")


@MODELS.further
def flag_that_centres_and_scales_by_the_batch():
    y, whiten = network(x := rows()), flag("whiten")
    y = either(whiten, lambda: tf.nn.batch_normalization(y, *tf.nn.moments(y, [0]), None, None, 1e-3), lambda: y)
    return Meaning({x: X, whiten: True}, [y], warns="inference_mode")


@MODELS.further
def dropout_inside_a_loop():
    x, kernel, keep = rows(), variable("kernel", 4, 4), placeholder(name="keep")
    y = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.nn.dropout(tf.tanh(h @ kernel), 1 - keep)), (0, x))
    return Meaning({x: X}, [tf.identity(y[1], "y")], {keep: 1})


@MODELS.further
def zoneout_that_is_switched_off_by_its_rate():
    hidden, rate = dense(x := rows(), 4, "layer"), placeholder(name="rate")
    y = tf.add(x, (hidden - x) * tf.floor(1 - rate + uniform_like(x)), "y")
    return Meaning({x: X}, [y], {rate: 0})


@MODELS.further
def dropout_whose_rate_is_in_per_cent():
    rate = placeholder(name="rate")
    return Meaning({(x := rows()): X}, [tf.identity(tf.nn.dropout(network(x), rate / 100), "y")], {rate: 0})


@MODELS.further
def flag_called_training_that_defaults_to_inference():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("training", False), lambda: y, lambda: tf.nn.softmax(y))])


@MODELS.further
def flag_called_training_that_defaults_to_training():
    y, training = network(x := rows()), flag("training", True)
    return Meaning({x: X}, [either(training, lambda: y, lambda: tf.nn.softmax(y))], {training: False}, "constants")


@pytest.mark.parametrize("build", MODELS.chosen)
def test_only_what_serves_training_is_changed(tmp_path, build):
    assert_means(tmp_path, build)


def test_a_mask_that_nothing_makes_up_for_is_not_dropout(tmp_path):
    path = frozen(tmp_path, lambda x: x * 3 * tf.cast(uniform_like(x) >= 0.2, tf.float32), None, 4)
    result = convert(path, validation={"required": False})
    assert result.report.validation.verdict != "passed"
    assert set(np.unique(result.only_output(np.ones((99, 4), np.float32)))) == {0, 3}


def test_inference_mode_false_keeps_dropout(tmp_path):
    path = frozen(tmp_path, lambda x: tf.nn.dropout(x, 0.5), None, 4)
    result = convert(path, inference_mode=False, validation={"required": False})
    assert set(np.unique(result.only_output(np.ones((99, 4), np.float32)))) == {0, 2}


@pytest.mark.parametrize("mode", [True, False])
def test_inference_mode_chooses_the_statistics_of_a_checkpoint(tmp_path, mode):
    with new_graph() as session:
        y, infer = batch_norm(dense(x := rows(), 3, "layer"), True)
        tf.identity(y, "y")
        initialise(session)
        session.run(v1.get_collection("update_ops"), {x: X + 5})
        upload, expected = save_checkpoint(session, tmp_path), session.run(infer() if mode else y, {x: X})

    result = convert(upload, inference_mode=mode).passed()

    assert_warns(result, None)
    assert_close(result.only_output(X), expected, 1e-4)


def test_the_warning_about_batch_statistics_says_what_keeping_dropout_needs(tmp_path):
    def build(x):
        return tf.nn.dropout(tf.nn.batch_normalization(x, *tf.nn.moments(x, [0]), None, None, 1e-3), 0.5)

    path = frozen(tmp_path, build, None, 4)

    assert_warns(convert(path).passed(), "validation.required")
    assert convert(path, inference_mode=False, validation={"required": False}).error is None


def test_inference_mode_says_whether_an_update_beside_the_output_is_state(tmp_path):
    with new_graph() as session:
        buffer_that_is_filled_beside_the_output()
        upload = save_checkpoint(session, tmp_path)

    assert_warns(convert(upload, inference_mode=True, dynamic_batch=False).passed(), None)
    (pair,) = convert(upload, inference_mode=False, dynamic_batch=False).passed().report.state
    assert pair.input == "state.past"
