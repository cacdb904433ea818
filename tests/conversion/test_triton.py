"""Triton's schema accepts nonsense, so each configuration is also held against its model."""

import zipfile

import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from modelkiln.contract.options import TensorRTOptions
from modelkiln.conversion import onnx_files
from modelkiln.conversion.engine import triton
from tests.onnx_models import parse, saved
from tests.support import build, convert, noise


def unpacked(archive, folder):
    zipfile.ZipFile(archive).extractall(folder)
    config = text_format.Parse((folder / "model/config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    assert config.name == "model"
    return config, folder / "model/1"


def meaning(config, tensors):
    """The names, types and whole shapes that Triton would expect of the model."""
    assert all(tensor.dims and min(tensor.dims) >= -1 for tensor in tensors)
    return [
        (
            tensor.name,
            triton_to_np_dtype(
                model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
            ),
            [-1] * bool(config.max_batch_size)
            + list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims),
        )
        for tensor in tensors
    ]


def own(values):
    kinds = ((value.name, value.type.tensor_type) for value in values)
    return [
        (name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), [size.dim_value or -1 for size in kind.shape.dim])
        for name, kind in kinds
    ]


@pytest.mark.parametrize(
    ("graph", "is_batched"),
    [
        ("(float[N, 3, H] x) => (float[] y, int64[] z) { y = Relu(x) z = ArgMax<axis = 1>(x) }", True),
        ("(float[N, 3] x) => (float[] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }", True),
        ("(float[N, 3] x, float gain) => (float[] y) { y = Mul(x, gain) }", False),
        ("(float[N, 3] x) => (float[] y) { y = Transpose(x) }", False),
        ("(float[N, 3] x) => (float[] y) { t = Transpose(x) y = MatMul(x, t) }", False),
        ("(string[N] x, bool[N] b) => (string[] y, bool[] c) { y = Identity(x) c = Not(b) }", True),
    ],
)
def test_the_configuration_means_what_the_model_does(tmp_path, graph, is_batched):
    model = parse(f"g {graph}")
    for node in model.graph.node:
        node.input[:] = [name.replace("x", 'é "x":0\\') for name in node.input]
    model.graph.input[0].name = 'é "x":0\\'

    config, version = unpacked(convert(saved(tmp_path, model)).passed().output / "triton.zip", tmp_path)

    served = onnx.load(version / "model.onnx").graph
    assert (config.platform, config.max_batch_size > 0) == ("onnxruntime_onnx", is_batched)
    assert (meaning(config, config.input), meaning(config, config.output)) == (own(served.input), own(served.output))


WIDE = "g (float[N, 3] x) => (float[N, 400] y) { y = MatMul(x, w) }"


def test_external_weights_go_into_a_folder_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_ROOM_FOR_THE_GRAPH", onnx.checker.MAXIMUM_PROTOBUF)
    result = convert(saved(tmp_path, WIDE, w=noise(3, 400)), precision="fp16").passed()
    _, version = unpacked(result.output / "triton.zip", tmp_path)
    assert onnxruntime.InferenceSession(version / "model.onnx/model.onnx").run(None, {"x": noise(2, 3)})[0].shape == (
        2,
        400,
    )


def test_an_engines_batch_limit_is_its_profiles(tmp_path):
    settings = {"check": True, "profiles": [{"x": {"min": [1, 3], "opt": [n, 3], "max": [n, 3]}} for n in (2, 24)]}
    report = (
        build(convert(saved(tmp_path, WIDE, w=noise(3, 400)), tensorrt=settings), tensorrt=settings).passed().report
    )
    (tmp_path / "plan").write_bytes(b"plan")

    triton.write_for_engine(tmp_path / "triton.zip", tmp_path / "plan", report, TensorRTOptions(**settings))

    config, version = unpacked(tmp_path / "triton.zip", tmp_path)
    assert (config.platform, config.max_batch_size, config.instance_group[0].profile) == (
        "tensorrt_plan",
        24,
        ["0", "1"],
    )
    assert (meaning(config, config.output), (version / "model.plan").read_bytes()) == (
        own(parse(WIDE).graph.output),
        b"plan",
    )
