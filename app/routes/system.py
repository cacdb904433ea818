"""The routes that describe the deployment: its capabilities, liveness and readiness."""

import logging
from typing import Literal, get_args

from fastapi import APIRouter
from pydantic import BaseModel, Field

import modelkiln
from app.dependencies import Owner, Service
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import DEFAULT_OPSET, MAX_OPSET, MIN_OPSET
from modelkiln.contract.report import Format
from modelkiln.contract.steps import Confinement
from modelkiln.contract.versions import readable_formats
from modelkiln.service.queues import CHECK, CPU, GPU
from modelkiln.service.workers import WorkerDescription

router = APIRouter(tags=["service"])

_TENSORRT_MODES: dict[str, Literal["check", "build"]] = {CHECK: "check", GPU: "build"}

_log = logging.getLogger(__name__)


class Health(BaseModel):
    """The answer of a liveness or readiness probe that has passed."""

    status: str = "ok"


class Opsets(BaseModel):
    """The ONNX opsets that a conversion can target."""

    min: int = MIN_OPSET
    default: int = DEFAULT_OPSET
    max: int = MAX_OPSET


class Limits(BaseModel):
    """The limits on size and time that this deployment sets."""

    max_upload_bytes: int
    max_unpacked_bytes: int
    max_files: int
    max_options_bytes: int
    max_file_bytes: int
    max_queued_jobs: int
    job_memory_bytes: int | None
    job_seconds: float
    build_seconds: float
    retention_seconds: float | None
    trial_seconds: float
    wait_seconds: float


class Capabilities(BaseModel):
    """The formats, limits, workers and optional features of this deployment."""

    formats: list[Format]
    opsets: Opsets
    limits: Limits
    versions: dict[str, str]
    workers: list[WorkerDescription]
    sandbox: Confinement = Field(description="The sandbox features that every live worker has.")
    tensorrt: list[Literal["check", "build"]] = Field(description="What live workers can do for `tensorrt`.")
    gpu_faults: list[str] = Field(description="Why some of the live workers' GPUs take no jobs.")
    code: bool = Field(description="Whether every live worker that converts honours the option `code`.")
    huggingface: bool = Field(description="Whether every live worker that converts reads Hugging Face folders.")
    webhooks: bool
    source_prefixes: list[str]


@router.get("/v1/capabilities")
def capabilities(service: Service, _owner: Owner) -> Capabilities:
    """The formats, limits and live workers of this deployment. Library versions are the workers'."""
    workers = service.workers.alive()
    converters = [worker for worker in workers if CPU in worker.queues]
    queues = {queue for worker in workers for queue in worker.queues}
    landlock = min((worker.sandbox.landlock_abi or 0 for worker in workers), default=0)
    return Capabilities(
        formats=[name for name in get_args(Format) if all(name in worker.formats for worker in converters)]
        if converters
        else readable_formats(),
        sandbox=Confinement(
            landlock_abi=landlock or None, seccomp=bool(workers) and all(worker.sandbox.seccomp for worker in workers)
        ),
        tensorrt=[mode for queue, mode in _TENSORRT_MODES.items() if queue in queues],
        gpu_faults=[fault for worker in workers for fault in worker.gpu_faults],
        code=bool(converters) and all(worker.runs_code for worker in converters),
        huggingface=bool(converters)
        and all({"transformers", "torch"} <= worker.versions.keys() for worker in converters),
        webhooks=service.settings.webhook_secret is not None,
        source_prefixes=service.settings.source_prefixes,
        opsets=Opsets(),
        limits=Limits.model_validate(service.settings, from_attributes=True),
        versions=(converters[0].versions if converters else {}) | {"modelkiln": modelkiln.__version__},
        workers=workers,
    )


@router.get("/healthz")
async def alive() -> Health:
    """The liveness probe. It passes whenever the API process answers."""
    return Health()


@router.get("/readyz")
def ready(service: Service) -> Health:
    """The readiness probe. It passes if the database, storage and broker answer, and a worker is alive."""
    checks = {"database": service.workers.alive, "storage": service.storage.check, "broker": service.dispatcher.check}
    for part, check in checks.items():
        try:
            check()
        except Exception as error:  # The cause may name a host or a user, so it goes only to the log.
            _log.warning("The %s is not ready: %s", part, error)
            raise ModelkilnError("busy", f"The {part} does not answer.", "See the API's log for the cause.") from error
    if not any(CPU in worker.queues for worker in service.workers.alive()):
        raise ModelkilnError("busy", "No worker is alive.", "Start one with `modelkiln worker`, or wait for it.")
    return Health()
