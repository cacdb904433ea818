"""The check of a model with state, and faults that it must not let through."""

import numpy as np
import pytest

from modelkiln.conversion.core.errors import RunError
from tests.conversion.toy_state import (
    GROWING,
    PAIR,
    TWO_PIECES,
    converted_toy,
    delay_line,
    history,
    two_pieces,
    warm_up,
)
from tests.support import assert_close, noise


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return lambda *parts, **options: converted_toy(tmp_path, monkeypatch, *parts, **options)


def test_state_is_paired_in_the_report_and_each_row_of_a_freed_batch_is_a_stream_of_its_own(toy):
    converted = toy(two_pieces, PAIR, TWO_PIECES.format("new_a", "new_b")).passed()

    assert [(pair.input, pair.output) for pair in converted.report.state] == [("a", "a2"), ("b", "b2")]
    assert {tuple(spec.shape) for spec in converted.report.inputs + converted.report.outputs} == {("batch", 4)}
    assert (converted.report.warnings, converted.report.independent_rows) == ([], True)
    assert converted.report.validation.longest_sequence >= 32
    assert_close(np.load(converted.output / "initial_state.npz")["b"], PAIR[1])
    xs, state = noise(5, 3, 4), PAIR
    for x, result in zip(xs, converted.stream([{"x": x} for x in xs]), strict=True):
        y, *state = two_pieces(x, *state)
        assert_close(result["y"], y)


@pytest.mark.parametrize(
    ("updates", "initial", "call"),
    [
        pytest.param(("new_a", "new_b"), [PAIR[0] * np.float32(1.01), PAIR[1]], 1, id="a first value off by 1%"),
        pytest.param(("new_a", "new_b"), PAIR[::-1], 1, id="swapped first values"),
        pytest.param(("new_b", "new_a"), PAIR, 2, id="a swapped pair"),
        pytest.param(("a", "new_b"), PAIR, 2, id="a missed update"),
        pytest.param(("new_a", "b"), PAIR, 2, id="another missed update"),
    ],
)
def test_a_fault_in_the_state_fails(toy, updates, initial, call):
    toy(two_pieces, PAIR, TWO_PIECES.format(*updates), initial).failed("validation_failed", f"on call {call} of")


def test_the_sequence_is_as_long_as_a_delay_line(toy):
    assert toy(*delay_line(150)).passed().report.validation.longest_sequence >= 300
    toy(*delay_line(150, lost=70)).failed("validation_failed", "on call 151 of a long sequence")


def test_the_sequence_takes_a_counter_past_its_limit(toy):
    assert toy(*warm_up(300)).passed().report.warnings == []
    toy(*warm_up(300, "Abs")).failed("validation_failed", "on call 301 of a long sequence")


def test_a_limit_that_no_sequence_reaches_is_a_warning_and_fails_a_strict_check(toy):
    assert "until call 100002 or later" in toy(*warm_up(100_000, "Abs")).passed().said
    toy(*warm_up(100_000), validation={"strict": True}).failed("validation_failed", "is unchecked")


def test_state_that_no_trial_depends_on_is_a_warning(toy):
    text = """g (float[1,4] x, float[1,4] peak) => (float[1,4] y, float[1,4] next) {
        next = Max(peak, x)  y = Div(x, next)
    }"""
    first = [np.full((1, 4), 1e6, np.float32)]
    converted = toy(lambda x, peak: (x / np.maximum(peak, x), np.maximum(peak, x)), first, text).passed()
    assert "The check of peak is weak" in converted.said


def test_samples_are_consecutive_calls(toy):
    xs = noise(20, 4)
    converted = toy(two_pieces, PAIR, TWO_PIECES.format("new_a", "new_b"), samples={"x": xs}).passed()

    stored, state = np.load(converted.output / "validation.npz"), PAIR
    for number, x in enumerate(xs):
        y, *state = two_pieces(x[None], *state)
        assert_close(stored[f"s0{f'.{number}' * bool(number)}/out/y"], y)


def test_state_that_the_rows_share_keeps_the_batch(toy):
    text = """g (float[1,4] x, float[4] mean) => (float[1,4] y, float[4] next) {
        axes = Constant<value_ints=[0]>()  new = ReduceMean<keepdims=0>(x, axes)
        next = Mean(mean, new)  y = Sub(x, mean)
    }"""
    converted = toy(lambda x, mean: (x - mean, (mean + x.mean(0)) / 2), [noise(4)], text).passed("batch_kept")
    assert [spec.shape for spec in converted.report.inputs] == [[1, 4], [4]]


def test_a_batch_that_is_asked_for_is_in_the_first_values_too_and_renaming_leaves_the_state_alone(toy):
    options = {"inputs": [{"name": "x", "shape": [3, 4]}], "rename_inputs": ["frame"], "rename_outputs": ["score"]}
    converted = toy(two_pieces, PAIR, TWO_PIECES.format("new_a", "new_b"), **options).passed()

    assert (converted.names("inputs"), converted.names("outputs")) == (["frame", "a", "b"], ["score", "a2", "b2"])
    assert_close(converted.stream([{"frame": noise(3, 4)}])[0]["score"], two_pieces(noise(3, 4), *PAIR)[0])


def test_state_may_grow(toy):
    converted = toy(history, [noise(1, 0)], GROWING).passed()

    assert [spec.shape for spec in converted.report.inputs] == [["batch", 1], ["batch", "past_length"]]
    assert converted.report.outputs[1].shape == ["batch", "total_length"]
    xs = noise(9, 2, 1)
    assert_close(converted.stream([{"x": x} for x in xs])[-1]["y"], xs.mean(0))


def test_some_calls_in_a_row_differ_in_length(toy):
    """The faulty export takes the last call's length to be this one's."""
    text = """g (float[1,T] x, float[1,1] before) => (float[1,T] y, float[1,1] next) {{
        sum = ReduceSum(x)  shape = Shape<start=1>(x)  length = Cast<to=1>(shape)  {}
    }}"""
    right = text.format("next = Div(sum, length)  y = Add(x, before)")
    wrong = text.format("next = Identity(sum)  mean = Div(before, length)  y = Add(x, mean)")
    model = lambda x, before: (x + before, x.mean(keepdims=True)), [np.zeros((1, 1), np.float32)]

    toy(*model, right, dynamic_batch=False).passed()
    toy(*model, wrong, dynamic_batch=False).failed("validation_failed", "calls of different sizes")


def test_state_is_not_passed_on_first_calls_alone(toy):
    def only_once(x, a, b):
        if a is not PAIR[0]:
            raise RunError("it takes no second call")
        return two_pieces(x, a, b)

    toy(only_once, PAIR, TWO_PIECES.format("a", "b")).failed("validation_failed", "refuses every second call")
