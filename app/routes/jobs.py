"""The routes that create, list, read, rerun, cancel and delete jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import StringConstraints

from app import bodies, uploads
from app.additions import Additions
from app.dependencies import JobWatcher, Owner, Service
from app.job_responses import job_response, job_responses, location, wait_for
from app.submission import IdempotencyKey, resubmit, submit
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.job import Job, JobPage, Status
from modelkiln.service.jobs import checked_id, no_such_job

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_LabelFilter = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+=[^\x00]*$")]
_RERUN_BODY = {
    "requestBody": {
        "content": {"application/json": {"schema": {"type": "object"}, "example": {}}, **uploads.OPENAPI_FORM}
    }
}


@router.post("", status_code=202, openapi_extra=uploads.OPENAPI_BODY)
async def create_job(
    request: Request, response: Response, service: Service, owner: Owner, idempotency_key: IdempotencyKey = None
) -> Job:
    """Queue a conversion, and answer at once."""
    job = await submit(request, service, owner, "convert", idempotency_key)
    response.headers["Location"] = location(request, job)
    return await job_response(request, service, job)


@router.get("")
def list_jobs(
    request: Request,
    service: Service,
    owner: Owner,
    status: Status | None = None,
    label: Annotated[
        list[_LabelFilter] | None, Query(max_length=16, description="`key=value`; a job must have all of them.")
    ] = None,
    search: Annotated[
        str,
        Query(
            max_length=200,
            pattern=r"^[^\x00]*$",
            description="Words that must each occur in a job's file names, labels or title.",
        ),
    ] = "",
    brief: Annotated[bool, Query(description="Leave out each job's `report` and `inspection`.")] = False,
    cursor: Annotated[
        str | None, Query(pattern=r"^[0-9]{1,18}$", description="The previous page's `next_cursor`.")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> JobPage:
    """Your jobs, newest first."""
    labels = [(key, value) for key, _, value in (entry.partition("=") for entry in label or [])]
    jobs = service.jobs.newest(
        owner, status=status, labels=labels, before=int(cursor or 0), limit=limit + 1, words=search.split()
    )
    next_cursor = str(jobs[limit - 1].number) if len(jobs) > limit else None
    items = job_responses(request, service, jobs[:limit])
    briefly = {"report": None, "inspection": None} if brief else {}
    return JobPage(items=[job.model_copy(update=briefly) for job in items], next_cursor=next_cursor)


@router.get("/{job_id}")
async def get_job(
    request: Request,
    service: Service,
    watcher: JobWatcher,
    owner: Owner,
    job_id: str,
    wait: Annotated[float, Query(ge=0, description="Seconds to wait for the job to end.")] = 0,
) -> Job:
    """The job, with its report and artifacts once it has ended."""
    job = await run_in_threadpool(service.jobs.get, owner, job_id)
    return await job_response(request, service, await wait_for(request, service, watcher, job, wait))


@router.post("/{job_id}/rerun", status_code=202, openapi_extra=_RERUN_BODY)
async def rerun_job(
    request: Request,
    response: Response,
    service: Service,
    owner: Owner,
    job_id: str,
    keep_samples: Annotated[bool, Query(description="With a form: `false` leaves out the earlier samples.")] = True,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Convert the same upload as a new job. A JSON body holds the new options, which replace the old ones.

    A form may add files and samples too. Each replaces an earlier one of its name.
    A form without `options` keeps the old ones.
    """
    earlier = await run_in_threadpool(service.jobs.get, owner, job_id)
    if uploads.is_a_form(request):
        job = await submit(request, service, owner, "convert", idempotency_key, Additions(earlier, keep_samples))
    else:
        body = bytearray()
        with bodies.counted(request, owner, service.settings):
            async for chunk in bodies.chunks_of(request, service.settings):
                body += chunk
                uploads.check_options_size(len(body), service.settings)
        job = await run_in_threadpool(resubmit, service, earlier, bytes(body), idempotency_key)
    response.headers["Location"] = location(request, job)
    return await job_response(request, service, job)


@router.post("/{job_id}/cancel")
def cancel_job(request: Request, service: Service, owner: Owner, job_id: str) -> Job:
    """Stop a queued or running job."""
    job = service.jobs.cancel(owner, job_id)
    if job.status != "cancelled":
        raise ModelkilnError(
            "conflict", f"Job {job.id} has already {job.status}.", "To remove a job that has ended, send DELETE."
        )
    return job_responses(request, service, [job])[0]


@router.delete("/{job_id}", status_code=204)
def delete_job(service: Service, owner: Owner, job_id: str) -> None:
    """Stop the job if it is running, and remove it with its files."""
    if not service.remover.remove_job(checked_id(job_id), owner):
        raise no_such_job(job_id)
