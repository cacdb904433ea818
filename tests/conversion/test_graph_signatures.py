"""A SavedModel means what its signature computes, with the inputs that it declares and the weights that were meant."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.conversion.graphs import initialise, network, new_graph, placeholder, save_checkpoint, save_frozen, v1
from tests.conversion.meaning import assert_warns
from tests.support import assert_close, convert, noise

X = noise(6, 4) * 2 + 1
ROWS = tf.TensorSpec([None, 4], name="rows")


def save(folder, function, *specs, holding=None):
    """The upload, and its signature as TensorFlow loads it."""
    root, path = holding or tf.Module(), folder / "upload"
    traced = tf.function(function, input_signature=specs, autograph=False).get_concrete_function()
    tf.saved_model.save(root, str(path), signatures=traced)
    return path, tf.saved_model.load(str(path))


def assert_computes(result, loaded, **feed):
    expected = loaded.signatures["serving_default"](**{name: tf.constant(value) for name, value in feed.items()})
    assert set(result.names("inputs")) == feed.keys()
    outputs = result.run(**feed)
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(outputs[name], value, 1e-4)


@pytest.mark.parametrize("name", ["training", "balance"])
def test_a_boolean_stays_whatever_its_name(tmp_path, name):
    def call(rows, flag):
        return tf.cond(flag, lambda: rows / tf.reduce_mean(tf.abs(rows), 0), lambda: rows)

    upload, loaded = save(tmp_path, call, ROWS, tf.TensorSpec([], tf.bool, name))

    result = convert(upload).passed()

    assert_warns(result, None)
    for value in (True, False):
        assert_computes(result, loaded, rows=X, **{name: np.array(value)})


def test_an_input_that_nothing_uses_and_an_output_like_a_loss_stay(tmp_path):
    def call(rows, key):
        return {"loss": tf.reduce_mean(tf.square(rows)), "same": rows}

    upload, loaded = save(tmp_path, call, ROWS, tf.TensorSpec([None], tf.int32, "key"))
    assert_computes(convert(upload).passed(), loaded, rows=X, key=np.arange(6, dtype=np.int32))


def test_a_default_that_the_signature_lists_stays_an_input(tmp_path):
    with new_graph() as session:
        x, gain = placeholder(None, 4), v1.placeholder_with_default(1.0, [])
        y = network(x) * gain
        initialise(session)
        v1.saved_model.simple_save(session, str(tmp_path / "upload"), {"rows": x, "gain": gain}, {"y": y})
        expected = session.run(y, {x: X, gain: 3})

    assert_close(convert(tmp_path / "upload").passed().only_output(rows=X, gain=np.array(3, np.float32)), expected)


def test_an_input_that_a_pipeline_preprocesses_is_replaced_with_a_warning(tmp_path):
    with new_graph() as session:
        x = placeholder(None, 4, name="x")
        batches = v1.data.make_initializable_iterator(tf.data.Dataset.from_tensors(x).map(lambda rows: rows / 255))
        network(batches.get_next())
        upload = save_checkpoint(session, tmp_path)

    assert_warns(convert(upload).passed(), "inputs")
    assert_warns(convert(upload, inputs="IteratorGetNext:0").passed(), None)


def test_dropout_that_a_signature_has_on_goes_with_a_warning(tmp_path):
    upload, _ = save(tmp_path, lambda rows: tf.nn.dropout(rows * 3, 0.5), ROWS)

    result = convert(upload).passed()

    assert_warns(result, "inference_mode")
    assert_close(result.only_output(X), X * 3)
    assert_warns(convert(upload, inference_mode=True).passed(), None)


@pytest.mark.parametrize("shape", [(6, 4), (6, 2, 2, 4)], ids=["spelled-out", "fused"])
def test_batch_statistics_that_a_signature_has_on_stay_with_a_warning(tmp_path, shape):
    layer, x = tf_keras.layers.BatchNormalization(momentum=0.5), noise(*shape) + 1
    layer(x * 3, training=True)
    holder = tf.Module()
    holder.kept = list(layer.weights)
    spec = tf.TensorSpec([None, *shape[1:]], name="rows")
    upload, loaded = save(tmp_path, lambda rows: layer(rows, training=True), spec, holding=holder)
    moving = layer(x, training=False)

    kept, confirmed, switched = (convert(upload, inference_mode=mode).passed() for mode in (None, False, True))

    assert_warns(kept, "inference_mode")
    assert_warns(confirmed, None)
    assert_close(switched.only_output(x), moving, 1e-4)
    assert_computes(kept, loaded, rows=x)


def test_layer_norm_draws_no_warning(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input(4), tf_keras.layers.LayerNormalization()])
    upload, loaded = save(tmp_path, lambda rows: model(rows), ROWS, holding=model)

    result = convert(upload).passed()

    assert result.report.warnings == []
    assert_computes(result, loaded, rows=X)


@pytest.mark.parametrize("wrapped", [False, True], ids=["own-keys", "under-a-name"])
def test_other_weights_beside_a_saved_model_need_a_choice(tmp_path, wrapped):
    module = tf.Module()
    module.gain = tf.Variable(2.0)
    upload, _ = save(tmp_path, lambda rows: rows * module.gain, ROWS, holding=module)
    checkpoint = tf.train.Checkpoint(model=module) if wrapped else tf.train.Checkpoint(module)
    checkpoint.write(str(upload / "best"))
    assert_warns(convert(upload).passed(), None)
    module.gain.assign(5.0)
    checkpoint.write(str(upload / "best"))

    newer, own = convert(upload).failed("needs_options", "best").error.details["suggested_options"]

    assert_close(convert(upload, **newer).passed().only_output(X), X * 5)
    assert_close(convert(upload, **own).passed().only_output(X), X * 2)


def test_other_weights_beside_a_frozen_graph_are_not_passed_over_in_silence(tmp_path):
    with new_graph() as session:
        y = network(x := placeholder(None, 4))
        (tmp_path / "upload").mkdir()
        save_frozen(session, tmp_path / "upload", y)
        older = session.run(y, {x: X})
        upload = save_checkpoint(session, tmp_path, write_meta_graph=False)
        alike = shutil.copytree(upload, tmp_path / "alike")
        session.run([v1.assign(weight, weight * 2) for weight in v1.global_variables()])
        save_checkpoint(session, tmp_path, write_meta_graph=False)

    assert_warns(convert(alike).passed(), None)
    result = convert(upload).passed()
    assert_warns(result, "model")
    assert_close(result.only_output(X), older, 1e-4)
    assert_warns(convert(upload, model="model.pb").passed(), None)


def test_weights_names_one_of_several_checkpoints(tmp_path):
    with new_graph() as session:
        gain = v1.get_variable("gain", initializer=0.0)
        tf.multiply(placeholder(None, 4), gain, "y")
        saver = v1.train.Saver()
        for name, value in (("best", 3), ("last", 7)):
            session.run(v1.assign(gain, value))
            upload = save_checkpoint(session, tmp_path, saver, name)

    assert_close(convert(upload, weights="best").passed().only_output(X), X * 3)
    convert(upload, weights="worst").failed("invalid_options", "best")
