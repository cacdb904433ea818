import logging
from typing import get_args

from fastapi import APIRouter
from pydantic import BaseModel

import modelkiln
from app.services import Owner, Service
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import DEFAULT_OPSET, MAX_OPSET, MIN_OPSET
from modelkiln.contract.report import Format
from modelkiln.service.workers import WorkerDescription

router = APIRouter(tags=["service"])

_log = logging.getLogger(__name__)


class Health(BaseModel):
    status: str = "ok"


class Opsets(BaseModel):
    min: int = MIN_OPSET
    default: int = DEFAULT_OPSET
    max: int = MAX_OPSET


class Limits(BaseModel):
    max_upload_bytes: int
    max_unpacked_bytes: int
    max_files: int
    max_options_bytes: int
    job_seconds: float
    trial_seconds: float
    wait_seconds: float


class Capabilities(BaseModel):
    formats: list[Format]
    opsets: Opsets
    limits: Limits
    versions: dict[str, str]
    workers: list[WorkerDescription]


@router.get("/v1/capabilities")
def capabilities(service: Service, _owner: Owner) -> Capabilities:
    """What this deployment takes, and who is there to do the work. Library versions are the workers'."""
    workers = service.workers.alive()
    return Capabilities(
        formats=list(get_args(Format)),
        opsets=Opsets(),
        limits=Limits.model_validate(service.settings, from_attributes=True),
        versions=(workers[0].versions if workers else {}) | {"modelkiln": modelkiln.__version__},
        workers=workers,
    )


@router.get("/healthz")
async def alive() -> Health:
    """The API process answers."""
    return Health()


@router.get("/readyz")
def ready(service: Service) -> Health:
    """A job can be taken and run: the database, storage and broker answer, and a worker is alive."""
    checks = {"database": service.workers.alive, "storage": service.storage.check, "broker": service.dispatcher.check}
    for part, check in checks.items():
        try:
            check()
        except Exception as error:  # The cause may name a host or a user, so it goes only to the log.
            _log.warning("The %s is not ready: %s", part, error)
            raise ModelkilnError("busy", f"The {part} does not answer.", "The API's log has the cause.") from error
    if not service.workers.alive():
        raise ModelkilnError("busy", "No worker is alive.", "Start one with `modelkiln worker`, or wait for it.")
    return Health()
