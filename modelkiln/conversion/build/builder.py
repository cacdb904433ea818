"""Build the best model that passes: with its batch free if that holds, and with every optional step that is right."""

import logging
from collections.abc import Callable, Collection

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import Stage
from modelkiln.conversion.build.candidate import IMAGE_CAST, Candidate
from modelkiln.conversion.build.diagnosis import why_rows_differ
from modelkiln.conversion.build.fallback import spoiling_steps
from modelkiln.conversion.build.shape_plan import plan_shapes
from modelkiln.conversion.build.validation import ValidatedModel, Validator
from modelkiln.conversion.check.trials.free_sizes import refuse_resizing
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.passes import OPTIMISATIONS
from modelkiln.conversion.sources.interface import Source

_log = logging.getLogger(__name__)


class Builder:
    """The search for a model that passes. It records what it settles on in `findings`."""

    def __init__(
        self,
        source: Source,
        options: Options,
        opset: int,
        validator: Validator,
        findings: Findings,
        begin: Callable[[Stage], None],
    ) -> None:
        self._source, self._options, self._opset = source, options, opset
        self._validator, self._findings, self._begin = validator, findings, begin
        self._signature, exporter = source.original.signature, source.exporter
        optimisations = [*exporter.optimisations, *OPTIMISATIONS] if options.optimize else []
        self._steps = [*exporter.fusions, *optimisations, *[IMAGE_CAST] * bool(options.optimize or options.engine)]

    def build(self) -> ValidatedModel:
        """The model to deliver. Its verdict may be `failed`, if no attempt was right."""
        result = self._with_the_best_batch()
        if result.has_passed:
            self._validator.prove_original(result)
        self._findings.record(*result.candidate.edits)
        result.validation.reference_changes = self._findings.reference_changes()
        return result

    def _with_the_best_batch(self) -> ValidatedModel:
        shapes, is_insisted = plan_shapes(self._signature, self._options)
        if not shapes.own_batch:
            return self._build_with_fallback(shapes)

        changed = None
        try:
            changed = self._build_with_fallback(shapes) if is_insisted else self._build(shapes, self._steps)
            reason = changed.validation.reason
        except ExportError as error:
            reason = error.failure.message
        if changed and changed.has_passed:
            now = f"set it to {shapes.new_batch}" if shapes.new_batch else "made it free"
            summary = f"The batch was fixed at {shapes.own_batch}; {now}, and checked it row for row."
            evidence = "Each example gets what the original gives it at its own batch size."
            self._findings.record(Edit.checked("batch_freed", summary, evidence, shapes.batched))
        if changed and (changed.has_passed or (is_insisted and not changed.has_failed)):
            return changed

        kept = self._build_with_fallback(shapes.unchanged())
        if kept.has_passed:
            reason = (changed and why_rows_differ(changed, self._validator)) or reason
            if is_insisted:
                message = f"The model converts at its own batch size of {shapes.own_batch}, but not at others. {reason}"
                hint = "Keep its batch size, or change that part of the model and export it again."
                raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"dynamic_batch": False}])
            summary = f"Left the batch at {shapes.own_batch}, since other sizes fail the check. {reason}"
            self._findings.record(Edit.checked("batch_kept", summary, str(reason), shapes.batched))
        return kept

    def _build_with_fallback(self, shapes: InputShapes) -> ValidatedModel:
        """The model without the steps that spoil it; or, if it is wrong even without any, the first that was made."""
        right: ValidatedModel | None = None
        wrong: ValidatedModel | None = None
        errors: list[ExportError] = []

        def attempt(steps: frozenset[str]) -> str | None:
            nonlocal right, wrong
            without = listed(step for step in self._steps if step not in steps) or "nothing"
            try:
                result = self._build(shapes, steps)
            except ExportError as error:
                _log.exception("The export failed, leaving out %s", without)
                errors.append(error)
                return error.failure.message
            if not result.has_failed:
                right = result
                return None
            _log.warning("The model is wrong, leaving out %s: %s", without, result.validation.reason)
            wrong = wrong or result
            return result.validation.reason

        for step, fault in spoiling_steps(self._steps, self._source.exporter.fusions, attempt).items():
            self._findings.record(
                Edit.checked("step_left_out", f"Left out {step}, which spoilt the model: {fault}", fault)
            )
        if result := right or wrong:
            return result
        if not shapes.own_batch:
            refuse_resizing(self._signature, shapes, errors[-1].failure.message)
        raise errors[-1]

    def _build(self, shapes: InputShapes, steps: Collection[str]) -> ValidatedModel:
        original = self._source.original
        upstream = (tensor.name for name in self._signature.output_names for tensor in original.upstream_of(name))
        self._begin("export")
        with self._validator.running_ahead(shapes):
            candidate = Candidate(self._source, shapes, self._opset, steps, list(dict.fromkeys(upstream)))
            self._begin("optimise")
            candidate.apply_passes()
        self._begin("validate")
        return self._validator.validate(candidate, shapes)
