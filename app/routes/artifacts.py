"""The routes that download a job's artifacts and uploaded files."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from app.dependencies import Owner, Service
from app.downloads import OPENAPI_FILE, artifact_of, send_file
from modelkiln.contract.errors import ModelkilnError

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])

_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: OPENAPI_FILE,
    206: OPENAPI_FILE,
    304: {"description": "The file has not changed: its ETag matches If-None-Match."},
}


@router.head("/artifacts/{name}", include_in_schema=False)
@router.get(
    "/artifacts/{name}",
    response_class=Response,
    responses=_RESPONSES | {307: {"description": "A redirect to a signed URL, if the operator has enabled them."}},
)
async def download_artifact(
    request: Request, service: Service, owner: Owner, job_id: str, name: str, redirect: bool = True
) -> Response:
    """One of the job's files. The `ETag` is its SHA-256, and `Range` resumes a download."""
    job = await run_in_threadpool(service.jobs.get, owner, job_id)
    file, seconds = artifact_of(job, name), service.settings.signed_url_seconds
    if (
        seconds
        and redirect
        and request.method == "GET"
        and (url := await service.storage.signed_url(file["key"], seconds))
    ):
        return RedirectResponse(url)
    return await send_file(request, service.storage, job, file)


@router.get("/files/{name:path}", response_class=Response, responses=_RESPONSES)
async def download_upload(request: Request, service: Service, owner: Owner, job_id: str, name: str) -> Response:
    """One of the files that were uploaded for the job."""
    job = await run_in_threadpool(service.jobs.get, owner, job_id)
    file = next((file for file in job.upload.files if file["name"] == name), None)
    if file is None:
        raise ModelkilnError(
            "not_found",
            f"Job {job.id} has no uploaded file {name[:64]!r}.",
            "The job's `files` field lists its uploaded files.",
        )
    return await send_file(request, service.storage, job, file)
