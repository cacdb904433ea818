"""A repair leaves the plain ONNX operator, which runtimes have fast kernels for, wherever that is exact."""

import pytest
import tensorflow as tf

from tests.support import convert, noise


def operators_for(folder, build, shape):
    with tf.Graph().as_default() as graph:
        tf.identity(build(tf.compat.v1.placeholder(tf.float32, shape, "x")), "y")
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return convert(folder / "model.pb", outputs=["y"]).passed().operators


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ([None, 5, 6, 3], lambda x: [15, 12]),
        ([None, 13, 7, 3], lambda x: [25, 5]),
        ([None, None, None, 3], lambda x: tf.shape(x)[1:3] * 2),
        ([None, None, None, 3], lambda x: [2 * tf.shape(x)[1], tf.shape(x)[2] * 3]),
    ],
    ids=["whole factors", "no point on a border", "free sizes", "free sizes one by one"],
)
def test_nearest_resizing_stays_a_resize(tmp_path, shape, size):
    assert "Resize" in operators_for(tmp_path, lambda x: tf.image.resize(x, size(x), "nearest"), shape)


def test_a_swish_before_a_normalisation_keeps_its_sigmoid(tmp_path):
    assert "Sigmoid" in operators_for(tmp_path, lambda x: tf.math.l2_normalize(x * tf.sigmoid(x), 1), [None, 4])


def test_a_gelu_before_a_normalisation_keeps_its_short_form(tmp_path):
    assert "Exp" not in operators_for(tmp_path, lambda x: tf.math.l2_normalize(tf.nn.gelu(x), 1), [None, 4])


def test_a_pointwise_convolution_with_a_stride_needs_no_pad(tmp_path):
    operators = operators_for(tmp_path, lambda x: tf.nn.conv2d(x, noise(1, 1, 3, 2), 2, "SAME"), [None, None, None, 3])
    assert "Pad" not in operators
