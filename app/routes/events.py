"""The route that streams a job's events.

Events are encoded by `fastapi.sse`, but the route does not yield them to an `EventSourceResponse`, for two reasons
that were measured with FastAPI 0.168:

- It encodes each event again for each client, and passes it through two queues to a write of its own. Every stream
  starts by replaying its job's events, and 2,000 of them took about 260 ms of the event loop's time. Here they are
  encoded once for all clients and sent in one write, which took 3 ms.
- A client that hangs up while events are flowing often makes it raise `BrokenResourceError`, which is logged with a
  traceback as a fault of the server. The web page hangs up whenever its user leaves a running job.
"""

import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event

from app.dependencies import JobWatcher, Owner, Service
from app.watcher import Watcher
from modelkiln.service.tables import JobRow

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])

_MEDIA_TYPE = "text/event-stream"
_PING_SECONDS = 15


@router.get(
    "/events",
    response_class=StreamingResponse,
    responses={200: {"description": "Server-sent events.", "content": {_MEDIA_TYPE: {}}}},
)
async def stream_events(
    service: Service,
    watcher: JobWatcher,
    owner: Owner,
    job_id: str,
    last_event_id: Annotated[int, Header(alias="Last-Event-ID", ge=0, description="Resume after this event.")] = 0,
) -> StreamingResponse:
    """`stage` and `log` events from the job's start, then one `end` event with its `status`."""
    job = await run_in_threadpool(service.jobs.get, owner, job_id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(watcher, job, last_event_id), headers=headers, media_type=_MEDIA_TYPE)


async def _events(watcher: Watcher, job: JobRow, sent: int) -> AsyncIterator[bytes]:
    quiet_since = time.monotonic()
    with watcher.watch(job, with_events=True) as watch:
        while not watcher.is_closing:
            if news := watch.events[sent:]:
                sent, quiet_since = sent + len(news), time.monotonic()
                yield b"".join(news)
            elif watch.is_over:
                status = "deleted" if watch.is_deleted else watch.job.status
                yield format_sse_event(data_str=json.dumps({"status": status}), event="end")
                return
            elif time.monotonic() - quiet_since > _PING_SECONDS:
                quiet_since = time.monotonic()
                yield KEEPALIVE_COMMENT
            else:
                await watch.changed(seconds=1)
