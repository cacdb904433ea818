"""The one check, on runners that belong to no format."""

import numpy as np
import pytest

from modelkiln.contract.report import Validation
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.core import trial_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.trial import Call, Trial
from tests.onnx_models import saved
from tests.support import noise

TOLERANCES = {"exact": Tolerance(), **{name: Tolerance(loss=limits) for name, limits in LOSS_LIMITS.items()}}


class RunningSum:
    def __init__(self, first=0, kept=1):
        self.first, self.kept = first, kept

    def reset(self):
        self.total = np.float32(self.first)

    def run(self, feed, names):
        self.total = self.kept * self.total + feed["x"]
        return {"y": self.total}


class Function:
    def __init__(self, function):
        self.function = function

    def reset(self):
        pass

    def run(self, feed, names):
        return {"y": self.function(feed["x"])}


def recorded(original, *sequences):
    trials = []
    for number, sequence in enumerate(sequences):
        original.reset()
        trials.append(Trial(f"sequence {number}", [Call({"x": x}, original.run({"x": x}, ["y"])) for x in sequence]))
    return trials


def verdict_of(original, candidate, trials, tolerance):
    validation = Validation(verdict="not_run")
    check(original, candidate, trials, tolerance).write_into(validation)
    return validation


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_a_trial_is_a_sequence_of_calls_from_the_first_state_and_is_stored_whole(tmp_path, tolerance):
    trial_files.write(tmp_path / "trials.npz", recorded(RunningSum(), noise(12, 2, 30), noise(3, 2, 30, seed=1)))
    trials = trial_files.read(tmp_path / "trials.npz", [0, 1])
    assert [len(trial.calls) for trial in trials] == [12, 3]

    def reason(candidate):
        return verdict_of(RunningSum(), candidate, trials, TOLERANCES[tolerance]).reason

    assert reason(RunningSum()) is None
    assert "on call 1 of trial 0" in reason(RunningSum(first=1))
    assert "on call 2 of trial 0" in reason(RunningSum(kept=0))


@pytest.mark.parametrize(("error", "verdict"), [(2e-8, "passed"), (1e-4, "failed")])
def test_a_silent_call_may_have_the_rounding_of_its_sequence_and_no_more(error, verdict):
    trials = recorded(Function(np.copy), [np.zeros(8, np.float32), *noise(5, 8)])
    candidate = Function(lambda x: x if x.any() else x + np.float32(error))
    assert verdict_of(None, candidate, trials, Tolerance()).verdict == verdict


def test_a_model_may_be_several_graphs(tmp_path):
    def graph(name, operator):
        (tmp_path / name).mkdir()
        runner = OnnxRunner(saved(tmp_path / name, f"g (float[N] x) => (float[N] y) {{ y = {operator}(x) }}"), 60)
        return lambda x: runner.run({"x": x}, ["y"])["y"]

    encoder, decoder = graph("encoder", "Abs"), graph("decoder", "Neg")
    trials = recorded(Function(lambda x: -np.abs(x)), [noise(9)])

    assert verdict_of(None, Function(lambda x: decoder(encoder(x))), trials, Tolerance()).verdict == "passed"
    assert verdict_of(None, Function(lambda x: encoder(decoder(x))), trials, Tolerance()).verdict == "failed"


@pytest.mark.parametrize(("wrong_in_each", "verdict"), [(1, "passed"), (2, "failed")])
def test_the_classes_that_a_reduced_model_gets_wrong_add_up_over_its_trials(wrong_in_each, verdict):
    classes = np.arange(150) % 7
    trials = recorded(Function(np.copy), [classes], [classes], [classes])
    candidate = Function(lambda x: x + (np.arange(len(x)) < wrong_in_each))

    validation = verdict_of(None, candidate, trials, TOLERANCES["fp16"])

    assert (validation.verdict, validation.outputs[0].top1_agreement) == (verdict, 1 - wrong_in_each / 150)
    assert verdict_of(None, candidate, trials, Tolerance()).verdict == "failed"


@pytest.mark.parametrize("tolerance", TOLERANCES)
def test_every_tolerance_refuses_another_shape_or_nan_and_notices_a_weak_output(tolerance):
    tolerance, trials = TOLERANCES[tolerance], recorded(Function(np.copy), [noise(4, 50)])
    for fault in (lambda x: x[:, :1], lambda x: np.where(x == x.max(), np.nan, x)):
        assert verdict_of(None, Function(fault), trials, tolerance).verdict == "failed"
    assert check(None, Function(np.copy), trials, tolerance).weak_outputs == {}

    constant = Function(np.ones_like)
    assert check(None, constant, recorded(constant, [noise(4, 50)]), tolerance).weak_outputs == {"y": "constant"}


def test_a_sigmoid_that_is_too_small_to_be_compared_is_weak_and_not_silently_right():
    trials = recorded(Function(lambda x: np.abs(x) * np.float32(1e-9)), [noise(4, 50)])
    comparison = check(None, Function(np.zeros_like), trials, Tolerance(approximated={"y"}))
    assert comparison.weak_outputs == {"y": "too close to zero"}
