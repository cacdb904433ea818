from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.downloads import OPENAPI_FILE, send_artifact
from app.services import Owner, Service

router = APIRouter(prefix="/v1/jobs/{job_id}/artifacts", tags=["jobs"])


@router.head("/{name}", include_in_schema=False)
@router.get(
    "/{name}",
    response_class=Response,
    responses={200: OPENAPI_FILE, 206: OPENAPI_FILE, 304: {"description": "The ETag still holds."}},
)
async def download_artifact(request: Request, service: Service, owner: Owner, job_id: str, name: str) -> Response:
    """One of the job's files. The `ETag` is its SHA-256, and `Range` resumes a download."""
    job = await run_in_threadpool(service.jobs.get, owner, job_id)
    return await send_artifact(request, service.storage, job, name)
