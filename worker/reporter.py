"""Renew an attempt's lease, and pass on its stages and log lines."""

import contextvars
import logging
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from modelkiln.contract.steps import Stage, StageStarted
from modelkiln.service.leases import Events, Lease, Leases

_HEARTBEAT_SECONDS = 0.4  # Also how soon a cancellation is noticed.
_MOST_EVENTS = 2000
_LONGEST_LINE = 2000

_log = logging.getLogger(__name__)


class Reporter:
    """The heartbeat of one attempt, which renews its lease and stores its stages and log lines as events.

    It works from a thread, so that the lease outlasts slow transfers as well as the conversion.
    """

    def __init__(self, leases: Leases, lease: Lease) -> None:
        self.lost = False
        self.stage_seconds: dict[Stage, float] = defaultdict(float)
        self._leases, self._lease = leases, lease
        self._latest: StageStarted | None = None
        self._since = time.monotonic()
        self._pending: list[tuple[str, dict[str, Any]]] = []
        self._event_count = self._offset = 0
        self._log: Path | None = None
        self._lock, self._done = threading.RLock(), threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._send_heartbeats], daemon=True
        )
        self._thread.start()

    def follow(self, log: Path) -> None:
        with self._lock:
            self._log, self._offset = log, log.stat().st_size

    def started(self, event: StageStarted) -> None:
        with self._lock:
            self._read_log()
            self._count_time()
            self._latest = event
            self._add("stage", event.model_dump(exclude={"event"}))

    def step_ended(self) -> None:
        with self._lock:
            self._read_log()
            self._count_time()
            self._log = None

    def close(self) -> Events:
        """Stop, and return the events that are still to be stored."""
        self._done.set()
        self._thread.join()
        return self._pending

    def _count_time(self) -> None:
        since, self._since = self._since, time.monotonic()
        if self._latest:
            self.stage_seconds[self._latest.stage] += self._since - since

    def _add(self, kind: str, data: dict[str, Any]) -> None:
        self._event_count += 1
        if self._event_count <= _MOST_EVENTS:  # job.log has the rest.
            self._pending.append((kind, data))

    def _read_log(self) -> None:
        if self._log is None:
            return
        with self._log.open("rb") as log:
            log.seek(self._offset)
            while self._event_count < _MOST_EVENTS and (line := log.readline(_LONGEST_LINE)):
                if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                    break
                self._offset += len(line)
                self._add("log", {"line": line.decode(errors="replace").rstrip()})

    def _send_heartbeats(self) -> None:
        while not self.lost and not self._done.wait(_HEARTBEAT_SECONDS):
            try:
                with self._lock:
                    self._read_log()
                    events, latest = list(self._pending), self._latest
                stage, progress = (latest.stage, latest.progress) if latest else (None, None)
                self.lost = not self._leases.heartbeat(self._lease, stage, progress, events)
                with self._lock:
                    del self._pending[: len(events)]
            except Exception as error:
                _log.warning("A heartbeat was missed: %s", error)
