"""A fault in the Keras loader reaches both the original and the export. The untouched upload has to show it."""

import h5py
import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from modelkiln.conversion.sources.tensorflow.keras import (
    bytecode,
    compatibility,
    files,
    keras1,
    loading,
    stand_ins,
    untouched,
    wired_training,
)
from tests.conversion.keras_files import both, masked_bidirectional, saved, written_by
from tests.support import assert_close, convert, noise

LAST = {"data_format": "channels_last"}
CONVOLUTION = {"nb_filter": 2, "nb_row": 2, "nb_col": 2, "border_mode": "valid", "subsample": [1, 1]}
CONVOLUTION |= {"dim_ordering": "tf", "activation": "tanh", "bias": False}


def is_caught(path, **options):
    convert(path, **options).failed("validation_failed", "In the untouched upload")


def a_little_off(function):
    return lambda *arguments, **keywords: 1.01 * function(*arguments, **keywords)


def dense(keras, *more):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "tanh", name="first"), *more])


def after_restating(monkeypatch, **settings):
    """Change each layer that has these settings, without recording it."""
    restate = compatibility._restate

    def faulty(layer, *others):
        change = restate(layer, *others)
        layer["config"].update({key: value for key, value in settings.items() if key in layer["config"]})
        return change

    monkeypatch.setattr(compatibility, "_restate", faulty)


@both
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_an_ordinary_file_is_loaded_once_but_an_edit_that_nobody_recorded_is_caught(tmp_path, monkeypatch, keras, name):
    dense(keras).save(tmp_path / name)
    with monkeypatch.context() as patch:
        patch.delattr(untouched, "_load_copy")
        patch.delattr(untouched, "refuse_unsafe_layers")
        convert(tmp_path / name).passed()

    after_restating(monkeypatch, activation="softsign")
    is_caught(tmp_path / name)


@both
def test_a_fault_in_reading_an_architecture_and_its_weights(tmp_path, monkeypatch, keras):
    model, upload = dense(keras), tmp_path / "upload"
    upload.mkdir()
    (upload / "net.json").write_text(model.to_json())
    model.save_weights(upload / "net.weights.h5")
    after_restating(monkeypatch, activation="softsign")
    is_caught(upload)


def test_a_fault_in_copying_the_weights(tmp_path, monkeypatch):
    write_with = files.KerasFiles.write_with

    def faulty(*arguments):
        path = write_with(*arguments)
        with h5py.File(path, "r+") as file:
            file["model_weights/first/first/kernel:0"][0, 0] += 0.1
        return path

    monkeypatch.setattr(files.KerasFiles, "write_with", faulty)
    is_caught(saved(dense(tf_keras), tmp_path))


def test_chosen_weights_that_are_not_loaded(tmp_path, monkeypatch):
    (upload := tmp_path / "upload").mkdir()
    dense(keras3).save(upload / "model.keras")
    dense(keras3).save_weights(upload / "best.weights.h5")
    monkeypatch.setattr(loading, "load_weights", lambda *_: None)
    is_caught(upload, weights="best.weights.h5")


def test_a_fault_in_naming_one_of_tensorflows_functions(tmp_path, monkeypatch):
    path = saved(keras3.Sequential([keras3.Input((4,)), keras3.layers.Dense(2, tf.nn.elu)]), tmp_path)
    convert(path).passed()
    after_restating(monkeypatch, activation="selu")
    is_caught(path)


@both
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_fault_in_reading_a_lambda(tmp_path, monkeypatch, keras, name):
    dense(keras, keras.layers.Lambda(lambda x: x / 2 - 1)).save(tmp_path / name)
    monkeypatch.setitem(bytecode.OPERATORS, "-", lambda left, right: right - left)
    is_caught(tmp_path / name)


def test_a_lambda_in_a_wrapper_is_proven_without_being_unmarshalled(tmp_path, monkeypatch):
    keras = tf_keras
    layer = keras.layers.TimeDistributed(keras.layers.Lambda(lambda x: x / 2))
    path = saved(keras.Sequential([keras.Input((2, 4)), layer]), tmp_path)
    monkeypatch.setattr(keras.layers.Lambda, "from_config", lambda *_, **__: pytest.fail("Keras read the Lambda."))
    monkeypatch.setitem(bytecode.OPERATORS, "/", lambda left, right: left * right)
    is_caught(path)


@pytest.mark.parametrize("name", stand_ins.ACTIVATIONS)
def test_a_fault_in_an_activation_of_tensorflow_addons(tmp_path, monkeypatch, name):
    monkeypatch.setitem(stand_ins.ACTIVATIONS, name, a_little_off(stand_ins.ACTIVATIONS[name]))
    is_caught(written_by("2.6.0", tmp_path, [4], ("Activation", {"activation": name})))


@pytest.mark.parametrize(
    ("formula", "version", "layer"),
    [
        ("old_bilinear", "2.2.4", ("UpSampling2D", {"size": [2, 3], "interpolation": "bilinear", **LAST})),
        ("gelu", "2.6.0", ("Addons>GELU", {"approximate": True})),
        ("maxout", "2.6.0", ("Addons>Maxout", {"num_units": 2, "axis": -1})),
        ("adaptive_pooling", "2.6.0", ("Addons>AdaptiveMaxPooling2D", {"output_size": [1, 2], **LAST})),
    ],
)
def test_a_fault_in_a_formula(tmp_path, monkeypatch, formula, version, layer):
    monkeypatch.setitem(stand_ins._FORMULAS, formula, a_little_off(stand_ins._FORMULAS[formula]))
    is_caught(written_by(version, tmp_path, [2, 4, 4], layer))


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_fault_in_restating_a_random_crop(tmp_path, monkeypatch, name):
    model, x = tf_keras.Sequential([tf_keras.Input((6, 9, 1)), tf_keras.layers.RandomCrop(4, 4)]), noise(2, 6, 9, 1)
    model.save(tmp_path / name)
    assert_close(convert(tmp_path / name).passed().only_output(x), model(x, training=False))
    after_restating(monkeypatch, crop_to_aspect_ratio=False)
    is_caught(tmp_path / name)


def test_a_fault_in_stochastic_depth(tmp_path, monkeypatch):
    class StochasticDepth(tf_keras.layers.Add):
        def get_config(self):
            return super().get_config() | {"survival_probability": 0.75}

    StochasticDepth.__name__, x = "Addons>StochasticDepth", tf_keras.Input((4,))
    path = saved(tf_keras.Model(x, StochasticDepth(name="depth")([x, tf_keras.layers.Dense(4)(x)])), tmp_path)
    convert(path).passed()
    monkeypatch.setitem(stand_ins._FORMULAS, "stochastic_depth", lambda x, survival_probability: x[0] + x[1])
    is_caught(path)


def test_a_fault_in_the_snake_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_ins, "_snake", a_little_off(stand_ins._snake))
    is_caught(written_by("2.6.0", tmp_path, [4], ("Addons>Snake", {}, np.float32(3))))


def test_a_fault_in_restating_instance_normalisation(tmp_path, monkeypatch):
    after_restating(monkeypatch, groups=2)
    is_caught(written_by("2.6.0", tmp_path, [3, 4], ("Addons>InstanceNormalization", {}, noise(4), noise(4))))


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (("GRU", {"units": 2, "use_bias": False}, noise(1, 6), noise(2, 6)), {"reset_after": True}),
        (("CuDNNGRU", {"units": 1}, noise(1, 3), noise(1, 3), noise(6)), {"recurrent_activation": "hard_sigmoid"}),
        (("CuDNNLSTM", {"units": 1}, noise(1, 4), noise(1, 4), noise(8)), {"recurrent_activation": "hard_sigmoid"}),
    ],
)
def test_a_fault_in_restating_a_recurrent_layer(tmp_path, monkeypatch, layer, fault):
    after_restating(monkeypatch, **fault)
    is_caught(written_by("2.0.9", tmp_path, [2, 1], (layer[0], layer[1] | {"unroll": True}, *layer[2:])))


def test_zeros_at_masked_steps_where_standalone_keras_repeated_the_output(tmp_path, monkeypatch):
    monkeypatch.setattr(compatibility, "_repeats_masked_steps", lambda *_: False)
    convert(masked_bidirectional(tmp_path)[1], {"x": np.float32([[1, 0, 2]])}).failed("validation_failed")


def test_a_fault_in_restating_keras_1(tmp_path, monkeypatch):
    monkeypatch.setattr(keras1, "_DROPPED", {*keras1._DROPPED, "activation"})
    is_caught(written_by("1.2.2", tmp_path, [3, 3, 1], ("Convolution2D", CONVOLUTION, noise(2, 2, 1, 2))))


def test_theano_kernels_that_are_not_flipped(tmp_path, monkeypatch):
    monkeypatch.setattr(compatibility, "_flip_kernels", lambda _: None)
    layer = "Convolution2D", CONVOLUTION, noise(2, 2, 1, 2)
    is_caught(written_by("1.2.2", tmp_path, [3, 3, 1], layer, backend="theano"))


@both
def test_batch_statistics_that_are_switched_the_wrong_way(tmp_path, monkeypatch, keras):
    x = keras.Input((3, 4))
    path = saved(keras.Model(x, keras.layers.BatchNormalization()(x, training=True)), tmp_path)

    def the_opposite(model, writer, inference_mode):
        return wired_training.settle_training(model, writer, not inference_mode)

    monkeypatch.setattr(loading, "settle_training", the_opposite)
    is_caught(path)
    is_caught(path, inference_mode=True)
