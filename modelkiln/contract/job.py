"""A job, as clients see it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from modelkiln.contract.errors import Failure
from modelkiln.contract.report import Inspection, Report
from modelkiln.contract.steps import Stage

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Artifact(BaseModel):
    """A file that a job has made, with the URL to download it from."""

    name: str
    size: int
    sha256: str
    url: str


class Delivery(BaseModel):
    """The state of the call to a job's webhook."""

    status: Literal["pending", "delivered", "failed"]
    attempts: int = 0
    last_error: str | None = None


class Job(BaseModel):
    """One conversion or inspection: its status, its options and, once it has ended, its results."""

    id: str
    title: str = Field("", description="The label `name`, or else the model's name as far as its files show it.")
    is_inspection: bool = False
    status: Status
    stage: Stage | None
    progress: float | None = Field(None, description="How much of an engine's build is done, from 0 to 1.")
    queue_position: int | None = Field(
        None, description="While it is queued; 1 is next. API keys take turns, so it may rise."
    )
    cached: bool = False
    files: list[str] = Field([], description="The names of the uploaded files, up to 100.")
    file_count: int = 0
    has_samples: bool = False
    samples: list[str] = Field([], description="The names of the files of samples, up to 100.")
    sample_count: int = 0
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = None
    options: dict[str, Any]
    error: Failure | None
    artifacts: list[Artifact]
    report: Report | None
    inspection: Inspection | None
    webhook: Delivery | None = None


class JobPage(BaseModel):
    """One page of a list of jobs, with the cursor of the next page."""

    items: list[Job]
    next_cursor: str | None
