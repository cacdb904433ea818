"""Claim a job, run one attempt at it, and record the result."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from sqlalchemy.exc import SQLAlchemyError

from modelkiln.contract.errors import Failure, gist
from modelkiln.contract.steps import Outcome, StageStarted
from modelkiln.isolation.child import Crash
from modelkiln.service import logs
from modelkiln.service.leases import Events, Lease, Result
from modelkiln.service.parts import Parts
from modelkiln.service.queues import CHECK, CPU, queue_for, queues_of
from modelkiln.service.storage import attempt_prefix
from modelkiln.service.sweep import unavailable
from worker.attempt import Attempt
from worker.capabilities import WorkerCapabilities
from worker.child_pool import ChildPool
from worker.reporter import Reporter

_RETRY_SECONDS = 0.5

_log = logging.getLogger(__name__)


class _Abandoned(Exception):
    """Raised to end an attempt without a result: the job is no longer ours, or the worker cannot go on with it."""


class Executor:
    """The runner of job messages: it claims a job, makes an attempt, and then finishes or requeues the job."""

    def __init__(self, parts: Parts, capabilities: WorkerCapabilities, children: ChildPool) -> None:
        self._parts, self._capabilities, self._children = parts, capabilities, children
        self._give_up_at = math.inf

    def drain(self) -> None:
        """Let running jobs go on for the drain time, then put them back in the queue."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._parts.settings.drain_seconds)

    def run(self, job_id: str, queue: str) -> None:
        """Answer a message about one job by running the job of that queue whose turn it is."""
        if queue not in self._capabilities.queues:
            return
        lease = self._with_database_retries(lambda: self._parts.leases.claim_next(job_id, queue))
        if not isinstance(lease, Lease):
            return
        logs.current_job.set(lease.job_id)
        _log.info("Attempt %d at the %s step of job %s", lease.attempt, lease.step, lease.job_id)
        reporter = Reporter(self._parts.leases, lease)
        # Clearing up waits until the result is recorded, since a client is waiting for that.
        with contextlib.ExitStack() as clearing:
            clearing.callback(self._children.start_spare)
            try:
                result = self._attempt(lease, reporter, clearing)
            except Exception as error:
                clearing.close()  # This frees the disk, which the database may need.
                self._handle_error(lease, error, reporter.close())
            else:
                self._record(lease, result, reporter.close())

    def _attempt(self, lease: Lease, reporter: Reporter, clearing: contextlib.ExitStack) -> Result:
        def watch(event: StageStarted | None = None) -> None:
            if event:
                reporter.started(event)
            if reporter.lost or time.monotonic() > self._give_up_at:
                raise _Abandoned

        suitable = [gpu for gpu in self._capabilities.gpus if lease.queue in queues_of(gpu.name)]
        with self._children.lock_gpu(suitable, watch) as gpu:
            if lease.queue not in (CPU, CHECK) and gpu not in self._capabilities.gpus:
                raise _Abandoned  # Another job has put the GPU in doubt since this one was claimed.
            child = self._children.for_an_engine(gpu) if lease.step == "engine" else self._children.for_a_conversion()
            clearing.callback(self._children.dispose, child)
            attempt = Attempt(
                lease, gpu, self._parts.settings, self._parts.storage, self._capabilities.require_self_test
            )
            return attempt.run(child, reporter, watch)

    def _handle_error(self, lease: Lease, error: Exception, events: Events) -> None:
        leases, settings = self._parts.leases, self._parts.settings
        self._discard_files(lease)
        if isinstance(error, _Abandoned):
            self._with_database_retries(lambda: leases.release(lease, events))
        elif isinstance(error, Crash):
            _log.warning("Job %s will be tried again. %s", lease.job_id, error)
            if self._with_database_retries(lambda: leases.release(lease, events, as_lost=True)):
                self._parts.dispatcher.send(lease.job_id, lease.queue)
        elif lease.lost_attempts + 1 < settings.max_attempts:
            _log.error("Job %s will be tried again after a fault in the worker", lease.job_id, exc_info=error)
            self._with_database_retries(
                lambda: leases.release(lease, events, as_lost=True, after_seconds=settings.lease_seconds)
            )
        else:
            _log.error("Job %s failed in the worker", lease.job_id, exc_info=error)
            self._record(lease, Result(Outcome(error=_worker_failure(error)), lease.artifacts), events)

    def _record(self, lease: Lease, result: Result, events: Events) -> None:
        if not self._with_database_retries(lambda: self._hand_over_or_finish(lease, result, events)):
            self._discard_files(lease)

    def _hand_over_or_finish(self, lease: Lease, result: Result, events: Events) -> bool:
        parts, engine = self._parts, lease.options.engine
        if engine and lease.step == "convert" and not result.outcome.error:
            queue, workers = queue_for(engine), parts.workers.alive()
            if parts.settings.gpu_wait_seconds or any(worker.may_serve(queue) for worker in workers):
                if is_ours := parts.leases.hand_over(lease, result, queue, events):
                    parts.dispatcher.send(lease.job_id, queue)
                return is_ours
            failure = unavailable(queue, workers)
            result = replace(result, outcome=result.outcome.model_copy(update={"error": failure}))
        if is_ours := parts.leases.finish(lease, result, events):
            _log.info(
                "Job %s ended: %s", lease.job_id, result.outcome.error.code if result.outcome.error else "succeeded"
            )
        return is_ours

    def _discard_files(self, lease: Lease) -> None:
        try:
            self._parts.storage.delete(attempt_prefix(lease.job_id, lease.attempt))
        except Exception as error:
            _log.warning("The attempt's files stay until the job is deleted: %s", error)

    def _with_database_retries(self, write: Callable[[], Lease | bool | None]) -> Lease | bool | None:
        """Retry a write through a short outage of the database.

        After a longer one the lease has ended, and the sweep takes over.
        """
        deadline = time.monotonic() + self._parts.settings.lease_seconds
        while True:
            try:
                return write()
            except SQLAlchemyError as error:
                if time.monotonic() > min(deadline, self._give_up_at):
                    raise
                _log.warning("The database does not answer: %s", gist(error, 200))
                time.sleep(_RETRY_SECONDS)


def _worker_failure(error: Exception) -> Failure:
    return Failure(
        code="internal_error",
        message=f"The worker could not fetch or store this job's files: {gist(error)}",
        hint="Ask the operator to check the worker's disk and the storage, then rerun the job.",
    )
