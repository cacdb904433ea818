"""One attempt at a job: claim it, fetch its files, run its step in a child process, and record the result."""

import logging
import math
import shutil
import threading
import time
from types import TracebackType
from typing import Self

from modelkiln.contract.errors import Failure, gist
from modelkiln.contract.steps import Outcome, Stage, StepRequest, Workspace
from modelkiln.isolation.child import run_step
from modelkiln.service.leases import Lease, Leases
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage, attempt_prefix
from modelkiln.service.tables import StoredFile

_HEARTBEAT_SECONDS = 0.5  # Also how soon a cancellation is noticed.

_log = logging.getLogger(__name__)


class _Abandoned(Exception):
    """The attempt ends without a result: the job is no longer ours, or the worker is stopping."""


class _Heartbeat:
    """Renews a lease from a thread, so that it outlasts slow transfers as well as the conversion."""

    def __init__(self, leases: Leases, lease: Lease) -> None:
        self.stage: Stage | None = None
        self.lost = False
        self._leases, self._lease = leases, lease
        self._done = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()

    def _beat(self) -> None:
        while not self.lost and not self._done.wait(_HEARTBEAT_SECONDS):
            try:
                self.lost = not self._leases.heartbeat(self._lease, self.stage)
            except Exception:
                _log.exception("Job %s missed a heartbeat", self._lease.job_id)


class Executor:
    def __init__(self, settings: Settings, leases: Leases, storage: Storage) -> None:
        self._settings, self._leases, self._storage = settings, leases, storage
        self._give_up_at = math.inf

    def drain(self) -> None:
        """Let running jobs go on for the drain time, then put them back in the queue."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._settings.drain_seconds)

    def run(self, job_id: str) -> None:
        lease = self._leases.claim(job_id)
        if lease is None:
            return
        work = self._settings.folder("work")
        try:
            with _Heartbeat(self._leases, lease) as heartbeat:
                outcome, artifacts = self._attempt(lease, Workspace(work / f"{job_id}-{lease.attempt}"), heartbeat)
        except _Abandoned:
            self._leases.release(lease)
            return
        except Exception as error:
            _log.exception("Job %s failed in the worker", job_id)
            outcome, artifacts = Outcome(error=_worker_failure(error)), []

        if self._leases.finish(lease, outcome, artifacts):
            _log.info("Job %s ended: %s", job_id, outcome.error.code if outcome.error else "succeeded")
            for left_by_a_killed_attempt in work.glob(f"{job_id}-*"):
                shutil.rmtree(left_by_a_killed_attempt, ignore_errors=True)
        else:
            self._storage.delete(attempt_prefix(job_id, lease.attempt))

    def _attempt(self, lease: Lease, workspace: Workspace, heartbeat: _Heartbeat) -> tuple[Outcome, list[StoredFile]]:
        def watch(stage: Stage | None) -> None:
            heartbeat.stage = stage
            if heartbeat.lost or time.monotonic() > self._give_up_at:
                raise _Abandoned

        try:
            workspace.create()
            for file in lease.files:
                self._storage.fetch(file["key"], workspace.upload / file["name"])
            if lease.samples:
                self._storage.fetch(lease.samples["key"], workspace.samples)
            request = StepRequest(step=lease.step, options=lease.options, limits=self._settings.step_limits())
            outcome = run_step(request, workspace, seconds=self._settings.job_seconds, watch=watch)
            prefix = attempt_prefix(lease.job_id, lease.attempt)
            return outcome, [self._storage.save(path, prefix) for path in workspace.artifacts()]
        finally:
            shutil.rmtree(workspace.root, ignore_errors=True)


def _worker_failure(error: Exception) -> Failure:
    return Failure(
        code="internal_error",
        message=f"The worker could not move this job's files: {gist(error)}",
        hint="Have the worker's disk and storage checked, then submit the model again.",
    )
