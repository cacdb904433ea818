"""Put an engine through the check, on the original's stored outputs, and time it."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from modelkiln.contract.options import Options
from modelkiln.contract.report import Engine, TensorSpec, Validation
from modelkiln.contract.steps import ENGINE
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import median_ms
from modelkiln.conversion.core.original import Rounding
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.state_loop import StateLoop
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Call, Trial, calls_of

_TF32_STEP = 2**-10
_TIMED_RUNS = 200
_TIMING_SECONDS = 2
_WITHOUT_STATE = InputShapes({})


class TimedRunner(Runner, Protocol):
    """A runner on a GPU, which can time itself there."""

    def gpu_latency_ms(self, runs: int) -> float:
        """The median time on the GPU's own clock, for the inputs that the last run left there."""


def verify(
    engine: Engine,
    trials: Sequence[Sequence[Trial]],
    options: Options,
    approximated: Collection[str],
    runner_for: Callable[[int], AbstractContextManager[TimedRunner]],
    shapes: InputShapes = _WITHOUT_STATE,
) -> list[str]:
    """Fill in an engine's validation and timings, and return warnings. Each profile's second trial is at opt."""
    resolution = max(engine.rounding_step, _TF32_STEP if options.engine and options.engine.tf32 else 0)
    rounding = Rounding(resolution, engine.output_steps)
    tolerance = Tolerance(options.validation, rounding, approximated, LOSS_LIMITS[options.precision])
    comparisons = []
    try:
        for profile, own in enumerate(trials):
            with runner_for(profile) as runner:
                typed = _WithModelTypes(runner, engine.inputs, own[0].first)
                loop = StateLoop(typed.run, shapes)
                comparisons.append(check(None, loop, own, tolerance))
                if profile == 0 and not comparisons[0].run_failure:
                    (feed,) = deque(loop.graph_feeds(own[1].feeds[:2]), maxlen=1)  # A second call has some state.
                    _time(engine, runner, typed.engine_feed(feed), list(own[1].first.expected))
    except RunError as error:
        engine.validation = Validation(verdict="failed", reason=f"It does not run: {str(error).rstrip('.')}.")
        return []
    every, comparison = [trial for own in trials for trial in own], sum(comparisons[1:], comparisons[0])
    batch_sizes = sorted({_examples_in(call.feed) for call in calls_of(every)})
    engine.validation = Validation(verdict="not_run", trials=len(every), batch_sizes=batch_sizes)
    comparison.write_into(engine.validation)
    return comparison.warnings(ENGINE)


class _WithModelTypes:
    """An engine behind the model's own types. An engine has float32 where the model has float64."""

    def __init__(self, runner: Runner, inputs: Sequence[TensorSpec], example: Call) -> None:
        self._runner, self._inputs, self._example = runner, inputs, example

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._runner.run(self.engine_feed(feed), names)
        return {name: array.astype(self._example.expected.get(name, array).dtype) for name, array in results.items()}

    def engine_feed(self, feed: Tensors) -> Tensors:
        return {spec.name: feed[spec.name].astype(spec.dtype, order="C") for spec in self._inputs}


def _examples_in(feed: Tensors) -> int:
    widest = max(feed.values(), key=lambda array: array.ndim)
    return len(widest) if widest.ndim > 1 else 1


def _time(engine: Engine, runner: TimedRunner, feed: Tensors, names: Sequence[str]) -> None:
    engine.latency_ms = median_ms(lambda: runner.run(feed, names), most=_TIMED_RUNS, seconds=_TIMING_SECONDS)
    runs = min(_TIMED_RUNS, math.ceil(1000 * _TIMING_SECONDS / engine.latency_ms))
    engine.gpu_latency_ms = runner.gpu_latency_ms(runs)
    engine.examples_per_second = round(1000 * _examples_in(feed) / engine.latency_ms, 1)
