"""Prove an original that runs from files or graphs of our making, by running the untouched upload beside it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.runner import OutputsOnly
from modelkiln.conversion.core.trial import Trial

_MAX_TRIALS = 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UploadComparison:
    """How the untouched upload compares with the original."""

    has_run: bool | None  # None if there is nothing to prove, or no way to load it without our edits.
    fault: str | None = None
    warning: str | None = None
    explanation: str | None = None


def compare_with_upload(reference: Reference, trials: Sequence[Trial], tolerance: Tolerance) -> UploadComparison:
    """Run the untouched upload on a few of the trials, at its own batch size."""
    try:
        untouched = reference.original.untouched()
        if untouched is None:
            return UploadComparison(None)
        cause = untouched.differs_because
        comparison = check(
            OutputsOnly(reference),
            untouched.runner,
            [reference.at_own_batch(trial) for trial in trials[:_MAX_TRIALS]],
            replace(tolerance, loss=LOSS_LIMITS["int8"]) if cause else tolerance,
        )
    except RunOutOfMemory:
        raise
    except RunError as error:
        _log.warning("The untouched upload cannot be loaded: %s", error)
        return UploadComparison(False)
    mismatch = comparison.mismatch
    if comparison.run_failure:
        _log.warning("The untouched upload does not run: %s", mismatch)
        return UploadComparison(False)
    if not cause:
        fault = f"Our edits to the upload change its results. In the untouched upload, {mismatch}" if mismatch else None
        return UploadComparison(True, fault=fault)
    if mismatch:
        warning = f"{cause} and the ONNX model does not, so their outputs differ. In the upload, {mismatch}"
        return UploadComparison(True, warning=warning)
    largest = max(result.difference.max_abs_error for result in comparison.output_results)
    explanation = f"{cause} and the ONNX model does not. That moves the outputs by up to {largest:.3g}."
    return UploadComparison(True, explanation=explanation)
