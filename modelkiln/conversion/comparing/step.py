"""The `compare` step: give a candidate that was made elsewhere the trials and the verdict that ours get."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Report, Validation
from modelkiln.contract.steps import FAILING_INPUT, Stage, StepRequest, Workspace
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.build.validation import Validator, tolerance_for
from modelkiln.conversion.check.strictness import strict_failure
from modelkiln.conversion.check.tolerance import LOSS_LIMITS
from modelkiln.conversion.check.trials.generation import batch_sizes
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.comparing.alignment import Aligned, CannotMatch, LoadSource, align
from modelkiln.conversion.comparing.given_model import GivenCandidate, GivenModel
from modelkiln.conversion.comparing.leftover_noise import check_leftover_noise
from modelkiln.conversion.core import trial_files
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.state_loop import StateLoop, replay

_ONLY_FOR_CONVERTING = {
    "opset",
    "dynamic_batch",
    "optimize",
    "target",
    "quantization",
    "tensorrt",
    "triton",
    "labels",
    "webhook",
}


def refuse_options_of_a_conversion(options: Options) -> None:
    for key in options.model_dump(exclude_defaults=True, include=_ONLY_FOR_CONVERTING):
        raise ModelkilnError("invalid_options", f"`{key}` does not apply to a comparison.", f"Leave `{key}` out.")
    if options.preprocess.embed:
        raise ModelkilnError("invalid_options", "`preprocess.embed` does not apply to a comparison.", "Leave it out.")


def compare(
    request: StepRequest,
    workspace: Workspace,
    report: Report,
    load: LoadSource,
    samples_for: Callable[[Original], Samples | None],
    begin: Callable[[Stage], None],
) -> None:
    """Fill in the report. Raises unless the candidate has passed."""
    assert request.candidate
    options, given = request.options, GivenModel.read(request.candidate)
    try:
        _require_that_it_loads(given.file.path)
        aligned = align(load, given, options, report)
    except CannotMatch as fault:
        report.validation = Validation(verdict="failed", reason=f"{str(fault).rstrip('.')}.")
        raise _mismatch(request.candidate, report.validation) from fault
    finally:
        report.inputs, report.outputs = given.inputs, given.outputs
    begin("validate")
    result = _validated(aligned, request, samples_for(aligned.original))
    report.validation = result.validation
    report.validation.reference_changes = report.reference_changes()
    report.warnings += result.doubts
    _save_the_failing_input(result, workspace.output, request.limits.trial_seconds)
    if result.has_failed:
        raise _mismatch(request.candidate, report.validation)
    if not result.has_passed:
        hint = (
            "Send real inputs as `samples`."
            if result.needs_samples
            else "Compare a part of the model that is not random."
        )
        raise ModelkilnError(
            "needs_options" if result.needs_samples else "validation_failed", str(report.validation.reason), hint
        )
    if failure := strict_failure(report.validation, [*report.assumptions(), *result.doubts], options.validation):
        raise failure


def _require_that_it_loads(path: Path) -> None:
    try:
        OnnxRunner(path, seconds=0)
    except RunOutOfMemory:
        raise
    except RunError as error:
        raise CannotMatch(str(error)) from error


def _validated(aligned: Aligned, request: StepRequest, samples: Samples | None) -> ValidatedModel:
    options, original, shapes = request.options, aligned.original, aligned.shapes
    loss = None if options.precision == "fp32" else LOSS_LIMITS[options.precision]
    validator = Validator(
        original, options.validation, samples, request.limits.trial_seconds, tries_edges=not loss, loss=loss
    )
    batches = [shapes.new_batch or size for size in batch_sizes(shapes)]
    result = validator.validate_at(
        GivenCandidate(aligned.given, original, shapes), shapes, shapes.batch_symbol, batches
    )
    if result.has_passed:
        tolerance = replace(tolerance_for(original, result.file.model, options.validation), loss=loss)
        check_leftover_noise(result, tolerance, validator.seconds)
    if result.has_passed:
        validator.prove_original(result)
    return result


def _save_the_failing_input(result: ValidatedModel, folder: Path, seconds: float) -> None:
    """Write the call that failed, or else the first that a warning is about, as the candidate's graph takes it."""
    mismatch = (result.comparison and result.comparison.mismatch) or next(iter(result.edges.differences), None)
    if not mismatch:
        return
    feed = mismatch.place.call.feed
    if result.shapes.state:  # The state that the earlier calls lead to, so that one run shows the fault.
        loop = StateLoop(OnnxRunner(result.file.path, seconds).run, result.shapes)
        list(replay(loop, mismatch.place.trial.feeds[: mismatch.place.position], []))
        feed = loop.graph_feed(feed)
    trial_files.write_arrays(folder / FAILING_INPUT, feed)


def _mismatch(path: Path, validation: Validation) -> ModelkilnError:
    hint = "Do not use it. `modelkiln convert` makes one that is checked. If such inputs never occur, send `samples`."
    return ModelkilnError("validation_failed", f"{path.name} does not match the original. {validation.reason}", hint)
