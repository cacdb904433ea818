"""A switch set wrongly is wrong on both sides of the validation, so each is tested against the known inference form."""

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import (
    batch_norm,
    constant,
    conv,
    cross_entropy,
    dense,
    initialise,
    network,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    train_on,
    v1,
)
from tests.support import assert_close, convert, noise

X = noise(6, 4)
both_styles = pytest.mark.parametrize("modern", [False, True], ids=["tf1-style", "tf2-style"])


def oldest_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def later_dropout(x, rate):
    return x * (1 / (1 - rate)) * tf.cast(tf.random.uniform(tf.shape(x)) >= rate, x.dtype)


def flag():
    return v1.placeholder(tf.bool)


def when(condition, change):
    return lambda x: tf.cond(condition(), lambda: change(x), lambda: x)


DROPOUTS = {
    "keep probability": lambda x: oldest_dropout(x, v1.placeholder(tf.float32)),
    "drop rate": lambda x: later_dropout(x, placeholder()),
    "drop rate called keep_prob": lambda x: oldest_dropout(x, 1 - placeholder(name="keep_prob")),
    "keep probability called rate": lambda x: tf.nn.dropout(x, 1 - placeholder(name="rate")),
    "default is the training value": lambda x: oldest_dropout(x, v1.placeholder_with_default(0.5, [])),
    "wired in, oldest": lambda x: oldest_dropout(x, 0.5),
    "wired in, later": lambda x: later_dropout(x, 0.25),
    "wired in, newest": lambda x: tf.nn.dropout(x, 0.25),
    "one of a vector of rates": lambda x: oldest_dropout(x, placeholder(3)[1]),
    "training flag": when(flag, lambda x: tf.nn.dropout(x, 0.5)),
    "flag and amount": lambda x: when(flag, lambda x, keep=placeholder(): oldest_dropout(x, keep))(x),  # noqa: B008
    "flag that means testing, called training": when(
        lambda: ~v1.placeholder(tf.bool, name="training"), lambda x: later_dropout(x, 0.5)
    ),
    "flag that defaults to training": when(
        lambda: v1.placeholder_with_default(True, []), lambda x: oldest_dropout(x, 0.5)
    ),
    "flag in a variable": when(
        lambda: v1.get_variable("phase", initializer=True, trainable=False), lambda x: oldest_dropout(x, 0.5)
    ),
    "integer flag": when(lambda: tf.equal(placeholder(dtype=tf.int32), 0), lambda x: oldest_dropout(x, 0.5)),
    "flag that picks the amount": lambda x: oldest_dropout(x, tf.cond(flag(), lambda: 1.0, lambda: 0.5)),
    "flag times the amount": lambda x: later_dropout(x, 0.5 * tf.cast(flag(), tf.float32)),
    "flag in a select": lambda x: v1.where(placeholder(dtype=tf.bool), x + tf.random.normal(tf.shape(x)), x),
    "flag in a newer select": lambda x: tf.where(placeholder(dtype=tf.bool), x + tf.random.normal(tf.shape(x)), x),
    "noise": when(flag, lambda x: x + tf.random.normal(tf.shape(x))),
    "nested flags": lambda x: (lambda inner: when(flag, when(lambda: inner, lambda x: oldest_dropout(x, 0.5)))(x))(
        flag()
    ),
}


@both_styles
@pytest.mark.parametrize("between", DROPOUTS.values(), ids=DROPOUTS)
def test_whatever_controls_dropout_it_ends_up_off(tmp_path, between, modern):
    with new_graph(modern) as session:
        x = placeholder(None, 4, name="x")
        logits = network(x, between=between)
        tf.nn.softmax(logits, name="scores")
        train_on(cross_entropy(logits))
        upload = save_checkpoint(session, tmp_path)
        expected = session.run(tf.nn.softmax(network(x)), {x: X})

    result = convert(upload).passed()

    assert (result.names("inputs"), result.names("outputs")) == (["x:0"], ["scores:0"])
    assert not {"If", "Where", "RandomUniform", "RandomUniformLike"} & set(result.operators)
    assert_close(result.only_output(X), expected)


def test_bypassed_dropout_is_listed_as_a_change_to_the_reference(tmp_path):
    with new_graph() as session:
        path = save_frozen(session, tmp_path, tf.identity(oldest_dropout(placeholder(None, 4), 0.5), "y"))

    result = convert(path).passed()

    assert result.report.validation.reference_changes == ["Removed dropout at mul."]
    assert_close(result.only_output(X), X)


def normalised(session, tmp_path, training, steps=3, **style):
    """A checkpoint whose moving statistics were updated `steps` times, an input, and its result at inference."""
    images, x = noise(6, 5, 5, 2) * 3 + 1, placeholder(None, 5, 5, 2, name="x")
    y, infer = batch_norm(conv(x, 3, "conv"), training, **style)
    tf.identity(y, "y")
    train_on(tf.reduce_mean(tf.square(y - placeholder(None, 5, 5, 3))))
    initialise(session)
    for _ in range(steps):
        session.run([y, v1.get_collection("update_ops")], {x: images} | ({} if training is True else {training: True}))
    return save_checkpoint(session, tmp_path), images, session.run(infer() if steps else y, {x: images})


@both_styles
@pytest.mark.parametrize("fused", [False, True])
def test_a_flag_is_set_so_that_batch_norm_uses_its_moving_statistics(tmp_path, fused, modern):
    with new_graph(modern) as session:
        upload, images, expected = normalised(session, tmp_path, flag(), fused=fused, update="in place")

    result = convert(upload, outputs="y").passed()

    assert "at False" in result.said
    assert result.report.validation.reference_changes == []
    assert_close(result.only_output(images[:2]), expected[:2], 1e-4)


@both_styles
@pytest.mark.parametrize("update", ["collection", "debiased", "in place"])
@pytest.mark.parametrize("fused", [False, True])
def test_batch_norm_built_only_for_training_uses_its_trained_moving_statistics(tmp_path, fused, update, modern):
    with new_graph(modern) as session:
        upload, images, expected = normalised(session, tmp_path, True, fused=fused, update=update)

    result = convert(upload).passed()

    assert "moving statistics" in result.report.validation.reference_changes[0]
    assert_close(result.run(images[:2])["y:0"], expected[:2], 1e-4)


@pytest.mark.parametrize("update", ["collection", "in place"])
@pytest.mark.parametrize("fused", [False, True])
def test_batch_norm_whose_statistics_were_never_trained_stays_with_a_warning(tmp_path, fused, update):
    with new_graph() as session:
        upload, images, expected = normalised(session, tmp_path, True, steps=0, fused=fused, update=update)

    result = convert(upload).passed()

    assert "no trained moving statistics" in result.report.warnings[0]
    assert_close(result.run(images)["y:0"], expected, 1e-4)


def test_a_graph_frozen_with_its_updates_still_in_it_converts(tmp_path):
    with new_graph() as session:
        x = placeholder(None, 4, name="x")
        y, infer = batch_norm(dense(x, 3, "dense"), flag(), update="in place")
        path, expected = save_frozen(session, tmp_path, tf.identity(y, "y")), session.run(infer(), {x: X})

    assert_close(convert(path).passed().only_output(X), expected)


@pytest.fixture
def two_ways(tmp_path):
    def save(name):
        with new_graph() as session:
            x = placeholder(None, 4, name="x") @ tf.eye(4)
            y = tf.cond(placeholder(dtype=tf.bool, name=name), lambda: x * 2, lambda: x * 3)
            return save_frozen(session, tmp_path, tf.identity(y, "y"))

    return save


def test_a_flag_that_is_not_understood_stays_an_input_until_it_is_fixed(two_ways):
    path = two_ways("mode")

    result = convert(path).passed()

    assert "Kept mode:0 as input" in result.said
    for value, factor in ((True, 2), (False, 3)):
        assert_close(result.only_output(**{"x:0": X, "mode:0": np.array(value)}), X * factor)
        assert_close(convert(path, constants={"mode": value}).passed().only_output(X), X * factor)


@pytest.mark.parametrize(("name", "factor"), [("is_training", 3), ("is_test", 2)])
def test_a_name_is_the_last_hint_and_comes_with_a_warning(two_ways, name, factor):
    result = convert(two_ways(name)).passed()
    assert "its name suggests" in result.report.warnings[0]
    assert_close(result.only_output(X), X * factor)


def test_a_setting_is_an_input_until_it_is_fixed(tmp_path):
    with new_graph() as session:
        y = placeholder(None, 4, name="x") @ constant(4, 2) / placeholder(name="temperature")
        path, weights = save_frozen(session, tmp_path, y), session.run(constant(4, 2))

    assert convert(path).passed().names("inputs") == ["x:0", "temperature:0"]
    for typed in (2.5, "2.5"):
        assert_close(convert(path, constants={"temperature": typed}).passed().only_output(X), X @ weights / 2.5)
    convert(path, constants={"temperature": "hot"}).failed("invalid_options", "temperature")
    convert(path, constants={"temperature": [1, 2]}).failed("invalid_options", "temperature")
