"""Poll the database for clients that wait for a job or stream its events. One query serves them all."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from fastapi.concurrency import run_in_threadpool
from fastapi.sse import format_sse_event

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.job import UNFINISHED
from modelkiln.service.jobs import JobStore
from modelkiln.service.tables import JobRow

_SHORTEST_PAUSE_SECONDS = 0.02
_PAUSE_PER_QUERY_TIME = 10  # So that watching takes about a tenth of a core at most.
_LONGEST_PAUSE_SECONDS = 1
_CLOSING_SECONDS = 3

_log = logging.getLogger(__name__)


@dataclass
class Watch:
    """The latest known state of one job, shared by all the clients that wait for it or stream it."""

    job: JobRow  # As it was first seen, until it has ended.
    is_over: bool = False
    is_deleted: bool = False
    events: list[bytes] = field(default_factory=list)  # Ready to send. They are read only while someone streams.
    clients: int = 0
    is_streamed: bool = False
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def changed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


class Watcher:
    """A background poller that keeps a `Watch` up to date for each job that has a client."""

    def __init__(self, jobs: JobStore) -> None:
        self._jobs = jobs
        self._watches: dict[str, Watch] = {}
        self._has_clients = asyncio.Event()
        self._closing_at = math.inf

    def close_soon(self) -> None:
        """Have open requests end in a few seconds. A server that is stopping would otherwise wait for them all."""
        self._closing_at = min(self._closing_at, time.monotonic() + _CLOSING_SECONDS)

    @property
    def is_closing(self) -> bool:
        return time.monotonic() > self._closing_at

    @contextlib.contextmanager
    def watch(self, job: JobRow, *, with_events: bool = False) -> Iterator[Watch]:
        watch = self._watches.get(job.id)
        if watch is None or watch.is_over:
            watch = self._watches[job.id] = Watch(job)
        watch.clients += 1
        watch.is_streamed |= with_events
        self._has_clients.set()
        try:
            yield watch
        finally:
            watch.clients -= 1
            if not watch.clients and self._watches.get(job.id) is watch:
                del self._watches[job.id]

    async def run(self) -> None:
        while await self._has_clients.wait():
            started = time.monotonic()
            try:
                await self._poll([watch for watch in self._watches.values() if not watch.is_over])
            except Exception as error:  # Clients go on waiting through an outage.
                _log.warning("Jobs cannot be watched: %s", error)
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
            if not self._watches:
                self._has_clients.clear()
            spent = (time.monotonic() - started) * _PAUSE_PER_QUERY_TIME
            await asyncio.sleep(
                min(
                    max(spent, _SHORTEST_PAUSE_SECONDS),
                    _SHORTEST_PAUSE_SECONDS * (1 + len(self._watches)),
                    _LONGEST_PAUSE_SECONDS,
                )
            )

    async def _poll(self, watches: list[Watch]) -> None:
        states = await run_in_threadpool(self._jobs.states, [watch.job.id for watch in watches])
        for watch in watches:
            status, event_count = states.get(watch.job.id, (None, 0))
            if status not in UNFINISHED:
                try:
                    watch.job = await run_in_threadpool(self._jobs.get, watch.job.owner, watch.job.id)
                except ModelkilnError:
                    watch.is_deleted = True
            has_news = watch.is_streamed and event_count > len(watch.events)
            if has_news:
                events = await run_in_threadpool(self._jobs.events, watch.job, len(watch.events))
                watch.events += [
                    format_sse_event(data_str=json.dumps(row.data), event=row.kind, id=str(row.number))
                    for row in events
                ]
            watch.is_over = status not in UNFINISHED
            if has_news or watch.is_over:
                watch.notify()
