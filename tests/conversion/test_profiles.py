"""An engine's optimisation profiles, and the check of the ONNX model at their shapes."""

import shlex

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.conversion.core import trial_files
from modelkiln.conversion.sources.onnx.exporter import OnnxExporter
from tests.onnx_models import parse, saved
from tests.support import checked, convert, noise

CONVOLUTION = "g (float[N, 3, H, W] x) => (float[N, 2, ?, ?] y) { y = Conv(x, w) }"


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
    low, best, high = (1, 2, 28, 28), (4, 2, 220, 220), (8, 2, 508, 508)
    assert [trial.first.expected["y"].shape for trial in trials] == [low, best, high, best, best]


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


def profile_of(result):
    return {name: each.model_dump() for name, each in result.passed().report.engine.profiles[0].items()}


def test_a_mask_with_symbols_of_its_own_starts_at_a_batch_of_one(tmp_path):
    graph = """g (int64[B, T] ids, float[M, S] mask) => (float[] y) <int64[1] last = {2}> {
        rows = Gather(table, ids)
        kept = Unsqueeze(mask, last)
        y = Mul(rows, kept)
    }"""
    profile = profile_of(checked(saved(tmp_path, graph, table=noise(50, 4))))
    assert profile["ids"] == profile["mask"] == span([1, 1], [4, 128], [8, 512])


@pytest.mark.parametrize(
    ("body", "reading", "best"),
    [
        ("y = MatMul(x, w)", "a batch of series", [4, 128, 3]),
        ("m = ReduceMean<axes = [0, 1]>(x) c = Sub(x, m) y = MatMul(c, w)", "one picture", [224, 224, 3]),
    ],
)
def test_two_free_axes_before_three_channels_are_told_apart_by_running(tmp_path, body, reading, best):
    result = convert(saved(tmp_path, f"g (float[?, ?, 3] x) => (float[] y) {{ {body} }}", w=noise(3, 2)), tensorrt=True)
    assert (profile_of(result)["x"]["opt"], f"taken for {reading}" in result.said) == (best, True)


EXPAND = "g (float[1, 1] x, int64[{}] size) => (float[] y) {{ y = Expand(x, size) }}"


def test_a_shape_inputs_range_is_derived_and_reported(tmp_path):
    result = checked(saved(tmp_path, EXPAND.format(2)), dynamic_batch=False)
    assert profile_of(result)["size"] == span([1, 1], [128, 128], [512, 512])
    assert "size, whose values decide a shape, from [1, 1] to [512, 512]" in result.said


def test_a_shape_inputs_range_comes_from_samples_or_is_asked_for(tmp_path):
    path = saved(tmp_path, EXPAND.format(3))
    convert(path, tensorrt=True, dynamic_batch=False).failed("needs_options", "size", "tensorrt.profiles")

    samples = {"x": noise(3, 1, 1), "size": np.int64([[2, 3, 4], [1, 9, 4], [5, 2, 4]])}
    assert profile_of(checked(path, samples, dynamic_batch=False))["size"] == span([1, 2, 4], [2, 3, 4], [5, 9, 4])


@pytest.fixture
def exported_as(monkeypatch):
    """Makes the exporter give another graph, whatever was uploaded."""
    export = OnnxExporter.export

    def install(graph):
        def export_wrongly(*arguments, **keywords):
            result = export(*arguments, **keywords)
            result.model.graph = ir.from_proto(parse(graph)).graph
            return result

        monkeypatch.setattr(OnnxExporter, "export", export_wrongly)

    return install


SERIES = "g (float[N, T] x) => (float[N, T] y) <int64[1] limit = {{200}}> {{ {} }}"


def test_a_model_that_is_wrong_only_at_a_profiles_shapes_fails(tmp_path, exported_as):
    path = saved(tmp_path, SERIES.format("y = Neg(x)"))
    exported_as(SERIES.format("t = Shape<start = 1>(x) short = Less(t, limit) n = Neg(x) y = Where(short, n, x)"))
    convert(path).passed()

    result = convert(path, tensorrt=True).failed("validation_failed", "profile's max", "[8, 512]")

    metadata = {entry.key: entry.value for entry in onnx.load(result.output / "model.onnx").metadata_props}
    assert (result.report.validation.verdict, metadata["modelkiln.validation"]) == ("failed", "failed")
    assert not (result.output / "triton.zip").exists()


def test_where_only_the_original_runs_a_derived_profile_shrinks_and_a_given_one_fails(tmp_path, exported_as):
    path = saved(tmp_path, SERIES.format("y = Neg(x)"))
    body = """t = Shape<start = 1>(x) first = Sub(t, t) zeros = ConstantOfShape(limit)
        part = Slice(zeros, first, t) y = Sub(part, x)"""
    exported_as(SERIES.format(body))

    result = convert(path, tensorrt=True)
    assert (profile_of(result)["x"]["max"], "but the ONNX model does not" in result.said) == ([8, 128], True)

    asked = {"profiles": [{"x": span([1, 1], [1, 9], [1, 300])}]}
    assert convert(path, tensorrt=asked).failed("validation_failed", "[1, 300]").report.validation.verdict == "failed"


def test_fp16_keeps_what_overflows_only_at_the_profiles_largest_shape(tmp_path):
    graph = """g (float[N, T] x) => (float[N, 1] y) <int64[1] last = {1}, float k = {400}> {
        [scale] a = Mul(x, k)
        [total] b = ReduceSum(a, last)
        y = Log(b)
    }"""
    path, samples = saved(tmp_path, graph), {"x": np.abs(noise(9, 8)) + 0.5}

    def kept(**options):
        reduction = convert(path, samples, precision="fp16", **options).passed().report.reduction
        return [each.node for each in reduction.kept_in_fp32 if each.reason == "overflow"]

    assert ("total" in kept(), "total" in kept(tensorrt=True)) == (False, True)
