"""What a worker does between jobs: say that it is alive, and sweep for jobs that have stalled."""

import logging
import threading
import uuid
from collections.abc import Callable

from modelkiln.contract.versions import library_versions
from modelkiln.service.broker import Dispatcher
from modelkiln.service.leases import Leases
from modelkiln.service.settings import Settings
from modelkiln.service.workers import WorkerDescription, WorkerRegistry

_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self,
        settings: Settings,
        leases: Leases,
        registry: WorkerRegistry,
        dispatcher: Dispatcher,
        is_busy: Callable[[], bool],
    ) -> None:
        self._is_busy = is_busy
        self._lease_seconds = settings.lease_seconds
        self._leases, self._registry, self._dispatcher = leases, registry, dispatcher
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, concurrency: int) -> None:
        worker = WorkerDescription(id=uuid.uuid4().hex, concurrency=concurrency, versions=library_versions())
        self._thread = threading.Thread(target=self._repeat, args=[worker], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _repeat(self, worker: WorkerDescription) -> None:
        while not self._stopping.is_set():
            try:
                self._registry.announce(worker, self._lease_seconds)
                self._sweep()
            except Exception:
                _log.exception("Upkeep failed, and will be tried again")
            self._stopping.wait(self._lease_seconds / 6)
        self._registry.withdraw(worker.id)

    def _sweep(self) -> None:
        self._leases.requeue_expired()
        # Behind a busy worker a long wait is normal, and resending the whole queue each time would swamp the broker.
        # A job whose message did vanish becomes the oldest soon enough.
        for job_id in self._leases.take_overdue(limit=1 if self._is_busy() else None):
            if not self._dispatcher.send(job_id):
                return
