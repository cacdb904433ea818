"""Compare a candidate that is right on ordinary inputs with the original on edge trials."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.contract.report import Validation
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.results import Comparison, Mismatch, described
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core.errors import RunOutOfMemory
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.trial import Trial, calls_of

# Such a convolution has no result. TensorFlow gives one all the same, of the wrong shape.
_SMALLER_THAN_A_KERNEL = re.compile(r"Conv node.*Invalid input shape")


@dataclass
class EdgeResults:
    """The outcome of the edge trials."""

    trials: list[Trial] = field(default_factory=list)
    differences: list[Mismatch] = field(default_factory=list)  # Those without a cause, one for each such trial.
    excused: Comparison = field(default_factory=Comparison)
    omissions: list[str] = field(default_factory=list)  # Warnings about the trials that did not run.

    def write_into(self, validation: Validation) -> None:
        validation.edge_trials = len(self.trials)
        validation.edge_differences += map(str, self.differences)
        self.excused.write_causes_into(validation)

    def warnings(self) -> list[str]:
        warnings = []
        if self.differences:
            inputs = described(self.differences)
            warnings.append(
                f"The ONNX model agrees with the original on ordinary inputs, but differs on {inputs}. "
                f"{self.differences[0]} Do not use it on such inputs."
            )
        return [*warnings, *dict.fromkeys(self.omissions)]


def check_edges(
    original: Runner | None,
    candidate: Runner,
    edges: Iterable[Trial],
    ordinary: Sequence[Trial],
    tolerance: Tolerance,
    seconds: float,
) -> EdgeResults:
    """Check each edge trial by itself. No further one is begun after `seconds`."""
    results, deadline = EdgeResults(), time.monotonic() + seconds
    tolerance = replace(
        tolerance, ordinary_scales={name: _scale(name, ordinary) for name in ordinary[0].first.expected}
    )
    for trial in edges:
        if time.monotonic() > deadline:
            results.omissions.append(f"The model is slow, so only {len(results.trials)} of its edge trials ran.")
            break
        try:
            comparison = check(original, candidate, [trial], tolerance)
        except RunOutOfMemory:
            results.omissions.append(
                f'The ONNX model ran out of memory on "{trial.description}", so that is unchecked.'
            )
            continue
        if comparison.run_failure and _SMALLER_THAN_A_KERNEL.search(comparison.run_failure.description):
            continue
        results.trials.append(trial)
        if mismatch := comparison.mismatch:
            results.differences.append(mismatch)
        else:
            results.excused += comparison
    return results


def _scale(name: str, trials: Sequence[Trial]) -> float:
    """An output's largest value on the ordinary trial where that is least."""
    arrays = [call.expected[name] for call in calls_of(trials) if call.expected[name].dtype.kind == "f"]
    sizes = [float(np.abs(array).max(initial=0, where=np.isfinite(array))) for array in arrays]
    return min(filter(None, sizes), default=0)
