"""Helpers for routes that answer with a job: wait for it to end, and turn its row into the response."""

import time
from collections.abc import Sequence

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from app.watcher import Watcher
from modelkiln.contract.job import UNFINISHED, Job
from modelkiln.service.jobs import as_job, no_such_job
from modelkiln.service.parts import Parts
from modelkiln.service.tables import JobRow

_CHECK_THE_CLIENT_SECONDS = 1


async def wait_for(request: Request, parts: Parts, watcher: Watcher, job: JobRow, seconds: float) -> JobRow:
    """The job as soon as it has ended, or as it is when the time is up or the client has left."""
    if job.status not in UNFINISHED or not seconds:
        return job
    deadline = time.monotonic() + min(seconds, parts.settings.wait_seconds)
    with watcher.watch(job) as watch:
        while not watch.is_over:
            remaining = deadline - time.monotonic()
            if remaining <= 0 or watcher.is_closing:
                return await run_in_threadpool(parts.jobs.get, job.owner, job.id)
            await watch.changed(min(remaining, _CHECK_THE_CLIENT_SECONDS))
            if not watch.is_over and await request.is_disconnected():
                break
    if watch.is_deleted:
        raise no_such_job(job.id)
    return watch.job


def location(request: Request, job: JobRow) -> str:
    return f"{request.scope['root_path']}/v1/jobs/{job.id}"


async def job_response(request: Request, parts: Parts, job: JobRow) -> Job:
    if job.status == "queued":  # Its position takes a query.
        return (await run_in_threadpool(job_responses, request, parts, [job]))[0]
    return job_responses(request, parts, [job])[0]


def job_responses(request: Request, parts: Parts, jobs: Sequence[JobRow]) -> list[Job]:
    positions, retention = parts.jobs.positions(jobs), parts.settings.retention_seconds
    return [as_job(job, request.scope["root_path"], retention, positions.get(job.id)) for job in jobs]
