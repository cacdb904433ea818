"""A network that was trained for TensorRT's int8 keeps its Q/DQ pairs when an engine is asked for."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from tests.conversion.graphs import constant, new_graph, placeholder, save_frozen
from tests.support import assert_close, build, convert, noise

IMAGES = noise(2, 6, 6, 3)


@pytest.fixture(params=[False, True], ids=["whole range", "narrow"])
def network(request, tmp_path):
    """The file, and TensorFlow's result for `IMAGES`."""

    def quantised(tensor, bound):
        return tf.quantization.quantize_and_dequantize_v2(
            tensor, -bound, bound, range_given=True, narrow_range=request.param
        )

    with new_graph() as session:
        result = images = placeholder(None, 6, 6, 3)
        for seed in range(2):
            kernel = quantised(constant(3, 3, 3, 3, seed=seed), 1.0)
            result = tf.nn.relu(tf.nn.conv2d(quantised(result, 2.0 + 4 * seed), kernel, 1, "SAME"))
        return save_frozen(session, tmp_path, result), session.run(result, {images: IMAGES})


def test_without_an_engine_the_result_is_exact_in_any_runtime(network):
    path, expected = network

    result = convert(path).passed()

    assert "QuantizeLinear" not in result.operators
    assert_close(result.only_output(IMAGES), expected)


def test_for_an_engine_it_has_pairs_that_tensorrt_builds(network):
    path, expected = network
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")

    result = convert(path, tensorrt="check").passed()

    session = onnxruntime.InferenceSession(result.output / "model.onnx", settings)
    (actual,) = session.run(None, {result.names("inputs")[0]: IMAGES})
    assert result.operators.count("DequantizeLinear") == 4
    assert np.abs(actual - expected).max() < 6 / 127  # One step of the second layer's input.
    assert build(result, tensorrt="check").error is None
