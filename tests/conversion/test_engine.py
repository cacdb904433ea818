"""Readiness, profiles and the build. Only the tests marked `gpu` run an engine."""

import contextlib
import inspect
import re
import shlex

import numpy as np
import pytest

import modelkiln
from modelkiln.contract.gpus import kind_of, kinds_of
from modelkiln.contract.options import Options
from modelkiln.conversion import trial_files
from modelkiln.conversion.engine import running
from modelkiln.conversion.engine.verifying import verify
from modelkiln.conversion.runtime import OnnxRunner
from modelkiln.examples import EXAMPLE
from tests.onnx_models import saved
from tests.support import build, convert, noise

CONVOLUTION = "g (float[N, 3, H, W] x) => (float[N, 2, ?, ?] y) { y = Conv(x, w) }"


def checked(path, samples=None, tensorrt=None, **options):
    options["tensorrt"] = {"check": True, **(tensorrt or {})}
    converted = convert(path, samples, **options)
    assert converted.error is None, converted.error
    return build(converted, **options)


def span(low, best, high):
    return {"min": low, "opt": best, "max": high}


@pytest.fixture
def convolution(tmp_path):
    return saved(tmp_path, CONVOLUTION, w=noise(2, 3, 5, 5))


def test_a_profile_is_derived_and_the_originals_outputs_are_stored_for_its_shapes(convolution):
    result = convert(convolution, tensorrt=True).passed()

    engine = result.report.engine
    assert engine.profiles[0]["x"].model_dump() == span([1, 3, 32, 32], [4, 3, 224, 224], [8, 3, 512, 512])
    trials = trial_files.read(result.output / "validation.npz", engine.trials[0])
    assert [trial.expected["y"].shape for trial in trials] == [(1, 2, 28, 28), (4, 2, 220, 220), (8, 2, 508, 508)]


def test_a_derived_length_stays_within_the_position_table(tmp_path):
    graph = """g (float[N, T, 4] x) => (float[N, T, 4] y) <int64[1] zero = {0}> {
        length = Shape<start = 1, end = 2>(x)
        places = Slice(table, zero, length)
        y = Add(x, places)
    }"""
    profile = checked(saved(tmp_path, graph, table=noise(130, 4))).report.engine.profiles[0]
    assert profile["x"].model_dump() == span([1, 1, 4], [4, 128, 4], [8, 128, 4])


@pytest.mark.parametrize(
    ("profile", "mention"),
    [
        ({"x": span([1, 3, 2, 2], [1, 3, 9, 9], [1, 3, 9, 9])}, "profile's min"),
        ({"x": span([1, 1, 9, 9], [1, 3, 9, 9], [1, 3, 9, 9])}, "cannot go from"),
        ({"x": span([1], [1], [1])}, "cannot go from"),
        ({"z": span([1], [1], [1])}, "nearest: x"),
    ],
)
def test_an_impossible_profile_is_refused(convolution, profile, mention):
    convert(convolution, tensorrt={"profiles": [profile]}).failed("invalid_options", mention)


def test_several_profiles_build_and_the_trtexec_line_repeats_them(convolution):
    profiles = [{"x": span([1, 3, 8, 8], [n, 3, 9, 9], [n, 3, 16, 16])} for n in (1, 5)]
    settings = {
        "profiles": profiles,
        "workspace_bytes": 2**28,
        "version_compatible": True,
        "hardware_compatibility": "ampere_plus",
    }

    engine = checked(convolution, tensorrt=settings).passed().report.engine

    assert (engine.built, engine.inputs[0].shape) == (True, [None, 3, None, None])
    assert set(shlex.split(engine.trtexec)) >= {
        *("--onnx=model.onnx", "--profile=1", "--maxShapes='x':5x3x16x16", "--noTF32", "--versionCompatible"),
        *("--memPoolSize=workspace:268435456B", "--hardwareCompatibilityLevel=ampere+"),
    }


def test_an_input_that_decides_a_shape_gets_a_profile_of_values(tmp_path):
    path = saved(tmp_path, "g (float[1, 1] x, int64[2] size) => (float[?, ?] y) { y = Expand(x, size) }")
    samples = {"x": noise(1, 1, 1), "size": np.int64([[2, 3]])}
    result = checked(path, samples, {"profiles": [{"size": span([1, 1], [4, 4], [9, 9])}]}, dynamic_batch=False)
    assert result.passed().report.engine.shape_inputs == ["size"]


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
    readiness = convert(path).passed().report.readiness
    assert (readiness.ready, [(each.node, reason in each.reason) for each in readiness.obstacles]) == (
        False,
        [("it", True)],
    )
    checked(path).failed("engine_build_failed")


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


@pytest.mark.parametrize(("error", "verdict"), [(0, "passed"), (1e-2, "failed")])
def test_the_comparison_of_a_runner_with_the_stored_outputs(tmp_path, error, verdict):
    """ONNX Runtime is the runner here. This shows the comparison, not that TensorRT works."""
    graph = "g (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, w) }"
    result = convert(saved(tmp_path, graph, w=noise(3, 3)), tensorrt=True).passed()
    engine = result.report.engine.model_copy(update={"inputs": result.report.inputs})
    trials = [trial_files.read(result.output / "validation.npz", numbers) for numbers in engine.trials]
    runner = OnnxRunner(saved(tmp_path, graph, w=noise(3, 3) * np.float32(1 + error)), 60)

    validation = verify(engine, trials, Options(tensorrt=True), lambda _profile: contextlib.nullcontext(runner))

    assert (validation.verdict, validation.batch_sizes, engine.examples_per_second > 0) == (verdict, [1, 4, 8], True)


def test_the_code_that_needs_a_gpu_fits_the_installed_bindings():
    import tensorrt_lean_bindings as tensorrt
    import tensorrt_rtx

    assert tensorrt.__version__.startswith("11.")
    assert re.search(r"__init__\(self: \S+, logger: \S+ILogger\)", tensorrt.Runtime.__init__.__doc__)
    assert re.search(r"serialized_engine: \S*Buffer", tensorrt.Runtime.deserialize_cuda_engine.__doc__, re.IGNORECASE)
    assert tensorrt.Runtime.engine_host_code_allowed.fset
    inspect.signature(running.TrtRunner).bind("engine", optimization_profile=0)
    inspect.signature(running.TrtRunner.infer).bind("self", {}, check_inputs=False)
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        *({"tensorrt": True, "precision": precision} for precision in ("fp32", "fp16", "bf16", "int8")),
        {"tensorrt": {"version_compatible": True, "tf32": True}},
        {"tensorrt": {"hardware_compatibility": "same_compute_capability"}},
    ],
    ids=str,
)
def test_an_engine_is_built_run_and_compared_in_a_confined_process(tmp_path, options):
    np.savez(tmp_path / "samples.npz", image=np.abs(noise(16, 28, 28, 1)))

    result = modelkiln.convert(EXAMPLE, tmp_path, options, samples=tmp_path / "samples.npz")

    engine = result.report.engine
    assert (result.path.name, engine.validation.verdict, engine.validation.batch_sizes) == (
        "model.plan",
        "passed",
        [1, 4, 8],
    )
    assert engine.gpu and engine.latency_ms > 0
