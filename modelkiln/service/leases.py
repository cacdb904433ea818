"""The job store as workers use it.

A claim starts a new attempt. Every later write is one UPDATE conditional on that attempt, so a worker whose job
was cancelled, deleted or given to another changes nothing, and learns so from the result.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Engine, func, select, update
from sqlalchemy.orm import sessionmaker

from modelkiln.contract.errors import Failure
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Outcome, Stage, Step
from modelkiln.service.tables import JobRow, StoredFile, UploadRow, now


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    step: Step
    options: Options
    files: list[StoredFile]
    samples: StoredFile | None


class Leases:
    def __init__(self, engine: Engine, seconds: float, max_attempts: int) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        self._length = timedelta(seconds=seconds)
        self._max_attempts = max_attempts

    def claim(self, job_id: str) -> Lease | None:
        """Take a queued job. A message that arrives twice finds nothing to take."""
        claim = update(JobRow).filter_by(id=job_id, status="queued")
        claim = claim.values(
            status="running",
            attempt=JobRow.attempt + 1,
            due_at=now() + self._length,
            started_at=func.coalesce(JobRow.started_at, now()),
        )
        with self._sessions.begin() as session:
            job = session.scalar(claim.returning(JobRow))
            if job is None:
                return None
            upload = session.get_one(UploadRow, job.upload_id)
        return Lease(job.id, job.attempt, job.step, Options.model_validate(job.options), upload.files, upload.samples)

    def heartbeat(self, lease: Lease, stage: Stage | None) -> bool:
        return self._write(lease, stage=stage, due_at=now() + self._length)

    def release(self, lease: Lease) -> bool:
        """Put the job back for the next sweep to send."""
        return self._write(lease, status="queued", stage=None, due_at=now())

    def finish(self, lease: Lease, outcome: Outcome, artifacts: list[StoredFile]) -> bool:
        return self._write(
            lease,
            status="failed" if outcome.error else "succeeded",
            stage=None,
            finished_at=now(),
            error=_as_json(outcome.error),
            report=_as_json(outcome.report),
            inspection=_as_json(outcome.inspection),
            artifacts=artifacts,
        )

    def _write(self, lease: Lease, **values: Any) -> bool:
        held = update(JobRow).filter_by(id=lease.job_id, attempt=lease.attempt, status="running")
        with self._sessions.begin() as session:
            return session.scalar(held.values(values).returning(JobRow.id)) is not None

    def requeue_expired(self) -> None:
        """Take jobs back from workers that went silent, and give up on those that keep doing this."""
        failure = Failure(
            code="internal_error",
            message=f"The worker stopped answering during each of {self._max_attempts} attempts at this job.",
            hint="The model may exhaust the worker's memory. Have the worker's log checked, then submit it again.",
        )
        expired = update(JobRow).where(JobRow.status == "running", JobRow.due_at < now())
        with self._sessions.begin() as session:
            session.execute(
                expired.where(JobRow.lost_attempts + 1 >= self._max_attempts).values(
                    status="failed", stage=None, finished_at=now(), error=_as_json(failure)
                )
            )
            session.execute(expired.values(status="queued", stage=None, lost_attempts=JobRow.lost_attempts + 1))

    def take_overdue(self, limit: int | None = None) -> list[str]:
        """Queued jobs, oldest first, whose message may have vanished. Each is handed out once a lease length."""
        oldest = select(JobRow.number).filter_by(status="queued").order_by(JobRow.number).limit(limit)
        overdue = update(JobRow).where(JobRow.number.in_(oldest), JobRow.status == "queued", JobRow.due_at <= now())
        with self._sessions.begin() as session:
            rows = session.execute(overdue.values(due_at=now() + self._length).returning(JobRow.number, JobRow.id))
            return [job_id for _, job_id in sorted(rows)]


def _as_json(value: BaseModel | None) -> dict[str, Any] | None:
    return value.model_dump(mode="json") if value else None
