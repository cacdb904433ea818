"""A fault in anything that we do to a TFLite file fails the job: in the reader, an edit, a pass or the twin."""

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import exporter, flatbuffer, hybrid, preparation, source
from tests.conversion.test_tflite import SMALLER, pruned, saved
from tests.support import convert, noise

STORAGE = {
    "float": {},
    "sparse": {"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
    "hybrid": {"optimizations": SMALLER},
    "int8": {"optimizations": SMALLER, "representative_dataset": lambda: ([noise(1, 48, seed=n)] for n in range(9))},
}


def dense(image):
    return {"scores": image @ pruned(noise(48, 32))}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each converts while no fault is injected."""
    paths = {kind: saved(tmp_path_factory.mktemp(kind), dense, (1, 48), **each) for kind, each in STORAGE.items()}
    for path in paths.values():
        convert(path).passed()
    return paths


@pytest.fixture
def follow_with(monkeypatch):
    """Make a function go on to apply a fault to its model, which is its result or else its first argument."""

    def inject(owner, name, fault):
        right = getattr(owner, name)

        def faulty(*arguments):
            result = right(*arguments)
            fault(result if isinstance(result, schema.ModelT) else arguments[0])
            return result

        monkeypatch.setattr(owner, name, faulty)

    return inject


def scale_weights(model, factor=1.002):
    """The factor is far below what rounding activations to eight bits does to the results."""
    for tensor in model.subgraphs[0].tensors:
        buffer = model.buffers[tensor.buffer]
        if buffer.data is not None and tensor.type == schema.TensorType.INT8:
            tensor.quantization.scale = tensor.quantization.scale * factor
        elif buffer.data is not None and tensor.type == schema.TensorType.FLOAT32:
            buffer.data = (np.frombuffer(bytes(buffer.data), np.float32) * np.float32(factor)).view(np.uint8)


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("float", flatbuffer, "read"),
        ("float", preparation, "_name_tensors_apart"),
        ("sparse", preparation, "_densify"),
        ("hybrid", exporter, "prepare_for_export"),
    ],
    ids=["reader", "naming", "sparse weights", "preparation"],
)
def test_a_small_fault_in_the_exporters_copy_fails_the_check(files, follow_with, kind, owner, name):
    follow_with(owner, name, scale_weights)
    convert(files[kind]).failed("validation_failed")


def test_a_wrong_zero_point_for_the_weights_fails_the_check(files, monkeypatch):
    def off_by_one(weights):
        weights.quantization.zeroPoint = weights.quantization.zeroPoint + 1

    monkeypatch.setattr(preparation, "_make_weights_symmetric", off_by_one)
    convert(files["hybrid"]).failed("validation_failed")


def test_a_fault_in_opening_the_sizes_fails_the_check(tmp_path, follow_with):
    follow_with(exporter.TfliteExporter, "open_all_sizes", lambda itself: scale_weights(itself._model))
    convert(saved(tmp_path), inputs="image[batch,height,width,3]").failed("validation_failed")


@pytest.mark.parametrize(("kind", "name"), [("hybrid", "DequantiseByCastPass"), ("int8", "UnsignedWeightsPass")])
def test_a_pass_that_spoils_the_weights_fails_the_check(files, monkeypatch, kind, name):
    right = getattr(exporter, name)

    def faulty(model):
        right()(model)
        in_use = (value for value in model.graph.initializers.values() if value.uses())
        weights = max(in_use, key=lambda value: value.const_value.size)
        weights.const_value = ir.tensor(np.roll(weights.const_value.numpy(), 1), name=weights.name)

    monkeypatch.setattr(exporter, name, lambda: faulty)
    convert(files[kind]).failed("validation_failed")


def test_exporting_another_signature_than_the_chosen_one_fails_the_check(tmp_path, monkeypatch):
    spec = tf.TensorSpec([None, 3], name="x")
    functions = {"up": lambda x: {"y": x + 1}, "down": lambda x: {"y": x - 1}}
    signatures = {
        name: tf.function(each, autograph=False).get_concrete_function(spec) for name, each in functions.items()
    }
    tf.saved_model.save(tf.Module(), tmp_path / "saved", signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    (path := tmp_path / "two.tflite").write_bytes(converter.convert())
    keep = source.keep_one_signature

    def keep_the_other(model, context):
        model.subgraphs.reverse()
        return keep(model, context)

    monkeypatch.setattr(source, "keep_one_signature", keep_the_other)
    convert(path, signature="up").failed("validation_failed")


def test_a_fault_that_the_twin_and_the_exporter_share_is_refused(files, follow_with):
    follow_with(exporter, "prepare_for_export", scale_weights)
    follow_with(hybrid, "dequantise_weights", scale_weights)
    convert(files["hybrid"]).failed("unsupported_op", "FULLY_CONNECTED")


def test_a_fault_in_the_reader_that_both_come_through_is_refused(files, follow_with):
    follow_with(flatbuffer, "read", scale_weights)
    convert(files["hybrid"]).failed("unsupported_op", "changes scores")
