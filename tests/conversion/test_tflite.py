import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tests.support import assert_close, convert, noise


def pruned(weights):
    """Most blocks of four become zero, as the converter needs to store a tensor sparsely."""
    blocks = weights.T.reshape(-1, 4).copy()
    blocks[np.arange(len(blocks)) % 5 != 0] = 0
    return blocks.reshape(weights.T.shape).T


def network(image):
    features = tf.nn.relu6(tf.nn.conv2d(image, noise(3, 3, 3, 64) / 3, 2, "SAME") + noise(64))
    hidden = tf.nn.relu(tf.reduce_mean(features, [1, 2]) @ pruned(noise(64, 32) / 3))
    return {"scores": hidden @ (noise(32, 6) / 3)}


def saved(folder, function=network, shape=(1, 12, 12, 3), **settings):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=[tf.TensorSpec(shape, name="image")], autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.serve.get_concrete_function()], module)
    converter.target_spec.supported_types = settings.pop("types", [])
    converter.target_spec.supported_ops = settings.pop("ops", [tf.lite.OpsSet.TFLITE_BUILTINS])
    vars(converter).update(settings)
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite"


def row_by_row(path, images):
    runner = Interpreter(str(path)).get_signature_runner()
    return np.concatenate([runner(image=image[None])["scores"] for image in images])


def calibration():
    return ([noise(1, 12, 12, 3, seed=seed)] for seed in range(20))


SMALLER = [tf.lite.Optimize.DEFAULT]
KINDS = {
    "float": ({}, 1e-5),
    "half-precision weights": ({"optimizations": SMALLER, "types": [tf.float16]}, 1e-5),
    "sparse weights": ({"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]}, 1e-5),
    "eight-bit weights": ({"optimizations": SMALLER}, 0.05),
    "eight-bit throughout": ({"optimizations": SMALLER, "representative_dataset": calibration}, 0.1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_at_batch_one_converts_under_its_signatures_names(tmp_path, kind):
    settings, tolerance = KINDS[kind]
    path = saved(tmp_path, **settings)

    result = convert(path).passed()

    assert (result.report.format, result.names("inputs"), result.names("outputs")) == ("tflite", ["image"], ["scores"])
    np.testing.assert_allclose(
        result.only_output(noise(5, 12, 12, 3)), row_by_row(path, noise(5, 12, 12, 3)), atol=tolerance
    )


def test_integer_inputs_and_outputs_stay_integers(tmp_path):
    ends = {"inference_input_type": tf.uint8, "inference_output_type": tf.int8}
    path = saved(tmp_path, optimizations=SMALLER, representative_dataset=calibration, **ends)
    images = np.random.default_rng(0).integers(0, 256, (3, 12, 12, 3), np.uint8)

    scores = convert(path).passed().only_output(images)

    assert (scores.dtype, np.abs(scores.astype(int) - row_by_row(path, images)).max() <= 2) == (np.int8, True)


def test_the_height_and_width_can_be_freed(tmp_path):
    result = convert(saved(tmp_path), inputs="image[batch,height,width,3]").passed()
    assert_close(result.only_output(noise(2, 17, 9, 3)), network(noise(2, 17, 9, 3))["scores"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.nn.relu(tf.nn.conv2d_transpose(x, noise(3, 3, 2, 3), [1, 24, 24, 2], 2) + noise(2)),
        lambda x: tf.nn.gelu(x) + tf.nn.gelu(x * 2, approximate=True),
        lambda x: tf.clip_by_value(x, 0, 1) + tf.clip_by_value(x, -1, 1) * 2,
    ],
    ids=["transposed convolution with a bias", "gelu", "clips"],
)
def test_operators_that_tf2onnx_lacks_convert(tmp_path, function):
    assert_close(
        convert(saved(tmp_path, function)).passed().only_output(noise(1, 12, 12, 3)), function(noise(1, 12, 12, 3))
    )


def test_one_of_several_signatures_is_chosen(tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([None, 3], name="x")]
    functions = {"up": lambda x: {"y": x * 2}, "down": lambda x: {"y": x - 1}}
    signatures = {
        name: tf.function(function, input_signature=spec, autograph=False) for name, function in functions.items()
    }
    tf.saved_model.save(module, tmp_path / "saved", signatures)
    (path := tmp_path / "two.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    )

    convert(path).failed("needs_options", "up", "down")
    for name, function in functions.items():
        assert_close(convert(path, signature=name).passed().only_output(noise(2, 3)), function(noise(2, 3))["y"])


def test_operators_from_full_tensorflow_are_named(tmp_path):
    both = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    convert(saved(tmp_path, tf.linalg.det, (1, 3, 3), ops=both)).failed("unsupported_op", "FlexMatrixDeterminant")


def test_a_file_that_is_cut_short_is_corrupt(tmp_path):
    path = saved(tmp_path)
    path.write_bytes(path.read_bytes()[:3000])
    convert(path).failed("corrupt_model", "model.tflite")
