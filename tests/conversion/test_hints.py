"""The options and the code in hints work when they are taken from the hint's own text."""

import json
import re

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from tests import onnx_models
from tests.conversion.graphs import new_graph, save_frozen
from tests.support import assert_close, convert, noise

X = noise(2, 4)


def options_in(text):
    return json.JSONDecoder().raw_decode(text[text.index("{") :])[0]


def code_in(hint):
    return hint.partition(": ")[2].removesuffix(".")


def test_a_shape_that_the_file_lacks(tmp_path):
    with new_graph() as session:
        path = save_frozen(session, tmp_path, tf.tanh(tf.compat.v1.placeholder(tf.float32, None, "x")))
    images = noise(3, 28, 28)

    result = convert(path, **options_in(convert(path).failed("needs_options").error.hint)).passed()

    assert_close(result.only_output(images), np.tanh(images))


def test_taking_a_random_model_unchecked(tmp_path):
    path = onnx_models.saved(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { r = RandomNormalLike(x) y = Add(x, r) }")

    result = convert(path, **options_in(convert(path).failed("validation_failed").error.hint))

    assert (result.error, result.report.validation.verdict) == (None, "not_run")


def test_an_engine_with_plugins(tmp_path):
    model = onnx_models.parse("g (float[N, 4] x) => (float[N, 4] y) { y = trt.plugins.Swish(x) }")
    model.opset_import.add(domain="trt.plugins", version=1)
    path = onnx_models.saved(tmp_path, model)

    result = convert(path, **options_in(convert(path).failed("unsupported_op").error.hint))

    assert (result.error, result.report.engine.built_from) == (None, "model.onnx")


def test_saving_samples(tmp_path, monkeypatch):
    path = onnx_models.saved(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }")
    hint = convert(path, {"a": X, "b": X}).failed("invalid_options").error.hint
    monkeypatch.chdir(tmp_path)

    exec(code_in(hint), {"np": np, "name": "x", "array": X})

    assert convert(path, dict(np.load("samples.npz"))).passed().report.validation.inputs == "samples"


def test_saving_with_a_signature(tmp_path):
    class Scaling(tf.Module):
        def __init__(self):
            self.factor = tf.Variable(3.0)

        def __call__(self, x):
            return x * self.factor

    tf.saved_model.save(Scaling(), str(tmp_path / "bare"))
    hint = convert(tmp_path / "bare").failed("missing_files").error.hint

    exec(code_in(hint), {"tf": tf, "model": Scaling(), "path": str(tmp_path / "signed"), "shape": [None, 4]})

    assert_close(convert(tmp_path / "signed").passed().only_output(X), 3 * X)


def test_state_as_inputs_and_outputs(tmp_path):
    def exported(name, inputs, outputs):
        keras.Model(inputs, outputs).export(tmp_path / name, verbose=False)
        return tmp_path / name

    steps, state = keras.Input((1, 4), batch_size=1, name="steps"), keras.Input((3,), batch_size=1, name="state")
    hint = stateful_model(["memory"]).failure.hint
    settings = {name: value == "True" for name, value in re.findall(r"(\w+)=(True|False)", hint)}
    layer = keras.layers.SimpleRNN(3, unroll=True, **settings)

    result = convert(exported("explicit", [steps, state], layer(steps, initial_state=[state]))).passed()

    assert (len(result.names("inputs")), len(result.names("outputs"))) == (2, 2)


def test_a_jax_export_by_way_of_tflite(tmp_path, monkeypatch):
    program = """
        func.func public @main(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
            %y = stablehlo.tanh %x : tensor<2x4xf32>
            return %y : tensor<2x4xf32>
        }"""
    serialised = stablehlo.serialize_portable_artifact_str(program, stablehlo.get_minimum_version())
    call = tf.function(
        lambda x: xla.call_module(
            [x], version=9, module=serialised, Tout=[tf.float32], Sout=[X.shape], platforms=["CPU"]
        )
    )
    monkeypatch.chdir(tmp_path)
    tf.saved_model.save(tf.Module(), "saved", call.get_concrete_function(tf.TensorSpec(X.shape)))

    exec(code_in(convert(tmp_path / "saved").failed("unsupported_op", "JAX", "XlaCallModule").error.hint), {"tf": tf})

    assert_close(convert(tmp_path / "model.tflite").passed().only_output(X), np.tanh(X))


def test_random_layers_switched_off_or_cut_off(tmp_path):
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.RandomFlip(), keras.layers.Conv2D(2, 1)])
    images = noise(2, 4, 4, 3)

    def exported(name, **settings):
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", lambda x: model(x, **settings), [tf.TensorSpec([None, 4, 4, 3])])
        archive.write_out(str(tmp_path / name), verbose=False)
        return tmp_path / name

    error = convert(exported("random", training=True)).failed("unsupported_op", "random_flip", "training=False").error
    model.save(tmp_path / "model.keras")
    (cut,) = error.details["suggested_options"]

    assert "stateful" not in error.message
    for path, options in (
        (tmp_path / "model.keras", {}),
        (exported("plain", training=False), {}),
        (tmp_path / "random", cut),
    ):
        assert_close(convert(path, **options).passed().only_output(images), model(images, training=False))
