"""Reduced models and engines of a model with state, which are checked on sequences of calls too."""

import contextlib

import numpy as np
import pytest

from modelkiln.contract.options import Options
from modelkiln.contract.steps import Workspace
from modelkiln.conversion.core import trial_files
from modelkiln.conversion.engine.step import fed_back_shapes
from modelkiln.conversion.engine.verification import verify
from tests.conversion.test_engine_check import Engine
from tests.conversion.toy_state import GROWING, PAIR, TWO_PIECES, converted_toy, history, two_pieces
from tests.onnx_models import saved
from tests.support import assert_close, build, noise

WEIGHTS = {"w": noise(4, 8) / 2, "u": noise(8, 8, seed=1) / 4}
RECURRENT = """g (float[1,4] x, float[1,8] h) => (float[1,8] y, float[1,8] next) {
    a = MatMul(x, w)  b = MatMul(h, u)  c = Add(a, b)  next = Tanh(c)  y = Neg(next)
}"""
# In bfloat16, each call alone is right to 0.4%, but the total soon stops growing.
TOTAL = """g (float[1,4] x, float[1,4] total) => (float[1,4] y, float[1,4] next) {
    size = Abs(x)  next = Add(total, size)  y = Sqrt(next)
}"""
RING = """g (float[1,1] x, float[1,5] ring, int64[1] at) => (float[1,1] y, float[1,5] ring2, int64[1] at2) {
    one = Constant<value_ints=[1]>()  five = Constant<value_ints=[5]>()  zero = Constant<value_ints=[0]>()
    end = Add(at, one)  y = Slice(ring, at, end, one)  before = Slice(ring, zero, at, one)
    after = Slice(ring, end, five, one)  ring2 = Concat<axis=1>(before, x, after)  at2 = Mod(end, five)
}"""


def recurrent(x, h):
    h = np.tanh(x @ WEIGHTS["w"] + h @ WEIGHTS["u"])
    return -h, h


def ring(x, kept, at):
    return kept[:, at], np.where(np.arange(5) == at, x, kept), (at + 1) % 5


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return lambda *parts, **options: converted_toy(tmp_path, monkeypatch, *parts, **options)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.01), ("int8", 0.15)])
def test_a_reduced_model_is_calibrated_and_checked_with_its_state_fed_back(toy, precision, error):
    xs, first = noise(200, 4, seed=2), [noise(1, 8) / 4]
    converted = toy(recurrent, first, RECURRENT, samples={"x": xs}, weights=WEIGHTS, precision=precision).passed()

    reduction = converted.report.reduction
    assert (reduction.validation.verdict, reduction.kept_in_fp32) == ("passed", [])
    assert reduction.validation.longest_sequence >= 40
    state = first
    for x, result in zip(xs, converted.stream([{"x": x[None]} for x in xs], reduction.artifact), strict=True):
        y, *state = recurrent(x[None], *state)
        np.testing.assert_allclose(result["y"], y, atol=error)


def test_a_node_whose_error_adds_up_over_the_calls_stays_in_float32(toy):
    def total(x, before):
        return np.sqrt(before + abs(x)), before + abs(x)

    samples = {"x": noise(300, 4)}
    converted = toy(total, [np.zeros((1, 4), np.float32)], TOTAL, samples=samples, precision="bf16").passed()
    assert "next" in [kept.node for kept in converted.report.reduction.kept_in_fp32]


def test_the_check_of_an_engine_feeds_its_state_back(toy, tmp_path):
    text = TWO_PIECES.format("new_a", "new_b")
    converted = toy(two_pieces, PAIR, text, tensorrt=True).passed()
    engine = converted.report.engine.model_copy(update={"inputs": converted.report.inputs})
    trials = [trial_files.read(converted.output / "validation.npz", numbers) for numbers in engine.trials]
    (beside := Workspace(tmp_path / "engine")).root.mkdir()
    beside.upload.symlink_to(converted.output)

    def validation_of(*updates):
        runner = Engine(saved(tmp_path, TWO_PIECES.format(*updates).replace("[1,4]", "[N,4]")), 60)
        shapes = fed_back_shapes(converted.report, beside)
        verify(engine, trials, Options(tensorrt=True), (), lambda _: contextlib.nullcontext(runner), shapes)
        return engine.validation

    assert engine.profiles[0]["a"].max == [8, 4]
    assert (validation_of("new_a", "new_b").verdict, engine.validation.longest_sequence) == ("passed", 32)
    assert "on call 2 of" in validation_of("new_b", "new_a").reason
    assert "on call 2 of" in validation_of("new_a", "b").reason


def test_a_profile_covers_state_that_grows_and_the_caller_may_choose_its_range(toy):
    options = {"tensorrt": {"check": True}}
    report = build(toy(history, [noise(1, 0)], GROWING, **options).passed(), **options).passed().report
    span = report.engine.profiles[0]["past"]
    assert (report.engine.built, report.readiness.ready, span.min, span.max) == (True, True, [1, 0], [8, 31])

    given = {"min": [1, 0], "opt": [4, 5], "max": [8, 10]}
    converted = toy(history, [noise(1, 0)], GROWING, tensorrt={"profiles": [{"past": given}]}).passed()
    assert converted.report.engine.profiles[0]["past"].model_dump() == given
    trials = trial_files.read(converted.output / "validation.npz", converted.report.engine.trials[0])
    assert max(len(trial.calls) for trial in trials) == 11


def test_state_whose_value_decides_a_shape_gets_the_range_that_it_goes_through(toy):
    options = {"tensorrt": {"check": True}, "dynamic_batch": False}
    converted = toy(ring, [noise(1, 5), np.array([2])], RING, **options).passed()
    engine = build(converted, **options).passed().report.engine

    assert (engine.built, engine.profiles[0]["at"].min, engine.profiles[0]["at"].max) == (True, [0], [4])
    xs = noise(7, 1, 1)
    assert_close(converted.stream([{"x": x} for x in xs])[-1]["y"], xs[1])
