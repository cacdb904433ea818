"""The stages of a step, in order."""

import errno
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from modelkiln.contract.errors import REPORT_IT, Failure, ModelkilnError, gist, out_of_memory
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings, Inspection, Report
from modelkiln.contract.steps import (
    FROZEN_GRAPH,
    MODEL,
    TRIALS,
    Outcome,
    Stage,
    StageStarted,
    StepRequest,
    Workspace,
)
from modelkiln.conversion import artifacts
from modelkiln.conversion.build.builder import Attempts, Result
from modelkiln.conversion.check.reference import Trial
from modelkiln.conversion.check.trials.samples import Samples, read_samples
from modelkiln.conversion.core import trial_files
from modelkiln.conversion.engine.plan import plan_engine
from modelkiln.conversion.engine.readiness import readiness
from modelkiln.conversion.engine.step import build_engine
from modelkiln.conversion.passes.single_precision import has_doubles, in_single_precision
from modelkiln.conversion.precision.reducer import Reducer, failure_of, require_samples
from modelkiln.conversion.recognise import FoundModel, recognise
from modelkiln.conversion.serving import backends
from modelkiln.conversion.serving.batching import check_rows
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.io_adapter import presented

_FULL = {
    errno.ENOSPC: ("The worker's disk is full.", "Have room made on it, then rerun the job."),
    errno.EDQUOT: ("The worker's disk quota is used up.", "Have room made in it, then rerun the job."),
    errno.EFBIG: ("A file of this job is past the size limit.", "Have MODELKILN_MAX_FILE_BYTES raised."),
}

_log = logging.getLogger(__name__)

Announce = Callable[[StageStarted], None]


def run(request: StepRequest, workspace: Workspace, announce: Announce = lambda _event: None) -> Outcome:
    """Run a step in this process. Every failure comes back in the outcome, and its traceback goes to the log."""
    usual, tempfile.tempdir = tempfile.tempdir, str(workspace.scratch)
    try:
        return _Step(request, workspace, announce).run()
    finally:
        tempfile.tempdir = usual


def _failure_of(work: Callable[[], None]) -> Failure | None:
    try:
        work()
    except ModelkilnError as error:
        _log.exception("Failed with %s", error.failure.code)
        return error.failure
    except MemoryError:
        _log.exception("Out of memory")
        return out_of_memory("The conversion ran out of memory.")
    except Exception as error:
        _log.exception("Failed unexpectedly")
        if isinstance(error, OSError) and error.errno in _FULL:
            return ModelkilnError("limit_exceeded", *_FULL[error.errno]).failure
        return Failure(code="internal_error", message=f"The conversion failed: {gist(error)}", hint=REPORT_IT)
    return None


@dataclass(frozen=True)
class _Step:
    request: StepRequest
    workspace: Workspace
    announce: Announce

    def run(self) -> Outcome:
        if self.request.step == "inspect":
            inspection = Inspection()
            error = _failure_of(lambda: self._inspect(inspection))
            if error and not inspection.operators and error.code != "needs_options":
                return Outcome(error=error)
            inspection.obstacle = error
            return Outcome(inspection=inspection)

        if converted := self.request.report:
            error = _failure_of(lambda: build_engine(self.request, self.workspace, converted, self.announce))
            return Outcome(report=converted, error=error)

        report = Report()
        error = _failure_of(lambda: self._convert(report))
        for line in (*report.decisions, *report.warnings):
            _log.info("%s", line)
        return Outcome(report=report, error=error)

    def _begin(self, stage: Stage) -> None:
        _log.info("Stage: %s", stage)
        self.announce(StageStarted(stage=stage))

    def _load(self, findings: Findings) -> tuple[FoundModel, Source, Options]:
        """The options come back with their `inputs` under the result's names."""
        options, limits = self.request.options, self.request.limits
        self._begin("recognise")
        found = recognise(self.workspace, options, limits, findings)
        findings.format = found.format
        self._begin("load")
        source = load_source(found, Context(options, limits, self.workspace.scratch, findings))
        findings.candidate_outputs = findings.candidate_outputs or [output.name for output in source.outputs]
        source, options = presented(source, options)
        findings.inputs, findings.outputs = source.inputs, source.outputs
        return found, source, options

    def _inspect(self, inspection: Inspection) -> None:
        _, source, _ = self._load(inspection)
        source.choose_opset(self.request.options.opset)

    def _convert(self, report: Report) -> None:
        options, seconds, workspace = self.request.options, self.request.limits.trial_seconds, self.workspace
        require_samples(options, workspace.samples.exists())
        found, source, for_the_result = self._load(report)
        report.provenance = artifacts.provenance(found, workspace)
        if frozen_graph := source.frozen_graph():
            artifacts.write(workspace.output / FROZEN_GRAPH, frozen_graph)
        report.opset = source.choose_opset(options.opset)
        samples = read_samples(workspace.samples, source.inputs) if workspace.samples.exists() else None

        result = Attempts(source, for_the_result, report.opset, samples, seconds, self._begin).best()
        plan = None
        try:
            if options.engine and not result.failure:  # Before delivery, since the verdict is written into the model.
                plan = plan_engine(source, result, options, samples, seconds)
        finally:
            artifacts.deliver(result, options, report, workspace.output)
            report.readiness = readiness(result.verdict.finished.model)
        if result.failure:
            raise result.failure
        report.independent_rows = check_rows(result, report)
        shapes = result.verdict.runner.shapes() if result.verdict.runner else None
        result.verdict.runner = None  # Reducing the model needs its memory.

        best = self._reduce(result, plan.trials if plan else [], samples, report)
        backends.write_for_onnx(workspace.output, shapes, options, report)
        if options.engine and plan:
            self._begin("profile")
            report.engine = plan.as_reported(best, len(result.verdict.trials), source.traits, options.engine)
            if plan.trials:
                trial_files.write(workspace.output / TRIALS, [*result.verdict.trials, *plan.trials])

    def _reduce(self, result: Result, at_profiles: list[Trial], samples: Samples | None, report: Report) -> str:
        """Returns the name of the model to build an engine from."""
        options, model = self.request.options, result.verdict.finished.model
        if options.precision == "fp32" and not (options.engine and has_doubles(model)):
            return MODEL
        self._begin("reduce")
        reducer = Reducer(result, at_profiles, options, samples, self.request.limits.trial_seconds)
        model, path, report.reduction = reducer.reduce(in_single_precision(model))
        report.readiness = readiness(model)
        report.warnings += reducer.warnings
        artifacts.deliver_model(path, report.reduction.validation, options, report, self.workspace.output)
        if failure := failure_of(report.reduction):
            raise failure
        return report.reduction.artifact
