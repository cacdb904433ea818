"""What a TFLite conversion is checked against, and what its report says of the file."""

import zipfile

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from modelkiln.conversion.sources.interface import Source
from modelkiln.conversion.sources.tensorflow.tflite import source
from tests.conversion.test_tflite import SMALLER, calibration, saved
from tests.support import assert_close, checked, convert, noise


def dense(image):
    return {"scores": tf.nn.relu(image @ noise(48, 32) + noise(32))}


@pytest.fixture(scope="module")
def with_eight_bit_weights(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("hybrid"), dense, (1, 48), optimizations=SMALLER)


def edited(path, edit):
    model = flatbuffer_utils.read_model(str(path))
    edit(model)
    flatbuffer_utils.write_model(model, str(path))
    return path


def with_its_original(path, monkeypatch):
    originals = []
    monkeypatch.setattr(source, "Source", lambda *parts: originals.append(parts[0]) or Source(*parts))
    return convert(path).passed(), originals[0]


def test_eight_bit_weights_give_a_float_model_that_says_so(with_eight_bit_weights):
    result = convert(with_eight_bit_weights).passed()

    exact_in_eight_bits = (noise(1, 48) > 0).astype(np.float32)
    expected = Interpreter(str(with_eight_bit_weights)).get_signature_runner()(image=exact_in_eight_bits)["scores"]
    assert_close(result.only_output(exact_in_eight_bits), expected)
    assert "computes in float32" in " ".join(result.report.validation.reference_changes)
    assert [weights.dims for weights in result.model.graph.initializer if weights.data_type == 2] == [[48, 32]]


def test_tensorrt_takes_eight_bit_weights(with_eight_bit_weights):
    assert checked(with_eight_bit_weights).passed().report.engine.built


def test_the_file_itself_is_the_untouched_upload(with_eight_bit_weights, monkeypatch):
    _, original = with_its_original(with_eight_bit_weights, monkeypatch)
    feed, untouched = {"image": noise(1, 48)}, original.untouched()

    own, twins = (runner.run(feed, ["scores"])["scores"] for runner in (untouched.runner, original))

    assert "eight bits" in untouched.differs_because
    assert 1e-3 < np.abs(own - twins).max() < 0.3


def test_sparse_eight_bit_weights_convert(tmp_path):
    weights = noise(64, 64) * (np.arange(64) // 16 == 1)[:, None]
    optimisations = [*SMALLER, tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    path = saved(tmp_path, lambda x: x @ weights, (1, 64), optimizations=optimisations)
    assert any(tensor.sparsity for tensor in flatbuffer_utils.read_model(str(path)).subgraphs[0].tensors)
    np.testing.assert_allclose(convert(path).passed().only_output(noise(1, 64)), noise(1, 64) @ weights, atol=0.2)


def test_the_constants_that_it_compares_with_are_known(tmp_path, monkeypatch):
    path = saved(tmp_path, lambda x: tf.where(tf.equal(x, -999.0), 0.0, tf.minimum(x, 40.0)), (1, 3))
    assert set(with_its_original(path, monkeypatch)[1].input_facts.compared) == {-999, 40}


def test_outputs_that_share_a_name_are_all_kept(tmp_path):
    def name_all_alike(model):
        model.signatureDefs = []
        for tensor in model.subgraphs[0].tensors:
            tensor.name = b"same"

    result = convert(edited(saved(tmp_path, lambda x: [x + 1, x * 3, -x], (1, 3)), name_all_alike)).passed()

    assert sorted(values[0, 0] for values in result.run(np.full((1, 3), 2, np.float32)).values()) == [-2, 3, 6]
    assert all(name in result.said for name in result.names("outputs"))


def test_the_scale_of_a_quantised_input_is_reported(tmp_path):
    path = saved(tmp_path, optimizations=SMALLER, representative_dataset=calibration, inference_input_type=tf.uint8)
    scale, zero = Interpreter(str(path)).get_input_details()[0]["quantization"]
    assert f"{scale:.9g} * (q - {zero})" in convert(path).passed().said


def test_metadata_is_reported_as_left_out(tmp_path):
    def add_metadata(model):
        model.metadata[0].name = b"TFLITE_METADATA"

    path = edited(saved(tmp_path, tf.tanh, (1, 3)), add_metadata)
    with zipfile.ZipFile(path, "a") as packed:
        packed.writestr("labels.txt", "cat\ndog\nbird\n")
    assert "labels.txt" in convert(path).passed().said
