"""The stages of a step, in order."""

import errno
import logging
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from modelkiln.contract.bounds import bounded
from modelkiln.contract.errors import REPORT_IT, Failure, ModelkilnError, gist, out_of_memory
from modelkiln.contract.options import EMBEDDING_OPSET, Options
from modelkiln.contract.report import Findings, Inspection, Report
from modelkiln.contract.steps import (
    ENGINE,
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
from modelkiln.conversion.build.builder import Builder
from modelkiln.conversion.build.diagnosis import failure_of
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.build.validation import Validator, tolerance_for
from modelkiln.conversion.check.strictness import strict_failure
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.check.trials.samples import Samples, as_samples
from modelkiln.conversion.comparing.step import compare, refuse_options_of_a_conversion
from modelkiln.conversion.core import onnx_files, scratch, trial_files
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.trial import Trial
from modelkiln.conversion.embed.step import Embedder, plan_embedding
from modelkiln.conversion.engine.plan import plan_engine
from modelkiln.conversion.engine.readiness import readiness
from modelkiln.conversion.engine.step import build_engine
from modelkiln.conversion.hosting.client import hosted_source
from modelkiln.conversion.hosting.process import HostLauncher
from modelkiln.conversion.passes.single_precision import has_doubles
from modelkiln.conversion.precision.cpu_figures import about_speed
from modelkiln.conversion.precision.failures import reduction_failure, require_samples
from modelkiln.conversion.precision.reducer import Reducer
from modelkiln.conversion.preprocessing.files import SampleFiles
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.preprocessing.samples import preparation_for, refuse_idle_keys, sample_arrays
from modelkiln.conversion.recognise import FoundModel, recognise, record_unused_files
from modelkiln.conversion.serving import backends
from modelkiln.conversion.serving.batching import check_rows
from modelkiln.conversion.serving.implicit_state import check_implicit_state
from modelkiln.conversion.sources import load_source
from modelkiln.conversion.sources.absurd_ends import refuse_absurd_ends
from modelkiln.conversion.sources.asked_edits import asked_edits
from modelkiln.conversion.sources.complex_ends import refuse_complex_ends
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.io_adapter import with_adapted_io
from modelkiln.conversion.suggestions import has_suggestions, try_suggestions

_FULL = {
    errno.ENOSPC: ("The worker's disk is full.", "Ask the operator to free disk space, then rerun the job."),
    errno.EDQUOT: (
        "The worker's disk quota is used up.",
        "Ask the operator to free space or raise the quota, then rerun the job.",
    ),
    errno.EFBIG: (
        "A file that this job writes exceeds the size limit.",
        "Ask the operator to raise MODELKILN_MAX_FILE_BYTES.",
    ),
}

_log = logging.getLogger(__name__)

Announce = Callable[[StageStarted | Outcome], None]


def run(
    request: StepRequest,
    workspace: Workspace,
    announce: Announce = lambda _event: None,
    hosts: HostLauncher | None = None,
) -> Outcome:
    """Run a step in this process. Every failure comes back in the outcome, and its traceback goes to the log.

    Without `hosts`, the option `code` is refused.
    """
    outcome = _run_step(request, workspace, announce, hosts)
    if not (failure := outcome.failure) or not has_suggestions(failure):
        return outcome

    def attempt(options: Options) -> Failure | None:
        with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
            beside = Workspace(Path(folder))
            beside.upload.symlink_to(workspace.upload)
            beside.samples.symlink_to(workspace.samples)
            beside.create()
            changed = request.model_copy(update={"options": options})
            return _run_step(changed, beside, lambda _event: None, hosts).failure

    for details in try_suggestions(failure, request.options, attempt, request.limits.trial_seconds):
        failure.details = details
        announce(outcome.model_copy(update={"is_provisional": True}))
    return outcome


def _run_step(request: StepRequest, workspace: Workspace, announce: Announce, hosts: HostLauncher | None) -> Outcome:
    usual, tempfile.tempdir = tempfile.tempdir, str(workspace.scratch)
    try:
        with ExitStack() as cleanup:
            return bounded(_Step(request, workspace, announce, hosts, cleanup).run())
    finally:
        tempfile.tempdir = usual


def _catch(work: Callable[[], None]) -> Failure | None:
    try:
        work()
    except ModelkilnError as error:
        _log.exception("Failed with %s", error.failure.code)
        return error.failure
    except MemoryError:
        _log.exception("Out of memory")
        return out_of_memory("The conversion ran out of memory.")
    except RecursionError:
        _log.exception("Nested too deeply")
        message = "The model's layers, graphs or settings are nested too deeply to be read."
        return Failure(
            code="limit_exceeded", message=message, hint="Nest them at most 30 levels deep, and save the model again."
        )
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
    hosts: HostLauncher | None
    cleanup: ExitStack

    def run(self) -> Outcome:
        if self.request.step == "inspect":
            inspection = Inspection()
            error = _catch(lambda: self._inspect(inspection))
            if error and not inspection.operators and error.code != "needs_options":
                return Outcome(error=error)
            inspection.obstacle = error
            return Outcome(inspection=inspection)

        if converted := self.request.report:
            error = _catch(lambda: self._build_engine(converted))
            return Outcome(report=converted, error=error)

        report = Report()
        error = _catch(lambda: (self._compare if self.request.step == "compare" else self._convert)(report))
        for line in (*report.decisions, *report.warnings):
            _log.info("%s", line)
        return Outcome(report=report, error=error)

    def _begin(self, stage: Stage) -> None:
        _log.info("Stage: %s", stage)
        self.announce(StageStarted(stage=stage))

    def _load(self, findings: Findings) -> tuple[FoundModel, Source, Options]:
        """Find the model and load it. The options come back with their `inputs` under the result's names."""
        found = self._recognise(findings)
        return found, *self._open(found, self.request.options, findings)

    def _recognise(self, findings: Findings) -> FoundModel:
        self._begin("recognise")
        found = recognise(self.workspace, self.request.options, self.request.limits, findings)
        findings.format, findings.main_file = found.format, found.main.name
        artifacts.keep_original_graph(found, self.workspace)
        return found

    def _open(self, found: FoundModel, options: Options, findings: Findings) -> tuple[Source, Options]:
        self._begin("load")
        scratch.release_unused(sum(file.path.stat().st_size for file in found.files))
        arrays = self._sample_files.array_paths if self._sample_files else []
        context = Context(options, self.request.limits, self.workspace.scratch, findings, arrays)
        if options.code:
            source = self.cleanup.enter_context(hosted_source(found, context, self.hosts))
        else:
            source = load_source(found, context)
        scratch.release_unused(sum(file.path.stat().st_size for file in found.files))  # A source may have added files.
        record_unused_files(found, options, findings)
        findings.candidate_outputs = findings.candidate_outputs or source.original.signature.output_names
        findings.record(*asked_edits(source.original.signature, options))
        source, options = with_adapted_io(source, options, findings)
        refuse_absurd_ends(source.original.signature, options)
        artifacts.describe(source.original.signature, findings)
        refuse_complex_ends(source.original.signature)
        return source, options

    @cached_property
    def _sample_files(self) -> SampleFiles | None:
        return SampleFiles.of(self.workspace, self.request.limits) if self.workspace.samples.exists() else None

    def _samples(self, original: Original, preparation: Preparation) -> Samples | None:
        files = self._sample_files
        return as_samples(sample_arrays(files, preparation), original.signature.inputs) if files else None

    def _inspect(self, inspection: Inspection) -> None:
        _, source, _ = self._load(inspection)
        source.exporter.choose_opset(self.request.options.opset)

    def _compare(self, report: Report) -> None:
        options = self.request.options
        refuse_options_of_a_conversion(options)
        refuse_idle_keys(options.preprocess, self._sample_files)
        found = self._recognise(report)

        def samples_for(original: Original) -> Samples | None:
            # The original now has the candidate's names, which the option `inputs` does not use.
            return self._samples(
                original, preparation_for(original, found, options.model_copy(update={"inputs": []}), report)
            )

        compare(
            self.request, self.workspace, report, lambda *given: self._open(found, *given)[0], samples_for, self._begin
        )

    def _convert(self, report: Report) -> None:
        options, workspace = self.request.options, self.workspace
        require_samples(options, workspace.samples.exists())
        refuse_idle_keys(options.preprocess, self._sample_files)
        found, source, for_the_result = self._load(report)
        # Hashing large files takes seconds, and the export leaves a core free.
        hashing = self.cleanup.enter_context(ThreadPoolExecutor(1)).submit(
            artifacts.record_provenance, found, workspace, report
        )
        original = source.original
        if frozen_graph := source.exporter.frozen_graph():
            artifacts.write(workspace.output / FROZEN_GRAPH, frozen_graph)
        report.opset = source.exporter.choose_opset(options.opset)
        preparation, embedding = preparation_for(original, found, for_the_result, report), None
        if options.preprocess.embed:
            embedding = plan_embedding(preparation)
            report.opset = source.exporter.choose_opset(max(report.opset, EMBEDDING_OPSET))
        samples = self._samples(original, preparation)

        result, failure = self._build(source, for_the_result, samples, report)
        hashing.result()
        plan = None
        try:
            if options.engine and not failure:  # Before delivery, since the verdict is written into the model.
                plan = plan_engine(original, result, options, samples, report)
            doubts = [*report.assumptions(), *result.doubts]
            failure = failure or strict_failure(result.validation, doubts, options.validation)
        finally:
            artifacts.deliver(result, options, report, workspace.output)
            report.readiness = readiness(result.file.model)
        if failure:
            raise failure
        artifacts.deliver_companions(source.companions, workspace.output)
        report.independent_rows = check_rows(result, report)
        tolerance = tolerance_for(original, result.file.model, options.validation)
        keeps_state = check_implicit_state(result, tolerance, report)
        shapes = result.runner.shapes() if result.runner else None
        result.runner = None  # Reducing the model needs its memory.

        best = self._reduce(result, tolerance, plan.trials if plan else [], samples, report)
        if embedding:
            seconds = self.request.limits.trial_seconds
            shapes = Embedder(embedding, original, result, tolerance, workspace.output, seconds).embed(report).shapes()
            report.readiness = readiness(onnx_files.load(workspace.output / MODEL))
        scratch.remove_all()  # triton.zip has the weights once more.
        backends.write_for_onnx(workspace.output, shapes, options, report, keeps_state=keeps_state)
        if options.engine and plan:
            self._begin("profile")
            report.engine = plan.as_reported(best, len(result.stored_trials), original.rounding, options.engine)
            if plan.trials:
                trial_files.write(
                    workspace.output / TRIALS, [*result.stored_trials, *plan.trials, *result.differing_trials]
                )

    def _build(
        self, source: Source, options: Options, samples: Samples | None, report: Report
    ) -> tuple[ValidatedModel, ModelkilnError | None]:
        """The model to deliver, and the error that ends the job once it is delivered, if there is one."""
        assert report.opset
        validator = Validator(source.original, options.validation, samples, self.request.limits.trial_seconds)
        result = Builder(source, options, report.opset, validator, report, self._begin).build()
        failure = failure_of(result, source, report.opset, validator)
        if not (failure or result.has_passed):
            result.warnings.append(f"This model was not checked. {result.validation.reason}")
        return result, failure

    def _reduce(
        self,
        result: ValidatedModel,
        tolerance: Tolerance,
        at_profiles: list[Trial],
        samples: Samples | None,
        report: Report,
    ) -> str:
        """Make the reduced model, if there is to be one. Returns the name of the model to build an engine from."""
        options, model = self.request.options, result.file.model
        if options.precision == "fp32" and not (options.is_for_a_cpu or (options.engine and has_doubles(model))):
            return MODEL
        self._begin("reduce")
        reducer = Reducer(
            result,
            at_profiles,
            tolerance,
            options,
            samples,
            self.request.limits.trial_seconds,
            self.workspace.output / MODEL,
        )
        model, path, report.reduction = reducer.reduce(model)
        report.readiness = report.readiness if options.is_for_a_cpu else readiness(model)
        report.decisions += about_speed(report.reduction)
        report.warnings += reducer.warnings
        validation = report.reduction.validation
        failure = reduction_failure(report.reduction) or strict_failure(
            validation, reducer.warnings, options.validation
        )
        artifacts.deliver_model(path, validation, options, report, self.workspace.output)
        if failure:
            raise failure
        return report.reduction.artifact

    def _build_engine(self, report: Report) -> None:
        build_engine(self.request, self.workspace, report, self.announce)
        if (self.workspace.output / ENGINE).exists():  # A trial build leaves none.
            backends.write_for_engine(self.workspace.output, self.request.options, report, self.workspace.upload)
