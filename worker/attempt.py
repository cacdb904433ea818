"""Move one attempt's files in and out, and run its step in between."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from modelkiln.contract.errors import Failure
from modelkiln.contract.gpus import Gpu
from modelkiln.contract.steps import (
    INITIAL_STATE,
    LOG,
    TIMING_CACHE,
    TRIALS,
    Outcome,
    StepRequest,
    Workspace,
    data_file,
)
from modelkiln.contract.versions import installation_digest
from modelkiln.isolation.child import Child, Crash, Watch
from modelkiln.service.cache import environment_key
from modelkiln.service.leases import Lease, Result
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage, attempt_prefix, timing_cache_key
from modelkiln.service.tables import StoredFile
from worker.reporter import Reporter

_TRANSFERS = 3


@dataclass(frozen=True)
class Attempt:
    """One try at a job's step: it fetches the inputs, runs the child process and stores the artifacts."""

    lease: Lease
    gpu: Gpu | None
    settings: Settings
    storage: Storage
    require_self_test: Callable[[Gpu], None]  # It is told of a GPU that may have been what failed.

    @property
    def is_the_last(self) -> bool:
        return self.lease.lost_attempts + 1 >= self.settings.max_attempts

    def run(self, child: Child, reporter: Reporter, watch: Watch) -> Result:
        """Run the step in `child`, and return its result.

        Raises `Crash` if the process dies or the machine fails, and the job has tries left.
        """
        lease, settings, workspace = self.lease, self.settings, child.workspace
        self._fetch(workspace)
        reporter.follow(workspace.log)
        request = StepRequest(
            step=lease.step, options=lease.options, limits=settings.step_limits(), report=lease.report, gpu=self.gpu
        )
        try:
            outcome = child.run(
                request, seconds=settings.build_seconds if lease.step == "engine" else settings.job_seconds, watch=watch
            )
        except Crash as crash:
            outcome = Outcome(error=self._retry_or_give_up(crash.failure))
        else:
            if outcome.error and outcome.error.is_machine_fault:
                outcome.error = self._retry_or_give_up(outcome.error)
        finally:
            reporter.step_ended()
        made_with = environment_key(installation_digest(), lease.made_with, self.gpu.name if self.gpu else None)
        return Result(outcome, self._store(workspace), made_with, reporter.stage_seconds)

    def _retry_or_give_up(self, failure: Failure) -> Failure:
        if self.gpu:
            self.require_self_test(self.gpu)
        if not self.is_the_last:
            raise Crash(failure)
        message = f"{failure.message} The job was tried {self.settings.max_attempts} times."
        return failure.model_copy(update={"message": message})

    def _fetch(self, workspace: Workspace) -> None:
        lease = self.lease
        if lease.report and lease.report.engine:
            model = lease.report.engine.built_from  # Only ever matched with our own artifacts' names.
            needed = (model, data_file(model), TRIALS, INITIAL_STATE)
            places = {name: workspace.upload / name for name in needed} | {LOG: workspace.log}
            for file in (file for file in lease.artifacts if file["name"] in places):
                self.storage.fetch(file["key"], places[file["name"]])
        else:
            for file in lease.files:
                self.storage.fetch(file["key"], workspace.upload / file["name"])
            for number, file in enumerate(lease.samples):
                self.storage.fetch(file["key"], workspace.sample(number, file["name"]))
        if key := self._timing_cache:
            with contextlib.suppress(FileNotFoundError):
                self.storage.fetch(key, workspace.upload / TIMING_CACHE)

    def _store(self, workspace: Workspace) -> list[StoredFile]:
        if (key := self._timing_cache) and (timings := workspace.result(TIMING_CACHE)):
            self.storage.save(timings, key)
        prefix = attempt_prefix(self.lease.job_id, self.lease.attempt)
        with ThreadPoolExecutor(_TRANSFERS) as threads:
            stored = list(
                threads.map(lambda path: self.storage.save(path, f"{prefix}/{path.name}"), workspace.artifacts())
            )
        return list({file["name"]: file for file in (*self.lease.artifacts, *stored)}.values())

    @property
    def _timing_cache(self) -> str | None:
        return timing_cache_key(self.lease.owner, self.gpu.name, installation_digest()) if self.gpu else None
