"""Integer inputs need no samples, whether they describe other inputs or are pictures."""

import numpy as np
import pytest
import tensorflow as tf

from tests import onnx_models
from tests.conversion.graphs import constant, new_graph, placeholder, save_frozen
from tests.support import assert_close, convert, noise

VALUES = noise(6)


def ragged(outer, inner, values):
    return tf.RaggedTensor.from_nested_row_splits(values, [outer, inner]).to_tensor()


def upsampled(image, shape):
    return tf.nn.conv2d_transpose(image, constant(3, 3, 2, 3), shape, 2, "VALID")


MODELS = {
    "nested row splits": (ragged, [0, 1, 1, 3], [0, 2, 2, 6], VALUES),
    "sparse tensor": (
        lambda places, values, shape: tf.raw_ops.SparseToDense(
            sparse_indices=places, output_shape=shape, sparse_values=values, default_value=0.0
        ),
        [[0, 1], [2, 0], [2, 3]],
        VALUES[:3],
        [3, 5],
    ),
    "segment ids": (tf.math.segment_sum, noise(6, 2), [0, 0, 1, 2, 2, 2]),
    "output shape": (upsampled, noise(1, 4, 5, 3), [1, 9, 11, 2]),
    "sizes of parts": (lambda x, sizes: tf.split(x, sizes, 1, num=3)[1], noise(2, 9), [2, 4, 3]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_model_is_checked_on_generated_inputs_and_is_right_on_real_ones(tmp_path, name):
    build, *given = MODELS[name]
    arrays = [np.asarray(each, np.int32) if isinstance(each, list) else each for each in given]
    with new_graph(modern=True) as session:
        feed = {placeholder(*array.shape, dtype=array.dtype): array for array in arrays}
        result = tf.identity(build(*feed), "y")
        path, expected = save_frozen(session, tmp_path, result), session.run(result, feed)

    converted = convert(path, dynamic_batch=False).passed()

    assert converted.report.validation.inputs == "generated"
    assert_close(converted.only_output(**{tensor.name: array for tensor, array in feed.items()}), expected)


def test_integers_that_are_shifted_and_then_scaled_as_pixels_are_tried_as_pictures(tmp_path, exported_as):
    graph = """g (int32[1, 8, 8, 3] x) => (float[1, 8, 8, 3] y)
    <float mean = {{1}}, float range = {{255}}, float top = {{{}}}> {{
        real = Cast<to = 1>(x)
        centred = Sub(real, mean)
        scaled = Div(centred, range)
        y = Min(scaled, top)
    }}"""
    exported_as(graph.format(0.7))

    convert(onnx_models.saved(tmp_path, graph.format(2))).failed("validation_failed")
