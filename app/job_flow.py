"""What several routes do with a job: submit it, wait for it and show it."""

import time
from typing import Annotated

import anyio
from fastapi import Header, Request
from fastapi.concurrency import run_in_threadpool

from app import uploads
from app.services import Services
from modelkiln.contract.job import UNFINISHED, Artifact, Job
from modelkiln.contract.steps import Step
from modelkiln.service.storage import upload_prefix
from modelkiln.service.tables import JobRow

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.2

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="A retry with the same key and content gets the first request's job.",
    ),
]


async def submit(request: Request, service: Services, owner: str, step: Step, idempotency_key: str | None) -> JobRow:
    submission = await uploads.receive(request, service.storage, service.settings)
    return await run_in_threadpool(_queue, service, owner, step, submission, idempotency_key)


def _queue(service: Services, owner: str, step: Step, submission: uploads.Submission, key: str | None) -> JobRow:
    upload_id, job = submission.upload.id, None
    try:
        job = service.jobs.add(owner, step, submission.upload, submission.options, key)
    finally:
        if job is None or job.upload_id != upload_id:  # Refused, or a retry of a request that has its files already.
            service.storage.delete(upload_prefix(upload_id))
    if job.upload_id == upload_id:
        service.dispatcher.send(job.id)
    return job


async def wait_for(request: Request, service: Services, owner: str, job_id: str, seconds: float) -> JobRow:
    """The job as soon as it has ended, or as it is when the time is up or the client has left."""
    deadline = time.monotonic() + min(seconds, service.settings.wait_seconds)
    pause = _FIRST_PAUSE_SECONDS
    while True:
        job = await run_in_threadpool(service.jobs.get, owner, job_id)
        remaining = deadline - time.monotonic()
        if job.status not in UNFINISHED or remaining <= 0 or await request.is_disconnected():
            return job
        await anyio.sleep(min(pause, remaining))
        pause = min(pause * 1.2, _LONGEST_PAUSE_SECONDS)


def location(request: Request, job: JobRow) -> str:
    return request.url_for("get_job", job_id=job.id).path


def present(request: Request, job: JobRow) -> Job:
    artifacts = [
        Artifact(
            name=file["name"],
            size=file["size"],
            sha256=file["sha256"],
            url=request.url_for("download_artifact", job_id=job.id, name=file["name"]).path,
        )
        for file in job.artifacts
    ]
    stored = {name: getattr(job, name) for name in Job.model_fields if hasattr(job, name)}
    return Job.model_validate(stored | {"artifacts": artifacts})
