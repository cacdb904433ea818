"""Recurrent layers that were saved on a GPU. The sweep has their many settings."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_close, convert, noise
from tests.sweep.cases import CASES
from tests.sweep.cudnn import Stack, on_a_gpu

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:`tf.nn.rnn_cell.LSTMCell` is deprecated")
X, STATE = noise(2, 6, 5), np.zeros((2, 2, 4), np.float32)


def test_gates_in_the_order_of_another_library_give_what_keras_gives_on_a_cpu():
    assert CASES["cudnn-keras-GRU-on-metal"].judge() == ("right", "")


@pytest.mark.parametrize(("use_cudnn", "ids"), [("auto", [[4, 5, 6], [7, 0, 0]]), (False, [[0, 5, 6], [7, 0, 8]])])
def test_a_mask_gets_a_warning_whose_advice_lifts_the_need_to_pad_at_the_end(tmp_path, use_cudnn, ids):
    layers = keras.layers.Embedding(9, 3, mask_zero=True), keras.layers.LSTM(4, use_cudnn=use_cudnn)
    model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
    with on_a_gpu():
        model.export(tmp_path / "model", verbose=False)

    result = convert(tmp_path / "model").passed()

    assert_close(result.only_output(np.int32(ids)), model(np.int32(ids)))
    assert any("use_cudnn=False" in warning for warning in result.report.warnings) == bool(use_cudnn)


def checkpoint_of_parts(folder, stack, **attributes):
    """As tf.contrib's saver writes it: the parts are saved, and restoring packs them into the layer's one variable."""
    matrices, biases = stack.parts()
    keys = [f"rnn/part_{number}" for number in range(len(matrices) + len(biases))]
    names = {"tensor_names": keys, "shape_and_slices": [""] * len(keys)}
    tf.raw_ops.SaveV2(prefix=str(folder / "model"), tensors=[*matrices, *biases], **names)
    with tf.Graph().as_default():
        params = v1.Variable(stack.parameters(), validate_shape=False, name="opaque_kernel", use_resource=False)
        x = v1.placeholder(tf.float32, [None, None, 5], "x")
        state = tf.zeros([tf.shape(x)[0], 2, 4])
        tf.identity(stack(x, state, state, params=params, **attributes)[0], "y")
        parts = tf.raw_ops.RestoreV2(prefix="model", dtypes=[tf.float32] * len(keys), **names)
        sizes = {"num_layers": 2, "num_units": 4, "input_size": 5, **stack.attributes}
        packed = tf.raw_ops.CudnnRNNCanonicalToParams(
            weights=parts[: len(matrices)], biases=parts[len(matrices) :], **sizes
        )
        v1.assign(params, packed, validate_shape=False)
        v1.train.export_meta_graph(str(folder / "model.meta"))
    return folder


def test_a_checkpoint_of_parts_becomes_onnxs_layers_and_the_report_says_what_ran(tmp_path):
    (folder := tmp_path / "upload").mkdir()
    stack = Stack(packing="packed")

    result = convert(checkpoint_of_parts(folder, stack, dropout=0.3)).passed()

    assert_close(result.run(X)["y:0"], stack.on_a_cpu(X, STATE, STATE)[0])
    assert result.operators.count("LSTM") == 2
    shared = {edit.kind: edit.status for edit in result.report.edits if edit.changes_reference}
    assert shared == {"compatibility": "inferred", "dropout": "assumed"}
    convert(folder, inference_mode=False).failed("unsupported_op", "dropout", "CudnnRNN")
