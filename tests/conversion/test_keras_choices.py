"""What a Keras upload leaves to be chosen: its weights, the mode of its layers, and where it is cut."""

import keras as keras3
import numpy as np
import pytest
import tf_keras

from tests.conversion.keras_files import both, saved, stated_version
from tests.support import assert_close, convert, noise

X, IMAGES = noise(3, 4), noise(3, 4, 4, 2) + 1


def dense(keras, units=2):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(units)])


@pytest.fixture
def upload(tmp_path):
    (tmp_path / "upload").mkdir()
    return tmp_path / "upload"


@pytest.mark.parametrize(
    ("keras", "whole", "beside"),
    [
        (keras3, "model.keras", "best.weights.h5"),
        (keras3, "model.h5", "best.weights.h5"),
        (tf_keras, "model.h5", "best.h5"),
        (tf_keras, "model.keras", "best.h5"),
        (tf_keras, "model.h5", "best.ckpt"),
    ],
)
def test_other_weights_beside_a_model_need_a_choice_and_each_choice_works(upload, keras, whole, beside):
    untrained, trained = dense(keras), dense(keras)
    untrained.save(upload / whole)
    trained.save_weights(str(upload / beside))

    suggested = convert(upload).failed("needs_options", beside).error.details["suggested_options"]

    for options, model in zip(suggested, (trained, untrained), strict=True):
        result = convert(upload, **options).passed()
        assert_close(result.only_output(X), model(X))
        assert (bool(result.report.unused_files), result.report.warnings) == (model is untrained, [])


@both
def test_the_same_weights_need_no_option_and_unfit_ones_are_named(upload, keras):
    model = dense(keras)
    model.save(upload / "model.keras")
    model.save_weights(upload / "same.weights.h5")
    assert not convert(upload).passed().report.warnings

    dense(keras, 5).save_weights(upload / "other.weights.h5")
    assert "other.weights.h5" in convert(upload).passed().report.warnings[0]
    convert(upload, weights="other.weights.h5").failed("invalid_options", "other.weights.h5")


def wired(keras, *layers, is_nested=False):
    x = y = keras.Input(IMAGES.shape[1:])
    for layer in [keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers])] if is_nested else layers:
        y = layer(y, training=True)
    return keras.Model(x, y)


def standardised(x):
    return (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3)


@both
@pytest.mark.parametrize("is_nested", [False, True])
def test_wired_in_batch_statistics_stay_and_dropout_goes_unless_the_option_says_otherwise(tmp_path, keras, is_nested):
    layers = keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.5, name="drop")
    path = saved(wired(keras, *layers, is_nested=is_nested), tmp_path)

    default, switched_off = convert(path).passed(), convert(path, inference_mode=True).passed()

    assert_close(default.only_output(IMAGES), standardised(IMAGES))
    norm, drop = (warning for warning in default.report.warnings if "inference_mode" in warning)
    assert (": norm." in norm, ": drop." in drop) == (True, True)
    assert_close(switched_off.only_output(IMAGES), IMAGES / np.float32(1.001) ** 0.5)
    assert not switched_off.report.warnings
    as_saved = convert(path, inference_mode=False, validation={"required": False})
    assert (as_saved.report.validation.verdict, as_saved.report.assumptions()) == ("not_run", [])


@both
def test_wired_in_noise_is_refused_with_the_option_that_switches_it_off(tmp_path, keras):
    path = saved(wired(keras, keras.layers.GaussianNoise(1.0, name="noise"), keras.layers.ReLU()), tmp_path)
    refused = convert(path)
    assert (refused.error is None, ': noise. {"inference_mode": true}' in refused.said) == (False, True)
    assert_close(convert(path, inference_mode=True).passed().only_output(IMAGES), np.maximum(IMAGES, 0))


def test_predict_overrode_the_wiring_before_keras_3_16(tmp_path):
    model = wired(keras3, keras3.layers.BatchNormalization())
    path = stated_version(saved(model, tmp_path), "3.10.0")

    default, as_saved = convert(path).passed(), convert(path, inference_mode=False).passed()

    assert_close(default.only_output(IMAGES), IMAGES / np.float32(1.001) ** 0.5)
    assert "inference_mode" in default.report.warnings[0]
    assert_close(as_saved.only_output(IMAGES), model(IMAGES))


def test_frozen_batch_norm_that_is_wired_in_meant_another_thing_to_standalone_keras(tmp_path):
    model = wired(tf_keras, tf_keras.layers.BatchNormalization(trainable=False))
    result = convert(saved(model, tmp_path)).passed()
    assert_close(result.only_output(IMAGES), model(IMAGES))
    assert not result.report.warnings

    path = stated_version(tmp_path / "model.h5", "2.2.4")
    (options,) = convert(path).failed("needs_options").error.details["suggested_options"]
    convert(path, **options).passed()


def test_a_declared_input_is_kept_though_nothing_uses_it(tmp_path):
    x, unused = tf_keras.Input((4,), name="x"), tf_keras.Input((1,), name="unused")
    model = tf_keras.Model([unused, x], tf_keras.layers.Dense(2)(x))

    result = convert(saved(model, tmp_path)).passed()

    assert [value.name for value in result.model.graph.input] == ["unused", "x"]
    assert_close(result.only_output(X[:, :1], X), model([X[:, :1], X]))


@both
def test_a_cut_at_a_layer_that_is_called_twice_is_a_warning(tmp_path, keras):
    x, shared = keras.Input((4,)), keras.layers.Dense(4, name="shared")
    model = keras.Model(x, keras.layers.Dense(1)(shared(shared(x))))

    result = convert(saved(model, tmp_path), outputs="shared").passed()

    assert "last call" in result.report.warnings[0]
    assert_close(result.only_output(X), shared(shared(X)))
