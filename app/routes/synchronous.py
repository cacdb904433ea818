"""The routes that submit a job and answer with its result."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app import uploads
from app.dependencies import JobWatcher, Owner, Service
from app.downloads import OPENAPI_FILE, artifact_of, send_file
from app.job_responses import location, wait_for
from app.problems import problem
from app.submission import IdempotencyKey, submit
from modelkiln.contract.errors import Failure, ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Inspection
from modelkiln.contract.steps import ARTIFACT_NAMES, data_file, main_artifact
from modelkiln.service.storage import Storage
from modelkiln.service.tables import JobRow

router = APIRouter(prefix="/v1", tags=["in one request"])


@router.post("/convert", response_class=Response, responses={200: OPENAPI_FILE}, openapi_extra=uploads.OPENAPI_BODY)
async def convert(
    request: Request,
    service: Service,
    watcher: JobWatcher,
    owner: Owner,
    artifact: Annotated[
        str | None, Query(description="The artifact to return. The default is the engine, reduced model or model.onnx.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Convert a model and answer with the file. `Location` names the job, which goes on if you hang up."""
    if artifact and artifact not in ARTIFACT_NAMES:
        message = f"No job has an artifact called {artifact[:64]!r}."
        raise ModelkilnError("invalid_request", message, f"Ask for one of {listed(ARTIFACT_NAMES, limit=20)}.")
    job = await submit(request, service, owner, "convert", idempotency_key)
    job = await wait_for(request, service, watcher, job, service.settings.wait_seconds)
    name = artifact or main_artifact(Options.model_validate(job.options))
    response = _error_response(job) or await _single_file_response(request, service.storage, job, name)
    response.headers["Location"] = location(request, job)
    return response


@router.post("/inspect", response_model=Inspection, openapi_extra=uploads.OPENAPI_BODY)
async def inspect(
    request: Request, service: Service, watcher: JobWatcher, owner: Owner, idempotency_key: IdempotencyKey = None
) -> Response:
    """Say what a model is and how it would be read, without converting it. Rerun the job to convert it."""
    job = await submit(request, service, owner, "inspect", idempotency_key)
    job = await wait_for(request, service, watcher, job, service.settings.wait_seconds)
    response = _error_response(job) or Response(
        Inspection.model_validate(job.inspection).model_dump_json(), media_type="application/json"
    )
    response.headers["Location"] = location(request, job)
    return response


async def _single_file_response(request: Request, storage: Storage, job: JobRow, name: str) -> Response:
    if any(file["name"] == data_file(name) for file in job.artifacts) or name.endswith(data_file("")):
        model = name.removesuffix(data_file(""))
        message = f"The model is larger than 2 GB, so it is in two files: {model} and {data_file(model)}."
        return problem(
            Failure(code="conflict", message=message, hint=f"Download both from job {job.id} into one folder."), 409
        )
    try:
        return await send_file(request, storage, job, artifact_of(job, name))
    except ModelkilnError as error:
        return problem(error.failure, 404)


def _error_response(job: JobRow) -> Response | None:
    match job.status:
        case "succeeded":
            return None
        case "failed":
            return problem(Failure.model_validate(job.error), 422)
        case "cancelled":
            message = f"Job {job.id} was cancelled."
            return problem(Failure(code="conflict", message=message, hint="Submit the model again."), 409)
        case _:
            message = f"Job {job.id} is still {job.status}. The wait timed out, but the job continues."
            hint = f"Wait for it with GET /v1/jobs/{job.id}?wait=60."
            return problem(Failure(code="busy", message=message, hint=hint), 504)
