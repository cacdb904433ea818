"""Graphs in which something only looks like a training switch, dropout or batch normalisation, and their opposites."""

import numpy as np
import pytest
import tensorflow as tf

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
from tests.conversion.meaning import Meaning, assert_means, assert_warns
from tests.support import assert_close, convert, noise

X = noise(6, 4) * 2 + 1
MODELS = []


def model(build):
    MODELS.append(build)
    return build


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


@model
def flag_with_train_inside_a_word():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("restrain", True), lambda: tf.tanh(y), lambda: y)])


@model
def flag_with_train_among_other_words():
    y = network(x := rows())
    return Meaning({x: X}, [either(flag("use_training_statistics", True), lambda: y - 3, lambda: y)])


@model
def flag_with_test_inside_a_word():
    y, latest = network(x := rows()), flag("latest")
    return Meaning({x: X, latest: False}, [either(latest, lambda: y * 2, lambda: y)])


@model
def flag_without_a_shape():
    y, mirror = network(x := rows()), v1.placeholder(tf.bool, name="mirror")
    return Meaning({x: X, mirror: True}, [either(mirror, lambda: y[:, ::-1], lambda: y)])


@model
def flag_that_centres_on_the_batch():
    y, centre = network(x := rows()), flag("centre")
    return Meaning({x: X, centre: True}, [either(centre, lambda: y - tf.reduce_mean(y, 0), lambda: y)])


@model
def flag_that_averages_two_views_at_inference():
    first, second, training = network(x := rows()), network(x[:, ::-1]), flag("is_training")
    y = either(training, lambda: first, lambda: tf.reduce_mean(tf.stack([first, second]), 0))
    return Meaning({x: X}, [y], {training: False}, "constants")


@model
def flag_that_turns_layer_norm_on():
    y, normalise = network(x := rows()), flag("normalise")

    def normalised():
        mean, variance = tf.nn.moments(y, [1], keepdims=True)
        return (y - mean) * tf.math.rsqrt(variance + 1e-3)

    return Meaning({x: X, normalise: True}, [either(normalise, normalised, lambda: y)])


@model
def flag_between_two_models_of_which_one_has_dropout():
    small, large, use_large = dense(x := rows(), 3, "small"), variable("large", 4, 3), flag("use_large")
    y = either(use_large, lambda: tf.nn.dropout(x, 0.5) @ large, lambda: small)
    return Meaning({x: X}, [y], {use_large: False}, "constants")


@model
def flag_that_samples():
    y, explore = network(x := rows()), flag("explore")
    noisy = either(explore, lambda: y + tf.random.normal(tf.shape(y)), lambda: y)
    return Meaning({x: X}, [noisy], {explore: False}, "constants")


@model
def classical_dropout_that_scales_at_inference():
    hidden, training = dense(x := rows(), 3, "hidden"), flag("phase")
    y = either(training, lambda: hidden * tf.cast(uniform_like(hidden) < 0.8, tf.float32), lambda: hidden * 0.8)
    return Meaning({x: X}, [y], {training: False}, "constants")


@model
def number_that_chooses_a_branch():
    y, task = network(x := rows()), placeholder(dtype=tf.int32, name="task")
    return Meaning({x: X, task: 2}, [either(task > 1, lambda: tf.tanh(y), lambda: y)])


@model
def mask_after_a_scale():
    x, level = rows(), placeholder(name="corruption")
    y = network(x / 255 * tf.cast(uniform_like(x) >= level, tf.float32))
    return Meaning({x: X}, [y], {level: 0})


@model
def mask_after_a_scale_with_a_strict_comparison():
    x, level = rows(), placeholder(name="corruption")
    y = network(tf.where(uniform_like(x) > level, x * 3, 0.0))
    return Meaning({x: X}, [y], {level: 0})


@model
def dropout_after_a_scale_that_equals_its_own():
    x = rows()
    y = tf.identity(tf.nn.dropout(dense(x, 3, "layer") * 2, 0.5), "y")
    return Meaning({x: X}, [y], stand_in=lambda: dense(x, 3, "layer") * 2)


@model
def dropout_before_a_scale_that_equals_its_own():
    x = rows()
    y = tf.identity(tf.nn.dropout(dense(x, 3, "layer"), 0.5) * 2, "y")
    return Meaning({x: X}, [y], stand_in=lambda: dense(x, 3, "layer") * 2)


@model
def dropout_scaled_after_its_mask():
    hidden = dense(x := rows(), 3, "layer")
    y = tf.identity(hidden * tf.floor(0.75 + uniform_like(hidden)) / 0.75, "y")
    return Meaning({x: X}, [y], stand_in=lambda: hidden)


@model
def dropout_of_whole_examples():
    hidden = dense(x := rows(), 4, "layer")
    y = tf.identity(x + hidden / 0.9 * tf.floor(0.9 + tf.random.uniform([tf.shape(x)[0], 1])), "y")
    return Meaning({x: X}, [y], stand_in=lambda: x + hidden)


@model
def keep_probability_that_also_scales_the_result():
    keep = placeholder(name="keep")
    y = tf.identity(tf.nn.dropout(network(x := rows()), 1 - keep) * keep, "y")
    return Meaning({x: X}, [y], {keep: 1}, "constants")


@model
def mean_of_the_batch_that_is_only_tracked():
    hidden = dense(x := rows(), 3, "layer")
    mean = tf.reduce_mean(hidden, 0)
    y = tf.identity(tf.concat([hidden, tf.zeros_like(hidden) + tf.tanh(mean)], 1), "y")
    return Meaning({x: X}, [y], training=(average("seen", 3, mean)[1], {x: X + 5}))


@model
def batch_statistics_beside_averages_of_another_tensor():
    hidden = dense(x := rows(), 4, "layer")
    y = tf.identity(tf.nn.batch_normalization(hidden, *tf.nn.moments(hidden, [0]), None, None, 1e-3), "y")
    updates = [average(name, 4, value)[1] for name, value in zip("mv", tf.nn.moments(x, [0]), strict=True)]
    return Meaning({x: X}, [y], warns="inference_mode", training=(updates, {x: X + 5}))


@model
def batch_statistics_that_are_summed_and_not_averaged():
    moments = tf.nn.moments(hidden := dense(x := rows(), 3, "layer"), [0])
    y = tf.identity(tf.nn.batch_normalization(hidden, *moments, None, None, 1e-3), "y")
    sums = [v1.get_variable(name, initializer=tf.zeros(3)) for name in "mv"]
    updates = [v1.assign(total, total + value) for total, value in zip(sums, moments, strict=True)]
    return Meaning({x: X}, [y], warns="inference_mode", training=(updates, {x: X + 5}))


@model
def instance_norm_whose_statistics_are_tracked():
    x = placeholder(None, 5, 3, name="x")
    moments = tf.nn.moments(scaled := x * variable("gain", 3), [1], keepdims=True)
    y = tf.identity(tf.nn.batch_normalization(scaled, *moments, None, None, 1e-3), "y")
    updates = [average(name, 3, tf.reduce_mean(value, [0, 1]))[1] for name, value in zip("mv", moments, strict=True)]
    return Meaning({x: noise(2, 5, 3)}, [y], training=(updates, {x: noise(2, 5, 3) + 5}))


@model
def layer_norm_by_the_fused_operator():
    hidden = dense(x := rows(), 3, "layer")
    size = tf.shape(hidden)[0]
    folded = tf.reshape(hidden, [1, size, 3, 1])
    y = v1.nn.fused_batch_norm(folded, tf.ones([size]), tf.zeros([size]), data_format="NCHW")[0]
    return Meaning({x: X}, [tf.reshape(y, [-1, 3], "y")])


@model
def layer_norm_over_a_stack():
    stack = tf.stack([dense(x := rows(), 3, "first"), dense(x, 3, "second"), dense(x, 3, "third")])
    y = tf.nn.batch_normalization(stack, *tf.nn.moments(stack, [0]), None, None, 1e-3)
    return Meaning({x: X}, [tf.identity(y[0], "y")])


@model
def buffer_that_is_filled_beside_the_output():
    x, past = placeholder(1, 4, name="x"), variable("past", 2, 4)
    y = tf.tanh(dense(tf.reshape(tf.concat([past, x], 0), [1, 12]), 3, "layer"))
    v1.assign(past, tf.concat([past[1:], x], 0))
    return Meaning({x: X[:1]}, [y], warns="inference_mode")


@model
def batch_norm_trained_in_a_second_copy():
    y, infer = batch_norm(hidden := dense(x := rows(), 3, "layer"), True)
    v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.square(y - placeholder(None, 3))))
    return Meaning({x: X}, [tf.identity(infer(hidden), "y")], training=(v1.get_collection("update_ops"), {x: X + 5}))


@pytest.mark.parametrize("build", MODELS)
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


def test_inference_mode_says_whether_an_update_beside_the_output_is_state(tmp_path):
    with new_graph() as session:
        buffer_that_is_filled_beside_the_output()
        upload = save_checkpoint(session, tmp_path)

    assert_warns(convert(upload, inference_mode=True, dynamic_batch=False).passed(), None)
    convert(upload, inference_mode=False).failed("unsupported_op", "stateful", "past")
