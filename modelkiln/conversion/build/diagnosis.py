"""Explain a model that did not pass: which tensor goes wrong first, and which node keeps the batch fixed."""

import logging

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.build.candidate_runner import CandidateRunner
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.build.validation import Validator
from modelkiln.conversion.check.first_mismatch import FirstMismatch, first_mismatch
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.results import CallInTrial
from modelkiln.conversion.check.row_independence import mixing_node
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.core.errors import ExportError, RunError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.core.trial import calls_of
from modelkiln.conversion.sources.interface import Source

_TAKE_UNCHECKED = 'To take the model unchecked, send {"validation": {"required": false}}.'

_log = logging.getLogger(__name__)


def failure_of(result: ValidatedModel, source: Source, opset: int, validator: Validator) -> ModelkilnError | None:
    """The error that ends the job, unless the model passed or the caller takes it unchecked."""
    reason = str(result.validation.reason)
    if result.has_failed:
        return _mismatch_error(result, source, opset, validator)
    if result.has_passed or not validator.options.required:
        return None
    if result.needs_samples:
        hint = f"Send real inputs as `samples`, or fix the sizes with `inputs`. {_TAKE_UNCHECKED}"
        return ModelkilnError("needs_options", reason, hint)
    return ModelkilnError("validation_failed", reason, _TAKE_UNCHECKED)


def _mismatch_error(result: ValidatedModel, source: Source, opset: int, validator: Validator) -> ModelkilnError:
    message = f"The ONNX model does not match the original. {result.validation.reason}"
    hint = (
        "Do not use this model.onnx. If such inputs never occur in use, send real ones as `samples`. "
        "Otherwise try another `opset`, and report the fault with job.log."
    )
    if lacks := [edit.summary for edit in result.candidate.edits if edit.kind in ("branch_removed", "resized")]:
        message = f"{message} {' '.join(lacks)}"  # A trace that lacks a branch is the likeliest cause.
    mismatch = result.comparison.mismatch if result.comparison else None
    first = _locate(mismatch.place, result.shapes, source, opset, validator) if mismatch else None
    if not first:
        details = {"tensor": mismatch.tensor} if mismatch and mismatch.tensor else {}
        return ModelkilnError("validation_failed", message, hint, **details)
    return ModelkilnError(
        "validation_failed",
        f"{message} They first differ at {first.tensor} ({first.operator}, in {first.layer}), "
        f"which {first.description}.",
        f"{hint} To convert a part, use `outputs` to end the model before {first.layer}.",
        tensor=first.tensor,
        operator=first.operator,
        layer=first.layer,
    )


def _locate(
    place: CallInTrial, shapes: InputShapes, source: Source, opset: int, validator: Validator
) -> FirstMismatch | None:
    """Export again with no optional step and with every intermediate tensor exposed, and compare those."""
    original = source.original
    tensors = {name: kind for name, kind in original.intermediates().items() if source.exporter.can_expose(name)}
    if not tensors:
        return None
    try:
        candidate = Candidate(source, shapes, opset, (), list(tensors))
        candidate.apply_passes()
        runner = CandidateRunner(candidate, candidate.with_probes(), validator.seconds)
        reference = Reference(original, shapes, candidate.layouts)
        return first_mismatch(reference, runner, tensors, place, Tolerance(validator.options, original.rounding))
    except (ExportError, RunError):
        _log.exception("The first mismatch could not be found")
        return None


def why_rows_differ(result: ValidatedModel, validator: Validator) -> str | None:
    """A sentence on the node that keeps a model from taking other batch sizes, if one can be found."""
    candidate, shapes = result.candidate, result.shapes
    enough = max(shapes.own_batch or 0, 2) + 1
    feed = next((call.feed for call in calls_of(result.trials) if (call.batch or 0) >= enough), None)
    if feed is None:
        sizes, inputs = shapes.at(shapes.free_sizes | {BATCH: enough}), validator.original.signature.inputs
        feed = values.generate(inputs, sizes, candidate.usages, values.UNIT, seed=0)
    feed = shapes.first_state(feed) | feed
    if mixing := mixing_node(candidate.literal, shapes.with_state_as_inputs(), feed, validator.seconds):
        return mixing
    return candidate.batch_obstacle and f"{candidate.batch_obstacle} takes no other batch size."
