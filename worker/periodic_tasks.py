"""Run a task again and again in a thread of its own."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)


class PeriodicTasks:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def every(self, seconds: float, task: Callable[[], bool | None]) -> None:
        """A task that returns True has more to do at once."""
        self._threads.append(threading.Thread(target=self._repeat, args=[seconds, task], daemon=True))
        self._threads[-1].start()

    def stop(self, timeout_seconds: float) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(timeout_seconds)

    def _repeat(self, seconds: float, task: Callable[[], bool | None]) -> None:
        while not self._stopping.is_set():
            try:
                if task():
                    continue
            except Exception:
                _log.exception("%s failed, and will be tried again", task.__qualname__)
            self._stopping.wait(seconds)
