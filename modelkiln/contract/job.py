"""A job, as clients see it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from modelkiln.contract.errors import Failure
from modelkiln.contract.report import Inspection, Report
from modelkiln.contract.steps import Stage

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Artifact(BaseModel):
    name: str
    size: int
    sha256: str
    url: str


class Job(BaseModel):
    id: str
    status: Status
    stage: Stage | None
    cached: bool = False
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    options: dict[str, Any]
    error: Failure | None
    artifacts: list[Artifact]
    report: Report | None
    inspection: Inspection | None


class JobPage(BaseModel):
    items: list[Job]
    next_cursor: str | None
