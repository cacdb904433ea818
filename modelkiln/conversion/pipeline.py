"""The stages of a step, in order."""

import logging
import tempfile
from collections.abc import Callable

from modelkiln.contract.errors import REPORT_IT, Failure, ModelkilnError, gist, out_of_memory
from modelkiln.contract.report import Findings, Inspection, Report
from modelkiln.contract.steps import FROZEN_GRAPH, Outcome, Stage, StepRequest, Workspace
from modelkiln.conversion import artifacts
from modelkiln.conversion.attempts import Attempts
from modelkiln.conversion.recognise import FoundModel, recognise
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.validate.samples import read_samples

_log = logging.getLogger(__name__)

OnStage = Callable[[Stage], None]


def run(request: StepRequest, workspace: Workspace, on_stage: OnStage = lambda _stage: None) -> Outcome:
    """Run a step in this process. Every failure comes back in the outcome, and its traceback goes to the log."""
    usual, tempfile.tempdir = tempfile.tempdir, str(workspace.scratch)
    try:
        return _run(request, workspace, on_stage)
    finally:
        tempfile.tempdir = usual


def _run(request: StepRequest, workspace: Workspace, on_stage: OnStage) -> Outcome:
    def begin(stage: Stage) -> None:
        _log.info("Stage: %s", stage)
        on_stage(stage)

    if request.step == "inspect":
        inspection = Inspection()
        error = _failure_of(lambda: _inspect(request, workspace, inspection, begin))
        if error and not inspection.operators and error.code != "needs_options":
            return Outcome(error=error)
        inspection.obstacle = error
        return Outcome(inspection=inspection)

    report = Report()
    error = _failure_of(lambda: _convert(request, workspace, report, begin))
    for line in (*report.decisions, *report.warnings):
        _log.info("%s", line)
    return Outcome(report=report, error=error)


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
        return Failure(code="internal_error", message=f"The conversion failed: {gist(error)}", hint=REPORT_IT)
    return None


def _load(request: StepRequest, workspace: Workspace, findings: Findings, begin: OnStage) -> tuple[FoundModel, Source]:
    begin("recognise")
    found = recognise(workspace, request.options, request.limits, findings)
    findings.format = found.format
    begin("load")
    source = load_source(found, Context(request.options, request.limits, workspace.scratch, findings))
    findings.inputs, findings.outputs = source.inputs, source.outputs
    findings.candidate_outputs = findings.candidate_outputs or [output.name for output in source.outputs]
    return found, source


def _inspect(request: StepRequest, workspace: Workspace, inspection: Inspection, begin: OnStage) -> None:
    _, source = _load(request, workspace, inspection, begin)
    source.choose_opset(request.options.opset)


def _convert(request: StepRequest, workspace: Workspace, report: Report, begin: OnStage) -> None:
    found, source = _load(request, workspace, report, begin)
    report.provenance = artifacts.provenance(found, workspace)
    if frozen_graph := source.frozen_graph():
        artifacts.write(workspace.output / FROZEN_GRAPH, frozen_graph)
    report.opset = source.choose_opset(request.options.opset)
    samples = read_samples(workspace.samples, source.inputs) if workspace.samples.exists() else None

    attempts = Attempts(source, request.options, report.opset, samples, request.limits.trial_seconds, begin)
    result = attempts.best()
    artifacts.deliver(result, request.options, report, workspace.output)
    if result.failure:
        raise result.failure
