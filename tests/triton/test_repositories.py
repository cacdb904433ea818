"""Each kind of triton.zip, loaded into a real Triton server and asked for results."""

import shutil
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from modelkiln.contract.options import Options
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.serving import backends
from tests.onnx_models import parse, saved
from tests.support import assert_close, build, convert, noise

ODD_NAME = 'é "x":0\\'
DENSE = "g (float[N, 3] x) => (float[N, 400] y) { y = MatMul(x, w) }"


@pytest.fixture
def dense(tmp_path):
    return saved(tmp_path, DENSE, w=noise(3, 400))


@pytest.mark.parametrize(
    ("graph", "feed", "is_batched"),
    [
        (
            "(float[N, 3, H] x) => (float[] y, int64[] z) { y = Relu(x) z = ArgMax<axis = 1>(x) }",
            [noise(2, 3, 5)],
            True,
        ),
        ("(float[N, 3] x) => (float[] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }", [noise(2, 3)], True),
        ("(float[N, 3] x, float gain) => (float[] y) { y = Mul(x, gain) }", [noise(2, 3), noise()], False),
        ("(float[N, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", [noise(2, 3)], False),
        ("(float[N, 3] x) => (float[] y) { y = Transpose(x) }", [noise(2, 3)], False),
        ("(float[N, 3] x) => (float[] y) { t = Transpose(x) y = MatMul(x, t) }", [noise(2, 3)], False),
        ("(float[N, 3] x) => (float[] y) { y = Softmax<axis = 0>(x) }", [noise(2, 3)], False),
        ("(float[N, 3] x) => (float[] y) <int64 first = {0}> { y = CumSum(x, first) }", [noise(2, 3)], False),
        (
            "(float[N, 2, 3] x) => (float[] y) { s = Shape<start = 1>(x) a = ConstantOfShape(s) y = Add(x, a) }",
            [noise(4, 2, 3)],
            True,
        ),
        (
            "(string[N] x, bool[N] b) => (string[] y, bool[] c) { y = Identity(x) c = Not(b) }",
            [np.array(["a", "é"], object), np.array([True, False])],
            True,
        ),
    ],
    ids=[
        "free size",
        "one number each",
        "scalar in",
        "scalar out",
        "turned",
        "pairs",
        "softmax",
        "sum",
        "shape",
        "text",
    ],
)
def test_triton_serves_the_onnx_model_and_batches_only_independent_rows(tmp_path, triton, graph, feed, is_batched):
    model = parse(f"g {graph}")
    for node in model.graph.node:
        node.input[:] = [ODD_NAME if name == "x" else name for name in node.input]
    model.graph.input[0].name = ODD_NAME
    original = onnxruntime.InferenceSession(path := saved(tmp_path, model))
    feed = {end.name: np.asarray(array) for end, array in zip(original.get_inputs(), feed, strict=True)}
    result = convert(path).passed()

    config = triton.load(result.output / "triton.zip")

    assert (config.max_batch_size > 0, config.HasField("dynamic_batching")) == (is_batched, is_batched)
    assert result.report.triton.dynamic_batching == is_batched
    # Triton has no tensor without a dimension, so such a one travels with a last axis of 1.
    sent = {name: array[..., None] if array.ndim == is_batched else array for name, array in feed.items()}
    answer = triton.infer(sent)
    for end, expected in zip(original.get_outputs(), original.run(None, feed), strict=True):
        served = answer.as_numpy(end.name).reshape(expected.shape)
        if expected.dtype == object:
            assert [text.decode() for text in served] == list(expected)
        else:
            np.testing.assert_allclose(served, expected, rtol=1e-6)


def test_outputs_have_the_sizes_that_onnx_runtime_reports_and_not_those_declared(tmp_path, triton):
    """ONNX Runtime folds the slice's bounds and learns a size that shape inference alone leaves free."""
    graph = """g (float[N, 6] x) => (float[N, K] y) <int64[1] one = {1}, int64[1] two = {2}> {
        end = Max(one, two)
        last = Neg(end)
        y = Slice(x, one, last, one)
    }"""
    result = convert(saved(tmp_path, graph), optimize=False).passed()
    assert not isinstance(result.report.outputs[0].shape[1], int)
    assert list(triton.load(result.output / "triton.zip").output[0].dims) == [3]


def test_the_server_does_refuse_an_empty_reshape_without_a_batch(tmp_path, triton):
    """It shows that the server judges a configuration: the same one loads without the `reshape`."""
    result = convert(saved(tmp_path, "g (float[N, 3] x, float gain) => (float[] y) { y = Mul(x, gain) }")).passed()
    with zipfile.ZipFile(result.output / "triton.zip") as ours, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for name in ours.namelist():
            bad.writestr(name, ours.read(name).replace(b"dims: [1]", b"dims: [1] reshape { shape: [] }"))
    with pytest.raises(InferenceServerException, match="failed to load"):
        triton.load(tmp_path / "bad.zip")
    triton.load(result.output / "triton.zip")


@pytest.mark.parametrize(
    ("precision", "artifact"), [("fp16", "model.fp16.onnx"), ("int8", "model.int8.onnx"), ("bf16", "model.onnx")]
)
def test_a_reduced_model_is_served_only_if_the_backend_runs_it(dense, triton, precision, artifact):
    result = convert(dense, {"x": noise(64, 3)}, precision=precision).passed()

    triton.load(result.output / "triton.zip")

    assert (triton.repository / "model/1/model.onnx").read_bytes() == (result.output / artifact).read_bytes()
    assert (result.report.triton.artifact, "not model.bf16.onnx" in result.said) == (artifact, precision == "bf16")
    assert_close(triton.infer({"x": noise(2, 3)}).as_numpy("y"), noise(2, 3) @ noise(3, 400), 0.05)


def test_external_weights_go_into_a_folder_with_the_model(dense, triton, monkeypatch):
    monkeypatch.setattr(onnx_files, "_ROOM_FOR_THE_GRAPH", onnx.checker.MAXIMUM_PROTOBUF)
    triton.load(convert(dense, precision="fp16").passed().output / "triton.zip")
    assert (triton.repository / "model/1/model.onnx").is_dir()
    assert_close(triton.infer({"x": noise(2, 3)}).as_numpy("y"), noise(2, 3) @ noise(3, 400), 0.01)


def test_models_and_versions_unpack_into_one_repository_and_answer_with_their_labels(tmp_path, triton):
    graph = """g (float[N, 3] x) => (float[N, 3] scores, float[N, 1] most) {{
        scores = {}(x)
        most = ReduceMax<axes = [1]>(x)
    }}"""
    for operator, settings in [
        ("Relu", {"name": "pets", "labels": ["cat", 'a "dog"', "chèvre"]}),
        ("Neg", {"name": "pets", "version": 7, "labels": ["cat", 'a "dog"', "chèvre"]}),
        ("Relu", {"name": "digits-2.b", "labels": {"scores": [7, 8, 9]}, "dynamic_batching": False}),
    ]:
        result = convert(saved(tmp_path, graph.format(operator)), triton=settings).passed()
        config = triton.load(result.output / "triton.zip", settings["name"])

    def best(name):
        answer = triton.infer({"x": np.float32([[3, 2, 1]])}, name, outputs=[InferRequestedOutput("scores", 1)])
        return answer.get_response().model_version, answer.as_numpy("scores").item().decode().split(":")[-1]

    assert (best("pets"), best("digits-2.b")) == (("7", "chèvre"), ("1", "7"))
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (64, False)


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        ("Relu(x)", {"labels": ["a", "b"]}, "y is [None, 3]"),
        ("Relu(x)", {"labels": {"z": ["a", "b", "c"]}}, "nearest: y"),
        ("Softmax<axis = 0>(x)", {"dynamic_batching": True}, "depend on the others"),
        ("Transpose(x)", {"dynamic_batching": True}, "leads with"),
    ],
)
def test_settings_that_would_give_wrong_answers_are_refused(tmp_path, body, settings, words):
    result = convert(saved(tmp_path, f"g (float[N, 3] x) => (float[] y) {{ y = {body} }}"), triton=settings)
    result.failed("invalid_options", words)
    assert (result.output / "model.onnx").exists()


def test_one_sample_does_not_hide_that_rows_mix(tmp_path):
    graph = "g (float[N, 3] x) => (float[N, 3] y) { m = ReduceMax(x) y = Div(x, m) }"
    result = convert(saved(tmp_path, graph), {"x": np.float32([[1, 2, 3]])}).passed()
    assert (result.report.independent_rows, result.report.triton.max_batch_size) == (False, 0)


def test_triton_settings_change_the_cache_key_but_not_the_models_bytes(dense):
    plain, named = (convert(dense, **options).passed() for options in ({}, {"triton": {"name": "other"}}))
    assert (plain.output / "model.onnx").read_bytes() == (named.output / "model.onnx").read_bytes()
    assert Options(triton={"name": "other"}).of_the_artifacts() != Options().of_the_artifacts()


def with_an_engine(path, samples=None, profiles=(), **options):
    """A trial build gives the engine's ends. The ONNX model stands in for its plan; see `backend`."""
    options["tensorrt"] = {"check": True, "profiles": list(profiles), "version_compatible": True}
    converted = convert(path, samples, **options).passed()
    report = build(converted, **options).passed().report
    shutil.copy(converted.output / "model.onnx", converted.output / "model.plan")
    backends.write_for_engine(converted.output, Options(**options), report)
    return converted.output / "triton.zip", report


@pytest.mark.parametrize(
    ("batches", "lengths", "settings", "limit"),
    [
        ([(1, 8)], [9], {}, 8),
        ([(1, 8)], [9], {"dynamic_batching": False}, 0),
        ([(1, 2), (3, 24)], [9, 9], {}, 24),
        ([(1, 2), (4, 24)], [9, 9], {}, 0),
        ([(2, 8)], [9], {}, 0),
        ([(1, 8), (1, 2)], [9, 99], {}, 0),
    ],
)
def test_an_engine_is_batched_up_to_what_its_profiles_cover(tmp_path, triton, batches, lengths, settings, limit):
    profiles = [
        {"x": {"min": [low, 1], "opt": [high, length], "max": [high, length]}}
        for (low, high), length in zip(batches, lengths, strict=True)
    ]
    path = saved(tmp_path, "g (float[N, T] x) => (float[N, T] y) { y = Neg(x) }")
    archive, report = with_an_engine(path, profiles=profiles, triton=settings)

    config = triton.load(archive)

    assert (config.platform, config.max_batch_size, report.triton.artifact) == ("tensorrt_plan", limit, "model.plan")
    assert config.HasField("dynamic_batching") == (limit > 0)
    assert list(config.instance_group[0].profile) == (["0", "1"] if len(profiles) > 1 else [])
    assert_close(triton.infer({"x": noise(2, 5)}).as_numpy("y"), -noise(2, 5))


def test_an_engines_shape_input_is_marked(tmp_path, triton):
    path = saved(tmp_path, "g (float[1, 1] x, int64[2] size) => (float[?, ?] y) { y = Expand(x, size) }")
    config = triton.load(with_an_engine(path, dynamic_batch=False)[0])
    assert (config.max_batch_size, [each.is_shape_tensor for each in config.input]) == (0, [False, True])


def test_an_engine_with_a_scalar_leaves_the_onnx_model_to_be_served(tmp_path, triton):
    archive, report = with_an_engine(saved(tmp_path, "g (float[N, 3] x, float k) => (float[] y) { y = Mul(x, k) }"))
    assert (triton.load(archive).platform, "no scalar such as k" in report.warnings[-1]) == ("onnxruntime_onnx", True)
