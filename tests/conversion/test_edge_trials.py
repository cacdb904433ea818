"""Edge trials: a fault that ordinary inputs do not show is found, and then left out or named in a warning."""

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.build.candidate_runner import CandidateRunner
from modelkiln.conversion.core.errors import RunOutOfMemory
from modelkiln.conversion.passes import OPTIMISATIONS
from tests.conversion.graphs import frozen
from tests.onnx_models import saved
from tests.support import convert, noise

REALS = "g (float[N, 6] x) => (float[N, 6] y)"
IDS = "g (int64[N, 6] x) => (int64[N, 6] y)"
SEQUENCES = "g (float[N, 1, T] x) => (float[N, 1, U] y)"
SETTING = "g (float[N, 6] x, int64 mode) => (float[N, 6] y)"
LENGTH = "n = Shape<start = 2>(x) "
ONE = "<float k = {1}, float zero = {0}>"


# The upload, an export that is right on ordinary inputs, and the trial that tells them apart.
SLIPS = {
    "zeros": (
        REALS + "{ y = Sign(x) }",
        REALS + "{ size = Abs(x) y = Div(x, size) }",
        "all zero",
    ),
    "halves": (
        REALS + "{ y = Round(x) }",
        REALS + "<float half = {0.5}> { up = Add(x, half) y = Floor(up) }",
        "halves",
    ),
    "ties": (
        "g (float[N, 6] x) => (int64[N, 1] y) { y = ArgMax<axis = 1>(x) }",
        "g (float[N, 6] x) => (int64[N, 1] y) { y = ArgMax<axis = 1, select_last_index = 1>(x) }",
        "ties",
    ),
    "a marker": (
        REALS + "<float k = {-999}, float zero = {0}> { m = Equal(x, k) y = Where(m, zero, x) }",
        REALS + "<float k = {-999}> { m = Equal(x, k) y = Where(m, k, x) }",
        "hold -999",
    ),
    "NaN": (
        REALS + ONE + "{ m = IsNaN(x) y = Where(m, zero, x) }",
        REALS + ONE + "{ m = IsNaN(x) y = Where(m, k, x) }",
        "hold nan",
    ),
    "a far threshold": (
        REALS + "<float k = {70000}> { y = Min(x, k) }",
        REALS + "<float k = {80000}> { y = Min(x, k) }",
        "80000",
    ),
    "overflow": (
        REALS + "{ y = Softplus(x) }",
        REALS + ONE + "{ e = Exp(x) s = Add(e, k) y = Log(s) }",
        "10,000",
    ),
    "an epsilon": (
        REALS + "<float k = {1e-12}> { q = ReduceSumSquare<axes = [1]>(x) s = Add(q, k) n = Sqrt(s) y = Div(x, n) }",
        REALS + "<float k = {1e-7}> { q = ReduceSumSquare<axes = [1]>(x) s = Add(q, k) n = Sqrt(s) y = Div(x, n) }",
        "0.0001",
    ),
    "large integers": (
        IDS + "<int64 k = {1000}> { q = Div(x, k) y = Add(q, x) }",
        IDS + "<float k = {1000}> { f = Cast<to = 1>(x) r = Div(f, k) q = Cast<to = 7>(r) y = Add(q, x) }",
        "2^24",
    ),
    "int32": (
        IDS + "{ y = Neg(x) }",
        IDS + "{ s = Cast<to = 6>(x) n = Neg(s) y = Cast<to = 7>(n) }",
        "2^31",
    ),
    "an empty mask": (
        "g (float[N, 40] x, bool[N, 40] m) => (float[N, 40] y) <float k = {-1e9}>{ s = Where(m, x, k) y = Softmax(s) }",
        "g (float[N, 40] x, bool[N, 40] m) => (float[N, 40] y) <float k = {-inf}>{ s = Where(m, x, k) y = Softmax(s) }",
        "masks that are all 0",
    ),
    "a mode": (
        SETTING + "<int64 k = {-7}> { m = Equal(mode, k) n = Neg(x) y = Where(m, n, x) }",
        SETTING + "<int64 k = {-7}> { m = Equal(mode, k) n = Abs(x) y = Where(m, n, x) }",
        "mode at -7",
    ),
    "a long input": (
        SEQUENCES + "<int64[1] k = {90}> {" + LENGTH + "m = Greater(n, k) h = Neg(x) y = Where(m, h, x) }",
        SEQUENCES + "<int64[1] k = {90}> {" + LENGTH + "m = GreaterOrEqual(n, k) h = Neg(x) y = Where(m, h, x) }",
        "T at 90",
    ),
    "the least size": (
        SEQUENCES + "<int64[1] a = {-3}, int64[1] b = {99999}, int64[1] c = {2}> { y = Slice(x, a, b, c) }",
        SEQUENCES + "<int64[1] k = {3}, int64[1] c = {2}> {" + LENGTH + "a = Sub(n, k) y = Slice(x, a, n, c) }",
        "T at 2",
    ),
}


@pytest.mark.parametrize(("upload", "export", "trial"), SLIPS.values(), ids=SLIPS)
def test_a_fault_that_shows_only_at_an_edge_is_named_in_a_warning(tmp_path, exported_as, upload, export, trial):
    path = saved(tmp_path, upload)
    right = convert(path).passed().report
    assert (right.validation.edge_differences, right.validation.edge_trials > 3) == ([], True)
    exported_as(export)

    result = convert(path).passed()

    assert any(trial in each for each in result.report.validation.edge_differences), result.report.validation
    assert any("but differs on" in warning for warning in result.report.warnings)


def test_the_differing_trial_is_stored_and_strict_fails_the_job(tmp_path, exported_as):
    upload, export, _ = SLIPS["a marker"]
    path = saved(tmp_path, upload)
    convert(path, validation={"strict": True}).passed()
    exported_as(export)

    result = convert(path, validation={"strict": True}).failed("validation_failed", "strict", "-999")

    assert result.report.validation.verdict == "failed"
    assert {entry.key: entry.value for entry in result.model.metadata_props}["modelkiln.validation"] == "failed"
    with np.load(result.output / "validation.npz") as stored:
        assert (stored["s3/in/x"] == -999).any()


def test_strict_fails_on_an_assumption_until_an_option_settles_it(tmp_path):
    graph = "g (float[4, 3] x) => (float[4, 3] y) { y, a, b = BatchNormalization<training_mode = 1>(x, k, c, m, v) }"
    k, c, m, v = np.abs(noise(4, 3)) + 1
    path, strict, x = saved(tmp_path, graph, k=k, c=c, m=m, v=v), {"strict": True}, noise(4, 3, seed=1)
    convert(path, validation=strict).failed("validation_failed", "inference_mode")
    running = convert(path, validation=strict, inference_mode=True).passed().only_output(x)
    np.testing.assert_allclose(running, (x - m) / np.sqrt(v) * k + c, atol=1e-4)
    own = convert(path, validation=strict, inference_mode=False).passed("batch_kept").only_output(x)
    np.testing.assert_allclose(own, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * k + c, atol=1e-3)


def test_a_step_that_spoils_only_an_edge_is_left_out(tmp_path, monkeypatch):
    class LastIndexPass(ir.passes.InPlacePass):
        def call(self, model):
            model.graph[0].attributes.add(ir.AttrInt64("select_last_index", 1))
            return ir.passes.PassResult(model, modified=True)

    monkeypatch.setitem(OPTIMISATIONS, "trip counts for loops", LastIndexPass)
    result = convert(saved(tmp_path, SLIPS["ties"][0])).passed("step_left_out")
    assert "Left out trip counts for loops" in result.said
    assert result.report.validation.edge_differences == []
    assert result.only_output(np.ones((1, 6), np.float32)).item() == 0


def test_the_range_that_a_model_normalises_is_among_the_ordinary_trials(tmp_path, exported_as):
    def squashed(spread):
        return REALS + f"<float m = {{-3000}}, float s = {{{spread}}}> {{ c = Sub(x, m) n = Div(c, s) y = Tanh(n) }}"

    path = saved(tmp_path, squashed(2))
    convert(path).passed()
    exported_as(squashed(2.1))
    convert(path).failed("validation_failed", "normalises")


def test_many_samples_are_tried_from_end_to_end_and_at_their_extremes(tmp_path, exported_as):
    path, samples = saved(tmp_path, REALS + "{ y = Identity(x) }"), np.abs(noise(5000, 6))
    exported_as(REALS + "{ y = Abs(x) }")
    convert(path, {"x": samples}).passed()
    samples[1234, 2] = -1
    convert(path, {"x": samples}).failed("validation_failed", "1234")


def test_an_input_that_decides_a_size_or_a_loop_gets_no_value_that_would_not_end(tmp_path):
    graph = """g (float[1] x, int64 count) => (float[K] y) <float[1] k = {50}, int64 zero = {0}, int64 one = {1}> {
        go = Less(x, k)
        grown = Loop("", go, x) <body = body (int64 i, bool[1] was, float[1] v) => (bool[1] again, float[1] w) {
            size = Abs(v)
            w = Add(size, size)
            again = Less(w, k)
        }>
        steps = Range(zero, count, one)
        reals = Cast<to = 1>(steps)
        y = Add(reals, grown)
    }"""
    report = convert(saved(tmp_path, graph)).passed().report
    assert (report.validation.edge_trials > 0, report.validation.edge_differences) == (True, [])


def test_an_output_size_that_only_an_edge_contradicts_is_not_declared(tmp_path):
    graph = """g (float[N, T] x) => (float[N, 3] y) <int64[1] a = {0}, int64[1] b = {3}, int64[1] c = {1}>
        { y = Slice(x, a, b, c) }"""
    assert isinstance(convert(saved(tmp_path, graph)).passed().report.outputs[0].shape[1], str)


def test_a_state_that_carries_the_batch_unnamed_gets_the_batchs_size(tmp_path):
    graph = """g (float[?, ?] x, float[2, ?, 1] state) => (float[3, ?, 1] y) <int64[1] first = {0}> {
        mean = ReduceMean<axes = [1]>(x)
        new = Unsqueeze(mean, first)
        y = Concat<axis = 0>(state, new)
    }"""
    assert convert(saved(tmp_path, graph)).passed().report.validation.batch_sizes == [1, 4, 8]


def test_a_picture_smaller_than_a_kernel_is_no_difference(tmp_path):
    path = frozen(tmp_path, lambda x: tf.nn.conv2d(x, noise(3, 3, 4, 2), 1, "VALID"), None, None, None, 4)
    assert convert(path).passed().report.warnings == []


def test_a_batch_is_not_freed_when_only_an_edge_shows_that_its_rows_form_one_list(tmp_path):
    graph = """g (float[1, 5] x) => (float[1, 5] y, int64[2, K] places) <float k = {30}>
        { y = Neg(x) over = Greater(x, k) places = NonZero(over) }"""
    assert convert(saved(tmp_path, graph)).passed("batch_kept").report.inputs[0].shape == [1, 5]


def test_a_list_beside_the_batch_is_tried_empty(tmp_path, exported_as):
    head = "g (float[N, 2] x, float[K, 2] boxes) => (float[N, 2] y) <int64[1] first = {0}>"
    path = saved(tmp_path, head + "{ s = ReduceSum(boxes, first) y = Add(x, s) }")
    exported_as(head + "{ s = ReduceSum(boxes, first) a = Gather(boxes, first) b = Sub(a, a) y = Sum(x, s, b) }")
    assert ["K at 0" in each for each in convert(path).passed().report.validation.edge_differences] == [True]


def test_a_batch_that_mixes_rows_only_on_a_marker_stays_or_is_refused(tmp_path):
    graph = """g (float[4, 3] x) => (float[4, 3] y) <float missing = {-999}>
        { is = Equal(x, missing) most = ReduceMax<axes = [0]>(x) y = Where(is, most, x) }"""
    path = saved(tmp_path, graph)
    assert convert(path).passed("batch_kept").report.warnings == []
    convert(path, dynamic_batch=True).failed("invalid_options", "ReduceMax")
    (suggestion,) = convert(path, inputs="x[rows,3]").failed("invalid_options").error.details["suggested_options"]
    convert(path, **({"inputs": "x[rows,3]"} | suggestion)).passed()


def test_integers_are_tried_near_a_large_offset_that_is_taken_from_them(tmp_path, exported_as):
    head = "g (int64[N, 6] x) => (float[N, 6] y) "
    exact = "<int64 k = {1700000000}> { s = Sub(x, k) f = Cast<to = 1>(s) y = Tanh(f) }"
    path = saved(tmp_path, head + exact)
    convert(path).passed()
    exported_as(head + "<float k = {1700000000}> { f = Cast<to = 1>(x) s = Sub(f, k) y = Tanh(s) }")
    convert(path).failed("validation_failed", "normalises")


def test_a_run_that_times_out_ends_the_edge_trials_with_a_warning(tmp_path):
    graph = """g (float[N, 6] x) => (float[N, 6] y) <float tiny = {1e-12}, bool go = {1}> {
        size = Abs(x) largest = ReduceMax<keepdims = 0>(size) positive = Add(largest, tiny)
        inverse = Reciprocal(positive) count = Cast<to = 7>(inverse)
        y = Loop(count, go, x) <body = body (int64 i, bool on, float[N, 6] v) => (bool again, float[N, 6] w) {
            again = Identity(on) w = Identity(v)
        }>
    }"""
    (warning,) = convert(saved(tmp_path, graph), limits=StepLimits(trial_seconds=1)).passed().report.warnings
    assert 'did not finish in time on "inputs that are all zero"' in warning


def test_an_edge_trial_that_runs_out_of_memory_gets_a_warning_and_the_others_go_on(tmp_path, monkeypatch):
    path, usual = saved(tmp_path, "g (float[N, 6] x) => (float[N, 6] y) { y = Tanh(x) }"), CandidateRunner.run

    def run(runner, feed, names):
        if not feed["x"].any():
            raise RunOutOfMemory("Failed to allocate")
        return usual(runner, feed, names)

    count = convert(path).passed().report.validation.edge_trials
    monkeypatch.setattr(CandidateRunner, "run", run)
    report = convert(path).passed().report
    (warning,) = report.warnings
    assert 'ran out of memory on "inputs that are all zero"' in warning
    assert report.validation.edge_trials == count - 1
