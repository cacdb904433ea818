"""A worker's periodic tasks: announce that it is alive, resend stalled jobs, and delete expired ones."""

import threading
import time
from collections.abc import Callable

from modelkiln.service.parts import Parts
from modelkiln.service.queues import CPU
from modelkiln.service.sweep import unavailable
from modelkiln.service.workers import WorkerDescription


class Maintenance:
    """The periodic tasks that every worker runs beside its jobs: its heartbeat, the sweep and garbage collection."""

    def __init__(self, parts: Parts, describe: Callable[[], WorkerDescription], is_busy: Callable[[], bool]) -> None:
        self._parts, self._describe, self._is_busy = parts, describe, is_busy
        self._announcing = threading.Lock()
        self._unserved_since: dict[str, float] = {}

    def announce(self) -> None:
        with self._announcing:  # An older description must not be written over a newer one.
            self._parts.workers.announce(self._describe(), self._parts.settings.lease_seconds)
        if path := self._parts.settings.heartbeat_file:
            path.touch()

    def sweep(self) -> None:
        sweep = self._parts.sweep
        sweep.requeue_expired()
        waiting = sweep.waiting_queues()
        self._fail_unserved_jobs(waiting - {CPU})
        for queue in waiting.intersection(self._describe().queues):
            # Behind a busy worker a long wait is normal, and resending the whole queue each time would swamp the
            # broker. A job whose message did vanish becomes the oldest soon enough.
            for job_id in sweep.take_overdue(queue, limit=1 if self._is_busy() else None):
                if not self._parts.dispatcher.send(job_id, queue):
                    return

    def _fail_unserved_jobs(self, queues: set[str]) -> None:
        """Fail the jobs in queues that no live worker serves.

        It first waits for a lease length, since a builder may just be starting again.
        """
        settings, workers = self._parts.settings, self._parts.workers.alive() if queues else []
        unserved = {queue for queue in queues if not any(worker.may_serve(queue) for worker in workers)}
        self._unserved_since = {queue: self._unserved_since.get(queue, time.monotonic()) for queue in unserved}
        for queue, since in self._unserved_since.items():
            if time.monotonic() - since >= settings.lease_seconds:
                self._parts.sweep.fail_unserved(queue, settings.gpu_wait_seconds, unavailable(queue, workers))

    def clean_up(self) -> None:
        if retention := self._parts.settings.retention_seconds:
            self._parts.remover.remove_expired(retention)
        self._parts.remover.collect_garbage()
