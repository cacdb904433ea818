"""Results that are made for ONNX Runtime on a CPU, and the search for an int8 model that is close enough."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Optimisation, Reduction, Validation
from modelkiln.contract.steps import main_artifact
from modelkiln.conversion.precision import cpu_fusions, int8_search
from modelkiln.conversion.precision.cpu_figures import about_speed
from tests.onnx_models import saved
from tests.support import assert_close, convert, noise

RESIDUAL = """g (float[N, 3, 12, 12] x) => (float[N, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, second, bias)
    d = Add(b, c)  e = Relu(d)  f = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(e)  h = Flatten(f)  y = Gemm(h, w)
}"""
TWO_LAYERS = (
    "g (float[N, 96] x) => (float[N, 12] y) { [first] a = MatMul(x, u) b = Tanh(a) [last] y = Gemm<transB = 1>(b, v) }"
)
STATIC, DYNAMIC = {"precision": "int8", "target": "cpu"}, {"precision": "int8", "quantization": "dynamic"}


def results_of(path, feed, optimised=None, *, is_for_tensorrt=False):
    settings = onnxruntime.SessionOptions()
    if is_for_tensorrt:  # Its weights have eight bits, whose products saturate on an x86 processor without VNNI.
        settings.add_session_config_entry("session.x64quantprecision", "1")
    if optimised:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(optimised)
    return onnxruntime.InferenceSession(path, settings).run(None, feed)[0]


def error_of(result, original, feed):
    exact, is_for_tensorrt = results_of(original, feed), result.report.reduction.target == "tensorrt"
    reduced = results_of(result.output / "model.int8.onnx", feed, is_for_tensorrt=is_for_tensorrt)
    return np.sqrt(np.mean((reduced - exact) ** 2)) / exact.std()


def residual(folder):
    weights = {"first": noise(16, 3, 3, 3) / 5, "second": noise(16, 16, 3, 3, seed=1) / 12, "bias": noise(16) / 4}
    return saved(folder, RESIDUAL, **weights, w=noise(144, 10) / 12)


def test_convolutions_stay_in_eight_bits_from_first_to_last_with_weights_that_cannot_saturate(tmp_path):
    path, unseen = residual(tmp_path), {"x": noise(50, 3, 12, 12, seed=9)}
    result = convert(path, {"x": noise(60, 3, 12, 12)}, **STATIC).passed()

    results_of(result.output / "model.int8.onnx", unseen, tmp_path / "as_run.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "as_run.onnx").graph.node]
    assert (operators.count("QLinearConv"), "QLinearAdd" in operators, "Conv" in operators) == (2, True, False)
    stored = map(onnx.numpy_helper.to_array, onnx.load(result.output / "model.int8.onnx").graph.initializer)
    assert max(np.abs(array.astype(int)).max() for array in stored if array.dtype == np.int8) == 64

    reduction, error = result.report.reduction, error_of(result, path, unseen)
    (output,) = reduction.validation.outputs
    assert (error < 0.05, output.relative_error) == (True, pytest.approx(error, rel=0.5))
    assert (output.cosine_similarity > 0.99, output.top1_agreement > 0.8) == (True, True)
    assert (reduction.target, reduction.calibration, reduction.share_kept_in_fp32) == ("cpu", "min_max", 0)
    assert reduction.figures.after.bytes == pytest.approx((result.output / "model.int8.onnx").stat().st_size, abs=2000)
    assert (result.report.triton.artifact, result.report.readiness.ready) == ("model.int8.onnx", True)


def test_the_rounding_errors_of_each_filter_cancel(tmp_path):
    weights = noise(8, 32, 3, 3)
    path = saved(tmp_path, "g (float[N, 32, 5, 5] x) => (float[N, 8, 3, 3] y) { y = Conv(x, w) }", w=weights)
    model = onnx.load(convert(path, {"x": noise(30, 32, 5, 5)}, **STATIC).passed().output / "model.int8.onnx")

    steps = next(each for each in map(onnx.numpy_helper.to_array, model.graph.initializer) if each.ndim == 4)
    errors = steps - weights / np.abs(weights).max((1, 2, 3), keepdims=True) * 64
    assert (np.abs(errors.sum((1, 2, 3))).max() <= 0.501, np.abs(errors).max() < 1.5) == (True, True)


def test_dynamic_quantisation_needs_no_samples_and_leaves_a_table_that_a_layer_shares(tmp_path):
    graph = """g (int64[N] ids) => (float[N, 50] y) {
        a = Gather(table, ids)  b = MatMul(a, u)  y = Gemm<transB = 1>(b, table)
    }"""
    path = saved(tmp_path, graph, table=noise(50, 32), u=noise(32, 32, seed=1))
    result = convert(path, **DYNAMIC).passed()

    operators = [node.op_type for node in onnx.load(result.output / "model.int8.onnx").graph.node]
    assert (operators.count("MatMulInteger"), result.report.reduction.calibration) == (2, "dynamic")
    assert error_of(result, path, {"ids": np.arange(50)}) < 0.05


@pytest.mark.parametrize("options", [{"precision": "int8"}, STATIC, DYNAMIC], ids=["tensorrt", "static", "dynamic"])
@pytest.mark.parametrize(("size", "split"), [(50, []), (3000, ["first"])], ids=["smoothed", "split"])
def test_a_few_large_channels_are_tamed_and_their_layer_stays_in_int8(tmp_path, options, size, split):
    units = np.where(np.isin(np.arange(96), [5, 70]), size, 1).astype(np.float32)
    path = saved(tmp_path, TWO_LAYERS, u=noise(96, 64) / 10 / units[:, None], v=noise(12, 64))

    result = convert(path, {"x": noise(100, 96, seed=1) * units}, **options).passed()

    assert (result.report.reduction.outliers_in_fp32, result.report.reduction.kept_in_fp32) == (split, [])
    assert error_of(result, path, {"x": noise(100, 96, seed=2) * units}) < (0.05 if split else 0.1)


@pytest.mark.parametrize("options", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_a_layer_that_cannot_be_saved_stays_in_float32_unless_the_time_is_up(tmp_path, monkeypatch, options):
    units = np.where(np.arange(96) % 2, 300, 1).astype(np.float32)
    path = saved(tmp_path, TWO_LAYERS, u=noise(96, 64) / 10 / units[:, None], v=noise(12, 64))
    samples = {"x": noise(100, 96, seed=1) * units}

    result = convert(path, samples, **options).passed()
    assert [kept.node for kept in result.report.reduction.kept_in_fp32] == ["first"]
    assert result.report.reduction.share_kept_in_fp32 == pytest.approx(96 / 108)
    assert "89% of the layers' weights stay in float32" in result.said
    assert error_of(result, path, {"x": noise(100, 96, seed=2) * units}) < 0.05

    monkeypatch.setattr(int8_search, "_SEARCH_RUNS", 0)
    assert "ran out of time" in convert(path, samples, **options).failed("validation_failed").said


def test_another_calibration_is_taken_where_a_rare_value_would_set_the_range(tmp_path):
    graph = "g (float[N, 16] x) => (float[N, 8] y) { a = MatMul(x, w) y = Tanh(a) }"
    path, x = saved(tmp_path, graph, w=np.eye(16, 8, dtype=np.float32)), noise(200, 16)
    x[::40, 15] = 200  # No weight reads it.

    result = convert(path, {"x": x}, **STATIC)

    assert (result.passed().report.reduction.calibration != "min_max", result.report.reduction.kept_in_fp32) == (
        True,
        [],
    )
    assert error_of(result, path, {"x": x}) < 0.1


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.norm = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16), torch.nn.LayerNorm(16)

    def forward(self, x):
        x = torch.softmax(x @ x.transpose(1, 2), -1) @ x
        return self.norm(x + self.narrow(torch.nn.functional.gelu(self.wide(x))))


def test_a_transformer_is_fused_in_float32_unless_that_changes_it(tmp_path, monkeypatch):
    torch.manual_seed(0)
    block, x = Block().eval(), noise(2, 5, 16)
    torch.jit.trace(block, torch.from_numpy(x)).save(path := tmp_path / "model.pt")
    options = {"target": "cpu", "inputs": "x[batch,length,16]"}

    result = convert(path, **options).passed()
    assert (main_artifact(Options(**options)), result.report.triton.artifact) == ("model.fp32.onnx",) * 2
    assert {"BiasGelu", "SkipLayerNormalization"} <= result.report.reduction.fused.keys()
    assert {node.domain for node in result.model.graph.node} == {""}
    assert_close(results_of(result.output / "model.fp32.onnx", {"x": x}), block(torch.from_numpy(x)).detach())

    class Faulty(cpu_fusions.FuseTransformerPass):
        def call(self, model):
            fused = super().call(model)
            next(node for node in fused.model.graph if node.op_type == "BiasGelu").op_type = "FastGelu"
            return fused

    monkeypatch.setattr(cpu_fusions, "FuseTransformerPass", Faulty)
    assert convert(path, **options).passed().report.reduction.fused == {}


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (torch.nn.Linear(16, 16) for _ in range(4))
        self.before, self.after = torch.nn.LayerNorm(16), torch.nn.LayerNorm(16)

    def forward(self, x, mask):
        x, hidden = self.before(x), (1 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        query, key, value = (each(x).view(*x.shape[:2], 2, 8) for each in (self.query, self.key, self.value))
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) / 8**0.5 + hidden
        mixed = (scores.softmax(-1) @ value.permute(0, 2, 1, 3)).permute(0, 2, 1, 3).reshape(*x.shape[:2], 16)
        return self.after(self.out(mixed) + x)


def test_fused_attention_takes_padding_on_the_left_though_no_sample_has_any(tmp_path):
    torch.manual_seed(0)
    model, x, mask = Attention().eval(), noise(4, 6, 16), np.tril(np.ones((4, 6), np.int64), 2)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 0.2, 0.3)
    free = {name: {0: "batch", 1: "length"} for name in ("x", "mask")}
    given, path = tuple(map(torch.from_numpy, (x, mask))), tmp_path / "model.onnx"
    torch.onnx.export(model, given, path, input_names=list(free), dynamic_axes=free, opset_version=12, dynamo=False)

    result = convert(path, {"x": x, "mask": mask}, target="cpu").passed()

    assert result.report.reduction.fused["Attention"] == 1
    left = mask[:, ::-1].copy()
    expected = model(given[0], torch.from_numpy(left)).detach()
    assert_close(results_of(result.output / "model.fp32.onnx", {"x": x, "mask": left}), expected)


def test_a_model_for_tensorrt_that_is_slower_on_a_cpu_says_so():
    def said(milliseconds):
        before, after = ({"nodes": 1, "bytes": 1, "latency_ms": each} for each in (20, milliseconds))
        figures, validation = Optimisation(before=before, after=after, timed_shapes={}), Validation(verdict="passed")
        return about_speed(Reduction(precision="int8", artifact="a.onnx", validation=validation, figures=figures))

    assert (said(7), '"target": "cpu"' in said(34)[0]) == ([], True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ('{"quantization": "dynamic"}', "is for int8"),
        ('{"precision": "int8", "quantization": "dynamic", "target": "tensorrt"}', "only for a CPU"),
        ('{"target": "cpu", "tensorrt": true}', "a job of its own"),
        ('{"target": "CPU", "precision": "fp16"}', "gains nothing"),
    ],
)
def test_options_that_are_for_different_targets_are_refused(options, words):
    with pytest.raises(ModelkilnError, match=words):
        Options.parse(options)


def test_each_kind_of_quantisation_points_to_the_other_where_only_that_can_work(tmp_path):
    error = convert(residual(tmp_path), **STATIC).failed("invalid_options", "samples").error
    assert error.details["suggested_options"] == [STATIC | {"quantization": "dynamic"}]
    path = saved(tmp_path, "g (float[N, 3, 5] x) => (float[N, 2, 3] y) { y = Conv(x, w) }", w=noise(2, 3, 3))
    convert(path, **DYNAMIC).failed("invalid_options", "only convolutions")


def test_a_model_with_nothing_to_fuse_keeps_its_verdict(tmp_path):
    report = convert(residual(tmp_path), target="cpu").passed().report
    assert (report.reduction.fused, report.reduction.validation) == ({}, report.validation)
