"""Compare an engine with the original's stored outputs, and time it."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from modelkiln.contract.options import Options
from modelkiln.contract.report import Engine, Validation
from modelkiln.conversion.check.accuracy import check_outputs, validation_from
from modelkiln.conversion.check.weakness import weakness
from modelkiln.conversion.core.onnx_runner import median_ms
from modelkiln.conversion.core.trial_files import StoredTrial
from modelkiln.conversion.sources.interface import RunError, Tensors

_TF32_STEP = 2**-10
_TIMED_RUNS = 200
_TIMING_SECONDS = 2


class Runner(Protocol):
    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors: ...

    def gpu_latency_ms(self, runs: int) -> float: ...


def verify(
    engine: Engine,
    trials: Sequence[Sequence[StoredTrial]],
    options: Options,
    approximated: Collection[str],
    runner_for: Callable[[int], AbstractContextManager[Runner]],
) -> Validation:
    """Run and compare an engine. `trials` has each profile's, the second at opt. The timings go into `engine`."""
    actual: list[Tensors] = []
    try:
        for profile, own in enumerate(trials):
            with runner_for(profile) as runner:
                actual += [
                    _in_the_originals_types(runner.run(_feed(engine, trial), list(trial.expected)), trial)
                    for trial in own
                ]
                if profile == 0:
                    _time(engine, runner, own[1])
    except RunError as error:
        return Validation(verdict="failed", reason=f"It does not run: {str(error).rstrip('.')}.")
    every = [trial for own in trials for trial in own]
    resolution = max(engine.rounding_step, _TF32_STEP if options.engine and options.engine.tf32 else 0)
    checks = check_outputs(
        [trial.expected for trial in every],
        actual,
        options.precision,
        options.validation,
        approximated,
        resolution,
        engine.output_steps,
    )
    facts = Validation(
        verdict="not_run", trials=len(every), batch_sizes=sorted({_examples_in(trial) for trial in every})
    )
    return validation_from(checks, facts)


def weak_checks(trials: Sequence[StoredTrial]) -> list[str]:
    """A warning for each output whose agreement shows little. An engine has no inner tensors to look at instead."""
    return [
        f"The engine's check of {name} is weak: it was {weak} on every input tried. Send `samples` of real inputs."
        for name in trials[0].expected
        if (weak := weakness([trial.expected[name] for trial in trials]))
    ]


def _feed(engine: Engine, trial: StoredTrial) -> Tensors:
    """An engine has float32 where the model has float64."""
    return {spec.name: trial.feed[spec.name].astype(spec.dtype, order="C") for spec in engine.inputs}


def _in_the_originals_types(results: Tensors, trial: StoredTrial) -> Tensors:
    return {name: array.astype(trial.expected[name].dtype) for name, array in results.items()}


def _examples_in(trial: StoredTrial) -> int:
    widest = max(trial.feed.values(), key=lambda array: array.ndim)
    return len(widest) if widest.ndim > 1 else 1


def _time(engine: Engine, runner: Runner, trial: StoredTrial) -> None:
    feed, names = _feed(engine, trial), list(trial.expected)
    engine.latency_ms = median_ms(lambda: runner.run(feed, names), most=_TIMED_RUNS, seconds=_TIMING_SECONDS)
    runs = min(_TIMED_RUNS, math.ceil(1000 * _TIMING_SECONDS / engine.latency_ms))
    engine.gpu_latency_ms = runner.gpu_latency_ms(runs)
    engine.examples_per_second = round(1000 * _examples_in(trial) / engine.latency_ms, 1)
