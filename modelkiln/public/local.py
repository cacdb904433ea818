"""Run steps on this machine, in the same kind of confined process that a worker uses."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from modelkiln.contract.errors import Failure
from modelkiln.contract.gpus import Gpu, kind_of, kinds_of
from modelkiln.contract.options import Options, TensorRTOptions
from modelkiln.contract.steps import FAILING_INPUT, Launch, Outcome, StageStarted, Step, StepRequest, Workspace
from modelkiln.isolation import hardware
from modelkiln.isolation.child import Crash
from modelkiln.isolation.launcher import Launcher
from modelkiln.isolation.system import require_linux
from modelkiln.public.request import OnProgress, Paths, sample_files
from modelkiln.service.settings import Settings


class LocalJob:
    """A job that runs on this machine without a service. Its files are in `folder`, which the caller removes."""

    def __init__(self, folder: Path, on_progress: OnProgress, settings: Settings | None = None) -> None:
        require_linux("Working on a model on this machine")
        self._folder, self._on_progress, self._settings = folder.resolve(), on_progress, settings or Settings()
        self.artifacts: dict[str, Path] = {}

    def run(
        self, step: Step, files: Mapping[str, Path], options: Options, samples: Paths | None, gpu: Gpu | None = None
    ) -> Outcome:
        """Run a step, and build an engine if the options ask for one: on `gpu`, or else on the first that suits."""
        request = StepRequest(step=step, options=options, limits=self._settings.step_limits())
        with Launcher() as launcher:
            outcome = self._step(launcher, request, files, samples)
            if step == "inspect" or outcome.error or not options.engine:
                return outcome
            gpu = None if options.engine.check else gpu or _suitable_gpu(options.engine)
            if gpu is None and not options.engine.check:
                return Outcome(report=outcome.report, error=_no_gpu(options.engine))
            request = request.model_copy(update={"step": "engine", "report": outcome.report, "gpu": gpu})
            built = self._step(launcher, request, dict(self.artifacts), None)
            return Outcome(report=built.report or outcome.report, error=built.error)

    def compare(self, files: Mapping[str, Path], candidate: Path, options: Options, samples: Paths | None) -> Outcome:
        """Check an ONNX model against the model in `files`."""
        limits = self._settings.step_limits()
        # Its weights lie beside it under names that only it knows, and perhaps behind links.
        candidate = candidate.parent.resolve() / candidate.name
        request = StepRequest(step="compare", options=options, limits=limits, candidate=candidate)
        with Launcher() as launcher:
            return self._step(launcher, request, files, samples)

    def _step(
        self, launcher: Launcher, request: StepRequest, files: Mapping[str, Path], samples: Paths | None
    ) -> Outcome:
        workspace = Workspace(self._folder / request.step)
        links = {workspace.upload / name: path.resolve() for name, path in files.items()}
        links |= {workspace.sample(at, name): path.resolve() for at, (name, path) in enumerate(sample_files(samples))}
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        if earlier_log := self.artifacts.get(workspace.log.name):
            shutil.copyfile(earlier_log, workspace.log)

        def watch(event: StageStarted | None) -> None:
            if event:
                self._on_progress(event.stage, event.progress)

        may_run_code = bool(request.options.code) and request.step != "engine"  # The caller trusts its own files.
        readable = list(links.values())
        readable += [request.candidate.parent, request.candidate.resolve()] if request.candidate else []
        child = launcher.start(
            Launch(
                root=workspace.root,
                limits=request.limits,
                readable=readable,
                gpu=request.gpu,
                may_run_code=may_run_code,
            )
        )
        seconds = self._settings.build_seconds if request.step == "engine" else self._settings.job_seconds
        try:
            outcome = child.run(request, seconds=seconds, watch=watch)
        except Crash as crash:
            outcome = Outcome(error=crash.failure)
        self.artifacts |= {path.name: path for path in workspace.artifacts()}
        if failing := workspace.result(FAILING_INPUT):
            self.artifacts[FAILING_INPUT] = failing
        return outcome


def _no_gpu(engine: TensorRTOptions) -> Failure:
    message = " ".join([f"This machine has no {engine.gpu or 'GPU'} with TensorRT.", *hardware.gpu_inventory().faults])
    hint = "Install modelkiln[tensorrt] on a machine with such a GPU, or run the `report.engine.trtexec` command there."
    return Failure(code="tensorrt_unavailable", message=message, hint=hint)


def _suitable_gpu(engine: TensorRTOptions) -> Gpu | None:
    kind = kind_of(engine.gpu or "")
    return next((gpu for gpu in hardware.usable_gpus() if not kind or kind in kinds_of(gpu.name)), None)
