"""Readiness and the trial build."""

import inspect
import re

import pytest
import tensorrt_rtx

from modelkiln.contract.gpus import kind_of, kinds_of
from modelkiln.contract.options import TensorRTOptions
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.engine import runner
from modelkiln.conversion.engine.build import Build, Refused
from modelkiln.conversion.engine.readiness import readiness
from tests.onnx_models import saved
from tests.support import checked, convert, noise


@pytest.mark.parametrize(
    ("ends", "body", "reason"),
    [
        ("(float[N, 3, 3] x) => (float[N] y)", "[it] y = Det(x)", "no Det"),
        ("(int32[N, 3] x) => (int16[N, 3] y)", "[it] y = Cast<to = 5>(x)", "int16"),
        ("(uint8[N, 3] x) => (uint8[N, 3] y)", "[it] y = Add(x, x)", "uint8"),
        (
            "(float[N, 1, 9, 9] x) => (float[] y)",
            "[it] y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)",
            "dilation",
        ),
        ("(float[N, 5000] x) => (float[] y) <int64[1] k = {4000}>", "[it] y, i = TopK(x, k)", "3840"),
    ],
)
def test_readiness_names_the_node_that_the_builder_then_refuses(tmp_path, ends, body, reason):
    path = saved(tmp_path, f"g {ends} {{ {body} }}")
    found = convert(path).passed().report.readiness
    assert (found.ready, [(each.node, reason in each.reason) for each in found.obstacles]) == (False, [("it", True)])
    checked(path).failed("engine_build_failed")


PICTURE = "float[1, 2, 4, 4] x"


@pytest.mark.parametrize(
    ("inputs", "constants", "node"),
    [
        ("int32[2, 3] x, int32[3, 3] w", "", "y = MatMul(x, w)"),
        ("int32[2, 3] x, int32[3, 3] w", "", 'y = Einsum<equation = "ab,bc->ac">(x, w)'),
        ("int8[2, 3] x, int8 low", "", "y = Clip(x, low)"),
        ("bool[2, 3] x", "", "y = ReduceMax(x)"),
        ("float[2, 9] x", "", "y = LpNormalization<p = 3>(x)"),
        (PICTURE, "", "y = LpPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)"),
        (PICTURE, "", "y, where = MaxPool<kernel_shape = [2, 2]>(x)"),
        ("float[1, 1, 3, 3, 3, 3] x", "", "y = MaxPool<kernel_shape = [2, 2, 2, 2]>(x)"),
        ("float[N, 3] x", "", "y = EyeLike(x)"),
        ("float[2, 3] x", "float[3] k = {1, 1, 1}", "y, mean = LayerNormalization(x, k)"),
        ("float[2, 1] x, int64[1] axes", "", "y = Squeeze(x, axes)"),
        ("float[2, 1] x, int64[1] axes", "", "y = Unsqueeze(x, axes)"),
        (PICTURE, "float[4] k = {2, 1, 2, 2}", 'y = Resize<mode = "linear">(x, "", k)'),
        (PICTURE, "float[4] k = {1, 2, 2, 1}", 'y = Resize<mode = "cubic">(x, "", k)'),
        (PICTURE, "int64[4] k = {1, 2, 9, 9}", 'y = Resize<keep_aspect_ratio_policy = "not_larger">(x, "", "", k)'),
        ("float[1, 64, 2] x", "int64 step = {4}, int64 size = {8}", 'y = STFT<onesided = 0>(x, step, "", size)'),
        ("float[1, 64, 1] x, float[8] window", "int64 step = {4}", "y = STFT(x, step, window)"),
        (PICTURE, "", "y = Attention<softcap = 2.0>(x, x, x)"),
        (f"{PICTURE}, float[1, 2, 4, 6] v", "", "y = Attention(x, x, v)"),
        (f"{PICTURE}, bool[4, 4] mask", "", "y = Attention<is_causal = 1>(x, x, x, mask)"),
        (PICTURE, "", 'y, keys, values = Attention(x, x, x, "", x, x)'),
        ("float[1, 4, 4] x, float[1, 1, 4] new, int64[1] at", "", "y = TensorScatter(x, new, at)"),
    ],
)
def test_each_limit_of_an_operator_is_one_that_the_builder_has(tmp_path, inputs, constants, node):
    path = saved(tmp_path, f"g ({inputs}) => (y) {f'<{constants}>' * bool(constants)} {{ [it] {node} }}", 24)
    assert [each.node for each in readiness(onnx_files.load(path)).obstacles] == ["it"]
    with pytest.raises(Refused) as refusal:
        Build(tensorrt_rtx, "RTX", TensorRTOptions(check=True), print).run(path, [], None)
    assert {each.node for each in refusal.value.obstacles} == {"it"}


@pytest.mark.parametrize("operator", ["GridSample(a, grid)", "HardSwish(a)", "LpNormalization(a)", "Mish(a)"])
def test_bf16_leaves_in_fp32_what_the_builder_lacks_in_it(tmp_path, operator):
    graph = f"g (float[N, 2, 4, 4] x, float[N, 3, 3, 2] grid) => (float[] y) {{ a = Conv(x, w) y = {operator} }}"
    result = checked(saved(tmp_path, graph, 22, w=noise(2, 2, 1, 1)), precision="bf16").passed()
    assert (result.report.engine.built, result.report.engine.built_from) == (True, "model.bf16.onnx")


def test_bf16_leaves_roi_align_in_fp32(tmp_path):
    graph = """g (float[1, 2, 8, 8] x) => (float[] y) <float[1, 4] boxes = {1, 1, 6, 6}, int64[1] first = {0}> {
        a = Conv(x, w)
        y = RoiAlign(a, boxes, first)
    }"""
    result = convert(saved(tmp_path, graph, w=noise(2, 2, 1, 1)), precision="bf16", dynamic_batch=False).passed()
    nodes = onnx_files.load(result.output / "model.bf16.onnx").graph
    types = {node.op_type: node.outputs[0].dtype.name for node in nodes}
    assert (types["RoiAlign"], types["Conv"]) == ("FLOAT", "BFLOAT16")


def test_what_only_the_trial_builder_lacks_does_not_fail_the_job(tmp_path):
    result = checked(saved(tmp_path, "g (float[3, 4] x) => (int64[2, ?] y) { y = NonZero(x) }"), dynamic_batch=False)
    assert (result.passed().report.readiness.ready, result.report.engine.built, "NonZero" in result.said) == (
        True,
        False,
        True,
    )


def test_a_uint8_image_is_cast_before_it_is_rearranged(tmp_path):
    graph = """g (uint8[N, 8, 8, 3] x) => (float[] y) <int64[1] one = {1}, int64[1] six = {6}> {
        cropped = Slice(x, one, six, one)
        turned = Transpose<perm = [0, 3, 1, 2]>(cropped)
        real = Cast<to = 1>(turned)
        y = Conv(real, w)
    }"""
    result = checked(saved(tmp_path, graph, w=noise(2, 3, 3, 3))).passed()
    assert (result.report.readiness.obstacles, result.report.engine.inputs[0].dtype) == ([], "uint8")


@pytest.mark.parametrize("stride", [1, 2])
def test_a_loop_that_counts_gets_a_trip_count_and_any_other_is_named(tmp_path, stride):
    graph = f"""g (float[N, 3] x) => (float[] y)
        <bool go = {{1}}, int32 zero = {{0}}, int32 stride = {{{stride}}}, int32 limit = {{4}}> {{
        [it] steps, last, y = Loop("", go, zero, x) <body = body (int64 i, bool on, int32 n, float[N, 3] v)
            => (bool again, int32 next, float[N, 3] w, float[N, 3] row) {{
                next = Add(n, stride)
                again = Less(next, limit)
                w = Sin(v)
                row = Neg(w)
            }}>
    }}"""
    if stride == 1:
        assert checked(saved(tmp_path, graph)).passed().report.engine.built
    else:
        assert [each.node for each in convert(saved(tmp_path, graph)).passed().report.readiness.obstacles] == ["it"]


def test_an_engine_for_a_float64_model_is_built_from_a_checked_float32_copy(tmp_path):
    path = saved(tmp_path, "g (double[N, 3] x) => (double[N, 3] y) { y = MatMul(x, w) }", w=noise(3, 3).astype(float))
    report = checked(path).passed().report
    assert (report.engine.built_from, report.reduction.validation.verdict) == ("model.fp32.onnx", "passed")

    needs_it = "g (double[N, 3] x) => (double[N, 3] y) <double far = {1e9}> { a = Add(x, far) y = Sub(a, far) }"
    convert(saved(tmp_path, needs_it), tensorrt=True).failed("validation_failed", "float64")


def test_a_model_with_a_plugin_goes_on_unchecked_only_if_the_caller_allows_it(tmp_path):
    path = saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { a = Relu(x) y = Special_TRT(a) }")
    convert(path, tensorrt=True).failed("unsupported_op", "Special_TRT")

    result = convert(path, tensorrt=True, validation={"required": False})

    assert (result.error, result.report.validation.verdict, result.operators) == (
        None,
        "not_run",
        ["Relu", "Special_TRT"],
    )
    assert (result.report.engine.trials, result.report.engine.profiles[0]["x"].max) == ([], [8, 3])


def test_the_code_that_needs_a_gpu_fits_the_installed_bindings():
    import tensorrt_lean_bindings as tensorrt

    assert tensorrt.__version__.startswith("11.")
    assert re.search(r"__init__\(self: \S+, logger: \S+ILogger\)", tensorrt.Runtime.__init__.__doc__)
    assert re.search(r"serialized_engine: \S*Buffer", tensorrt.Runtime.deserialize_cuda_engine.__doc__, re.IGNORECASE)
    assert tensorrt.Runtime.engine_host_code_allowed.fset
    inspect.signature(runner.TrtRunner).bind("engine", optimization_profile=0)
    inspect.signature(runner.TrtRunner.infer).bind("self", {}, check_inputs=False)
    assert re.search(r"name: str\) -> bool", tensorrt.ICudaEngine.is_shape_inference_io.__doc__)
    assert re.search(r"stream_handle: .*\) -> bool", tensorrt.IExecutionContext.execute_async_v3.__doc__)
    config = tensorrt_rtx.IBuilderConfig
    assert re.search(r"cache: \S+ITimingCache, ignore_mismatch: bool\) -> bool", config.set_timing_cache.__doc__)
    assert config.create_timing_cache and config.get_timing_cache and tensorrt_rtx.ITimingCache.serialize
    assert tensorrt_rtx.BuilderFlag.VERSION_COMPATIBLE


@pytest.mark.parametrize(
    ("asked", "card", "matches"),
    [
        ("L4", "NVIDIA L4", True),
        ("L4", "NVIDIA L40S", False),
        ("a100 sxm4", "NVIDIA A100-SXM4-40GB", True),
        ("Tesla T4", "Tesla T4", True),
        ("A10", "NVIDIA A100-SXM4-40GB", False),
    ],
)
def test_which_card_a_name_stands_for(asked, card, matches):
    assert (kind_of(asked) in kinds_of(card)) == matches
