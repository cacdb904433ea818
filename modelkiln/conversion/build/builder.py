"""Export and validate, backing off from whatever optional step makes the result wrong."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Stage
from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.build.validation import Judge, Verdict
from modelkiln.conversion.check.difference import Tolerance
from modelkiln.conversion.check.first_mismatch import FirstMismatch, first_difference
from modelkiln.conversion.check.reference import Reference, Trial
from modelkiln.conversion.check.row_independence import mixing_node
from modelkiln.conversion.check.trials.free_sizes import refuse_resizing
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.input_shapes import InputShapes, plan_shapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.sources.interface import Effort, ExportError, RunError, Source

_LEFT_OUT = {Effort.FUSED: "graph optimisation", Effort.LITERAL: "graph optimisation and operator fusion"}
_TAKE_UNCHECKED = 'To take the model unchecked, send {"validation": {"required": false}}.'

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    shapes: InputShapes
    decisions: list[str]
    warnings: list[str]
    failure: ModelkilnError | None


class Attempts:
    def __init__(
        self,
        source: Source,
        options: Options,
        opset: int,
        samples: Samples | None,
        trial_seconds: float,
        begin: Callable[[Stage], None],
    ) -> None:
        self._source, self._options, self._opset, self._begin = source, options, opset, begin
        self._judge = Judge(source, options.validation, samples, trial_seconds)
        self._efforts = [effort for effort in source.efforts if options.optimize or effort is not Effort.OPTIMISED]
        self._decisions: list[str] = []

    def best(self) -> Result:
        shapes, insisted = plan_shapes(self._source, self._options)
        if not shapes.own_batch:
            return self._result(self._first_right(shapes, self._efforts), shapes)

        changed = None
        try:
            changed = self._first_right(shapes, self._efforts if insisted else self._efforts[:1])
            verdict, reason = changed.validation.verdict, changed.validation.reason
        except ExportError as error:
            verdict, reason = "failed", error.failure.message
        if verdict == "passed":
            now = f"set it to {shapes.new_batch}" if shapes.new_batch else "made it free"
            self._decisions.append(f"The batch was fixed at {shapes.own_batch}; {now}, and checked it row for row.")
        if changed and (verdict == "passed" or (insisted and verdict == "not_run")):
            return self._result(changed, shapes)

        kept = self._first_right(shapes.unchanged(), self._efforts)
        if kept.validation.verdict == "passed":
            reason = (changed and self._why_rows_differ(changed, shapes)) or reason
            if insisted:
                message = f"The model converts at its own batch size of {shapes.own_batch}, but not at others. {reason}"
                hint = "Keep its batch size, or change that part of the model and export it again."
                raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"dynamic_batch": False}])
            self._decisions.append(f"Left the batch at {shapes.own_batch}, since other sizes fail the check. {reason}")
        return self._result(kept, shapes.unchanged())

    def _why_rows_differ(self, verdict: Verdict, shapes: InputShapes) -> str | None:
        candidate = verdict.candidate
        feed = self._judge.many_examples(verdict, shapes)
        if mixing := mixing_node(candidate.literal, shapes, feed, self._judge.seconds):
            return mixing
        return candidate.batch_obstacle and f"{candidate.batch_obstacle} takes no other batch size."

    def _first_right(self, shapes: InputShapes, efforts: Sequence[Effort]) -> Verdict:
        """The most ambitious export that does not fail; or, if all do, the first that could be made."""
        wrong: Verdict | None = None
        errors: list[ExportError] = []
        first_fault = None
        for effort in efforts:
            try:
                verdict = self._attempt(shapes, effort)
            except ExportError as error:
                _log.exception("The %s export failed", effort.name.lower())
                errors.append(error)
                first_fault = first_fault or error.failure.message
                continue
            if verdict.validation.verdict != "failed":
                if first_fault:
                    self._decisions.append(f"Left out {_LEFT_OUT[effort]}, which spoilt the model: {first_fault}")
                return verdict
            _log.warning("The %s export is wrong: %s", effort.name.lower(), verdict.validation.reason)
            wrong, first_fault = wrong or verdict, first_fault or verdict.validation.reason
        if wrong is None:
            if not shapes.own_batch:
                refuse_resizing(self._source, shapes, errors[-1].failure.message)
            raise errors[-1]
        return wrong

    def _attempt(self, shapes: InputShapes, effort: Effort) -> Verdict:
        beneath = dict.fromkeys(tensor.name for tensors in self._source.traits.beneath.values() for tensor in tensors)
        self._begin("export")
        with self._judge.running_ahead(shapes):
            candidate = Candidate(self._source, shapes, self._opset, effort, list(beneath))
            self._begin("optimise")
            candidate.rewrite(for_an_engine=bool(self._options.engine))
        self._begin("validate")
        return self._judge.judge(candidate, shapes)

    def _result(self, verdict: Verdict, shapes: InputShapes) -> Result:
        failure = self._failure(verdict, shapes)
        warnings = verdict.warnings
        if verdict.validation.verdict == "not_run" and not failure:
            warnings = [*warnings, f"This model was not checked. {verdict.validation.reason}"]
        return Result(verdict, shapes, self._decisions + verdict.candidate.decisions, warnings, failure)

    def _failure(self, verdict: Verdict, shapes: InputShapes) -> ModelkilnError | None:
        reason = str(verdict.validation.reason)
        if verdict.validation.verdict == "failed":
            return self._differs(verdict, shapes)
        if verdict.validation.verdict == "passed" or not self._options.validation.required:
            return None
        if verdict.needs_samples:
            hint = f"Send `samples`, an .npz of real inputs, or fix the sizes with `inputs`. {_TAKE_UNCHECKED}"
            return ModelkilnError("needs_options", reason, hint)
        return ModelkilnError("validation_failed", reason, _TAKE_UNCHECKED)

    def _differs(self, verdict: Verdict, shapes: InputShapes) -> ModelkilnError:
        message = f"The ONNX model does not match the original. {verdict.validation.reason}"
        hint = (
            "Do not use this model.onnx. If such inputs never occur in use, send real ones as `samples`. "
            "Otherwise try another `opset`, and report the fault with job.log."
        )
        parting = self._parting(verdict.mismatch.trial, shapes) if verdict.mismatch else None
        if not parting:
            details = {"tensor": verdict.mismatch.tensor} if verdict.mismatch else {}
            return ModelkilnError("validation_failed", message, hint, **details)
        return ModelkilnError(
            "validation_failed",
            f"{message} They first part at {parting.tensor} ({parting.operator}, in {parting.layer}), "
            f"which {parting.description}.",
            f"{hint} `outputs` can end the model before {parting.layer}.",
            tensor=parting.tensor,
            operator=parting.operator,
            layer=parting.layer,
        )

    def _parting(self, trial: Trial, shapes: InputShapes) -> FirstMismatch | None:
        tensors = self._source.inner_tensors()
        if not tensors:
            return None
        try:
            candidate = Candidate(self._source, shapes, self._opset, self._efforts[-1], list(tensors))
            candidate.rewrite()
            prober = OnnxRunner(candidate.with_probes, self._judge.seconds)
            tolerance = Tolerance(self._options.validation, self._source.traits.resolution)
            reference = Reference(self._source, shapes, candidate.layouts)
            return first_difference(tensors, prober, reference, trial, tolerance)
        except (ExportError, RunError):
            _log.exception("The first difference could not be found")
            return None
