"""Build the best model that passes: with its batch free if that holds, and with every optional step that is right."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import Stage
from modelkiln.conversion.build.candidate import IMAGE_CAST, Candidate
from modelkiln.conversion.build.diagnosis import why_rows_differ
from modelkiln.conversion.build.export_cache import CachingExporter
from modelkiln.conversion.build.fallback import spoiling_steps
from modelkiln.conversion.build.first_axes import unnamed_first_axes, with_first_axes_named
from modelkiln.conversion.build.shape_plan import plan_shapes
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.build.validation import Validator
from modelkiln.conversion.check.trials.free_sizes import refuse_resizing
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.input_shapes import InputShapes, asked_inputs
from modelkiln.conversion.core.scratch import release_unused
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.core.trial import Trial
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
        self._source = replace(source, exporter=CachingExporter(source.exporter))
        self._options, self._opset = options, opset
        self._validator, self._findings, self._begin = validator, findings, begin
        self._signature, exporter = source.original.signature, source.exporter
        optimisations = [*exporter.optimisations, *OPTIMISATIONS] if options.optimize else []
        self._steps = [*exporter.fusions, *optimisations, *[IMAGE_CAST] * bool(options.optimize or options.engine)]
        self._first_export: Candidate | None = None  # One with every step, made to find the shapes and not yet checked.

    def build(self) -> ValidatedModel:
        """The model to deliver. Its verdict may be `failed`, if no attempt was right."""
        result = self._at_the_best_sizes()
        if result.has_passed:
            self._validator.prove_original(result)
        for step, fault in result.left_out.items():
            self._findings.record(
                Edit.checked("step_left_out", f"Left out {step}, which spoilt the model: {fault}", fault)
            )
        self._findings.record(*result.candidate.edits)
        result.validation.reference_changes = self._findings.reference_changes()
        return result

    def _at_the_best_sizes(self) -> ValidatedModel:
        """The model with its sizes free; or, if that is wrong and nobody asked for it, at its usual sizes."""
        shapes, is_insisted = plan_shapes(self._signature, self._options)
        usual = {symbol: size for symbol, size in self._signature.usual_sizes.items() if symbol in shapes.axes}
        if not usual or any(entry.shape for entry in self._options.inputs):
            return self._with_the_best_batch(shapes, is_insisted)
        try:
            free = self._with_the_best_batch(shapes, is_insisted)
            if not free.has_failed:
                return free
            fault = str(free.validation.reason)
        except ExportError as error:
            fault = error.failure.message
        fixed = self._with_the_best_batch(shapes.with_sizes(usual), is_insisted)
        if fixed.has_passed:
            sizes = listed(f"{symbol} at {size}" for symbol, size in usual.items())
            summary = f"Fixed {sizes}, since the export is wrong at free sizes. Set other sizes in `inputs`."
            self._findings.record(Edit.assumed("resized", summary, fault, usual))
        return fixed

    def _with_the_best_batch(self, shapes: InputShapes, is_insisted: bool) -> ValidatedModel:
        if not shapes.own_batch:
            return self._build_with_fallback(self._with_first_axes_apart(shapes))

        changed, reason = self._with_another_batch(shapes, is_insisted)
        if changed and not _fault_of(changed) and (is_insisted or changed.has_passed):
            return self._as_freed(changed)
        kept = self._build_with_fallback(shapes.unchanged())
        if kept.has_passed and kept.left_out and not is_insisted:
            changed, reason = self._with_another_batch(shapes, is_insisted, kept.left_out)
        if changed and changed.has_passed and (_fault_of(kept) or not _fault_of(changed)):
            return self._as_freed(changed)
        if kept.has_passed:
            reason = (changed and why_rows_differ(changed, self._validator)) or reason
            if is_insisted:
                message = f"The model converts at its own batch size of {shapes.own_batch}, but not at others. {reason}"
                hint = "Keep its batch size, or change that part of the model and export it again."
                raise ModelkilnError("invalid_options", message, hint, suggested_options=self._keeping(kept.shapes))
            summary = f"Left the batch at {shapes.own_batch}, since other sizes fail the check. {reason}"
            self._findings.record(Edit.checked("batch_kept", summary, str(reason), shapes.batched))
        return kept

    def _with_another_batch(
        self, shapes: InputShapes, is_insisted: bool, left_out: Mapping[str, str] | None = None
    ) -> tuple[ValidatedModel | None, str | None]:
        """The model with its batch changed, if it can be made, and what is wrong with it."""
        try:
            if is_insisted:
                changed = self._build_with_fallback(shapes)
            else:
                changed = self._build(
                    shapes, [step for step in self._steps if step not in (left_out or ())], self._validator
                )
                changed.left_out = dict(left_out or {})
        except ExportError as error:
            return None, error.failure.message
        return changed, changed.validation.reason or _fault_of(changed)

    def _as_freed(self, changed: ValidatedModel) -> ValidatedModel:
        shapes = changed.shapes
        if changed.has_passed:
            now = f"set it to {shapes.new_batch}" if shapes.new_batch else "made it free"
            summary = f"The batch was fixed at {shapes.own_batch}; {now}, and checked it row for row."
            evidence = "Each example gets what the original gives it at its own batch size."
            self._findings.record(Edit.checked("batch_freed", summary, evidence, shapes.batched))
        return changed

    def _keeping(self, own: InputShapes) -> list[dict[str, object]]:
        """The options that keep the batch. Under other names or axes, `inputs` could not be sent as it is here."""
        options, asked = self._options, asked_inputs(self._signature.inputs, self._options)
        if not any(entry.shape for entry in asked.values()):
            return [{"dynamic_batch": False}]
        if options.rename_inputs or options.inputs_as_nchw:
            return []
        entries = [entry.model_dump(exclude_none=True) | {"shape": own.shapes[name]} for name, entry in asked.items()]
        return [{"dynamic_batch": False, "inputs": entries}]

    def _with_first_axes_apart(self, shapes: InputShapes) -> InputShapes:
        """The shapes, with a symbol of its own for each first axis that the original does not tie to the batch."""
        unnamed = unnamed_first_axes(self._signature, shapes, self._options)
        if len(unnamed) < 2 or self._source.original.why_it_cannot_run:
            return shapes
        try:
            candidate = self._export(shapes, self._steps)
        except ExportError:
            return shapes
        signature = with_first_axes_named(unnamed, candidate, shapes, self._validator)
        if signature == self._signature:
            self._first_export = candidate
            return shapes
        apart = plan_shapes(signature, self._options)[0]
        names = [spec.name for spec in signature.inputs if spec.name in unnamed and (spec.shape or [])[:1] != [BATCH]]
        summary = f"The first axis of {listed(names)} is independent of the batch."
        self._findings.record(Edit.checked("declared_shape", summary, "The original runs at unequal sizes.", names))
        return apart

    def _build_with_fallback(self, shapes: InputShapes) -> ValidatedModel:
        """The model without the steps that spoil it; or, if it is wrong even without any, the first that was made.

        A step that spoils it only on edge trials is left out too, if the model is then right on all of them.
        """
        right: ValidatedModel | None = None
        wrong: ValidatedModel | None = None
        errors: list[ExportError] = []

        def attempt(steps: frozenset[str], suspects: Sequence[Trial] = ()) -> str | None:
            nonlocal right, wrong
            without = listed(step for step in self._steps if step not in steps) or "nothing"
            # Edge trials are costly, and most attempts of a bisection are thrown away.
            tries_edges = bool(suspects) or len(steps) == len(self._steps)
            try:
                result = self._build(
                    shapes, steps, replace(self._validator, tries_edges=tries_edges, suspects=suspects)
                )
            except ExportError as error:
                _log.exception("The export failed, leaving out %s", without)
                errors.append(error)
                return error.failure.message
            if not (fault := _fault_of(result) if suspects or result.has_failed else None):
                right = result
                return None
            _log.warning("The model is wrong, leaving out %s: %s", without, fault)
            wrong = wrong or result
            return fault

        fusions = self._source.exporter.fusions
        left_out = spoiling_steps(self._steps, fusions, attempt)
        if right and left_out:
            right = self._validator.validate(right.candidate, shapes)
        if right and right.edges.differences:
            rest = [step for step in self._steps if step not in left_out]
            fusions = [step for step in fusions if step in rest]
            suspects = [right.edges.differences[0].place.trial]
            left_out |= spoiling_steps(rest, fusions, partial(attempt, suspects=suspects), _fault_of(right))
        if result := right or wrong:
            result.left_out = left_out
            return result
        if not shapes.own_batch:
            refuse_resizing(self._signature, shapes, errors[-1].failure.message)
        raise errors[-1]

    def _build(self, shapes: InputShapes, steps: Collection[str], validator: Validator) -> ValidatedModel:
        candidate, self._first_export = self._first_export or self._export(shapes, steps), None
        self._begin("validate")
        return validator.validate(candidate, shapes)

    def _export(self, shapes: InputShapes, steps: Collection[str]) -> Candidate:
        original = self._source.original
        upstream = (tensor.name for name in self._signature.output_names for tensor in original.upstream_of(name))
        self._begin("export")
        with self._validator.running_ahead(shapes):
            candidate = Candidate(self._source, shapes, self._opset, steps, list(dict.fromkeys(upstream)))
            self._begin("optimise")
            candidate.apply_passes()
        release_unused(candidate.weight_bytes)
        return candidate


def _fault_of(result: ValidatedModel) -> str | None:
    """Why a model failed, or else its first difference on an edge trial."""
    return result.validation.reason if result.has_failed else next(map(str, result.edges.differences), None)
