"""The routes that submit a job and answer with its result."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app import uploads
from app.downloads import OPENAPI_FILE, send_artifact
from app.job_flow import IdempotencyKey, location, submit, wait_for
from app.problems import problem
from app.services import Owner, Service, Services
from modelkiln.contract.errors import Failure, ModelkilnError, listed
from modelkiln.contract.report import Inspection
from modelkiln.contract.steps import ARTIFACT_NAMES, MODEL, Step
from modelkiln.service.tables import JobRow

router = APIRouter(prefix="/v1", tags=["in one request"])


@router.post("/convert", response_class=Response, responses={200: OPENAPI_FILE}, openapi_extra=uploads.OPENAPI_BODY)
async def convert(
    request: Request,
    service: Service,
    owner: Owner,
    artifact: Annotated[str, Query(description="Which of the job's files to answer with.")] = MODEL,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Convert a model and answer with the file. `Location` names the job, which goes on if you hang up."""
    if artifact not in ARTIFACT_NAMES:
        message = f"No job has an artifact called {artifact[:64]!r}."
        raise ModelkilnError("invalid_request", message, f"Ask for one of {listed(ARTIFACT_NAMES)}.")
    job = await _run(request, service, owner, "convert", idempotency_key)
    try:
        response = _refusal(job) or await send_artifact(request, service.storage, job, artifact)
    except ModelkilnError as error:
        response = problem(error.failure, 404)
    response.headers["Location"] = location(request, job)
    return response


@router.post("/inspect", response_model=Inspection, openapi_extra=uploads.OPENAPI_BODY)
async def inspect(request: Request, service: Service, owner: Owner, idempotency_key: IdempotencyKey = None) -> Response:
    """Say what a model is and how it would be read, without converting it. Rerun the job to convert it."""
    job = await _run(request, service, owner, "inspect", idempotency_key)
    response = _refusal(job) or Response(
        Inspection.model_validate(job.inspection).model_dump_json(), media_type="application/json"
    )
    response.headers["Location"] = location(request, job)
    return response


async def _run(request: Request, service: Services, owner: str, step: Step, idempotency_key: str | None) -> JobRow:
    job = await submit(request, service, owner, step, idempotency_key)
    return await wait_for(request, service, owner, job.id, service.settings.wait_seconds)


def _refusal(job: JobRow) -> Response | None:
    match job.status:
        case "succeeded":
            return None
        case "failed":
            return problem(Failure.model_validate(job.error), 422)
        case "cancelled":
            message = f"Job {job.id} was cancelled."
            return problem(Failure(code="conflict", message=message, hint="Submit the model again."), 409)
        case _:
            message = f"Job {job.id} is still {job.status}, and goes on."
            hint = f"Wait for it with GET /v1/jobs/{job.id}?wait=60."
            return problem(Failure(code="busy", message=message, hint=hint), 504)
