"""The job store as workers use it.

A claim starts a new attempt. Every later write is one UPDATE conditional on that attempt, so a worker whose job
was cancelled, deleted or given to another changes nothing, and learns so from the result.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Engine, func, insert, select, update
from sqlalchemy.orm import Session, sessionmaker

from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import Outcome, Stage, Step
from modelkiln.service import counters
from modelkiln.service.tables import EventRow, JobRow, SearchRow, StoredFile, UploadRow, now
from modelkiln.service.titles import further_search_text
from modelkiln.service.turns import in_turn


@dataclass(frozen=True)
class Lease:
    """A worker's claim on one attempt at a job, with all that it needs to run the step."""

    job_id: str
    owner: str
    attempt: int
    lost_attempts: int
    step: Step
    queue: str
    options: Options
    files: list[StoredFile]
    samples: list[StoredFile]
    # What the conversion left, for the `engine` step.
    report: Report | None
    artifacts: list[StoredFile]
    made_with: str | None


@dataclass(frozen=True)
class Result:
    """What an attempt produced: its outcome, its stored artifacts and its time in each stage."""

    outcome: Outcome
    artifacts: list[StoredFile]
    made_with: str | None = None
    stage_seconds: dict[Stage, float] = field(default_factory=dict)


Events = Sequence[tuple[str, dict[str, Any]]]
_IDLE: dict[str, Any] = {"stage": None, "progress": None}


class Leases:
    """The database operations with which a worker claims a job, renews its lease and records its result."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        self._length = timedelta(seconds=seconds)

    def claim_next(self, job_id: str, queue: str) -> Lease | None:
        """Take the job whose turn it is. A message about `job_id` says only that its queue has one more job.

        A job that has lost an attempt may have to pause, and meanwhile only its own message starts it.
        """
        with self._sessions() as session:
            retries = select(JobRow.id).filter_by(status="queued", queue=queue).where(JobRow.lost_attempts > 0)
            pausing = set(session.scalars(retries.where(JobRow.due_at > now())))
            ids = [job_id] * (job_id in pausing) + [each for each in in_turn(session, queue) if each not in pausing]
        return next(filter(None, (self.claim(each, [queue]) for each in ids)), None)

    def claim(self, job_id: str, queues: Collection[str]) -> Lease | None:
        """Take one job, unless another worker has it already or it has moved on to another queue."""
        claim = update(JobRow).filter_by(id=job_id, status="queued").where(JobRow.queue.in_(queues))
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
        return Lease(
            job_id=job.id,
            owner=job.owner,
            attempt=job.attempt,
            lost_attempts=job.lost_attempts,
            step=job.step,
            queue=job.queue,
            options=Options.model_validate(job.options),
            files=upload.files,
            samples=upload.samples,
            report=Report.model_validate(job.report) if job.report else None,
            artifacts=job.artifacts,
            made_with=job.made_with,
        )

    def heartbeat(self, lease: Lease, stage: Stage | None, progress: float | None = None, events: Events = ()) -> bool:
        with self._sessions.begin() as session:
            return _write(session, lease, events, stage=stage, progress=progress, due_at=now() + self._length)

    def release(self, lease: Lease, events: Events = (), *, as_lost: bool = False, after_seconds: float = 0) -> bool:
        """Put the job back for a sweep to send. A lost attempt counts towards giving up."""
        values = {"due_at": now() + timedelta(seconds=after_seconds), "lost_attempts": lease.lost_attempts + as_lost}
        with self._sessions.begin() as session:
            return _write(session, lease, events, status="queued", **values, **_IDLE)

    def hand_over(self, lease: Lease, result: Result, queue: str, events: Events = ()) -> bool:
        """Queue the same job for its engine."""
        values = {"step": "engine", "queue": queue, "handed_over_at": now(), "due_at": now() + self._length}
        return self._record(lease, result, events, status="queued", lost_attempts=0, **values)

    def finish(self, lease: Lease, result: Result, events: Events = ()) -> bool:
        error = result.outcome.error
        return self._record(
            lease, result, events, status="failed" if error else "succeeded", finished_at=now(), error=as_json(error)
        )

    def _record(self, lease: Lease, result: Result, events: Events, **values: Any) -> bool:
        outcome = result.outcome
        values |= {"report": as_json(outcome.report or lease.report), "inspection": as_json(outcome.inspection)}
        with self._sessions.begin() as session:
            if _write(
                session, lease, events, artifacts=result.artifacts, made_with=result.made_with, **values, **_IDLE
            ):
                if lease.step != "engine":
                    number = select(JobRow.number).filter_by(id=lease.job_id).scalar_subquery()
                    text = SearchRow.text + further_search_text(values["report"] or values["inspection"])
                    session.execute(update(SearchRow).filter_by(job_number=number).values(text=text))
                ended = [counters.outcome(values["status"], outcome.error)] if "finished_at" in values else []
                counters.add(session, [*ended, *counters.durations(result.stage_seconds)])
                return True
            # An earlier try at this write may have gone through, though its connection was lost.
            recorded = session.scalar(select(JobRow.artifacts).filter_by(id=lease.job_id))
            return bool(recorded) and recorded == result.artifacts != lease.artifacts


def _write(session: Session, lease: Lease, events: Events, **values: Any) -> bool:
    held = update(JobRow).filter_by(id=lease.job_id, attempt=lease.attempt, status="running")
    held = held.values(event_count=JobRow.event_count + len(events), **values)
    row = session.execute(held.returning(JobRow.number, JobRow.event_count)).first()
    if row and events:
        numbered = enumerate(events, row.event_count - len(events) + 1)
        session.execute(
            insert(EventRow),
            [
                {"job_number": row.number, "number": number, "kind": kind, "data": data}
                for number, (kind, data) in numbered
            ],
        )
    return row is not None


def as_json(value: BaseModel | None) -> dict[str, Any] | None:
    return value.model_dump(mode="json") if value else None
