"""Run functions at intervals in background threads."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)


class PeriodicTasks:
    """A scheduler that calls each of its functions at an interval, in a thread of its own, until it is stopped."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def every(self, seconds: float, task: Callable[[], bool | None]) -> None:
        """Call `task` now, and again after each pause of `seconds`. If it returns True, the pause is left out."""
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
