"""The job store as the API uses it: add, find and cancel."""

import hashlib
import json
import math
import re
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import Engine, delete, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, aliased, joinedload, sessionmaker

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.job import UNFINISHED, Artifact, Delivery, Job, Status
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Step
from modelkiln.service import counters
from modelkiln.service.queues import CPU
from modelkiln.service.tables import EventRow, GarbageRow, JobRow, LabelRow, SearchRow, StoredFile, UploadRow, now
from modelkiln.service.titles import search_text, title_of
from modelkiln.service.turns import in_turn

_WITH_UPLOAD = select(JobRow).options(joinedload(JobRow.upload))
_QUEUE_LOCK = 0x6B696C6F
_FILES_SHOWN = 100


def no_such_job(job_id: str) -> ModelkilnError:
    return ModelkilnError("not_found", f"There is no job {job_id[:64]!r}.", "GET /v1/jobs lists your jobs.")


def checked_id(job_id: str) -> str:
    """Return a job id, or raise `not_found` if it is malformed. PostgreSQL refuses some text outright."""
    if not re.fullmatch(r"[0-9a-z]+", job_id):
        raise no_such_job(job_id)
    return job_id


def as_job(row: JobRow, root_path: str, retention_seconds: float | None, queue_position: int | None = None) -> Job:
    """Turn a row into the job that clients see. `row` must have its upload loaded."""
    shown = {
        "artifacts": [
            Artifact(**file, url=f"{root_path}/v1/jobs/{row.id}/artifacts/{file['name']}") for file in row.artifacts
        ],
        "files": [file["name"] for file in row.upload.files[:_FILES_SHOWN]],
        "file_count": len(row.upload.files),
        "has_samples": bool(row.upload.samples),
        "samples": [file["name"] for file in row.upload.samples[:_FILES_SHOWN]],
        "sample_count": len(row.upload.samples),
        "title": title_of(_names_in(row.upload), row.options.get("labels", {}), row.report or row.inspection),
        "is_inspection": row.step == "inspect",
        "queue_position": queue_position,
        "expires_at": row.finished_at + timedelta(seconds=retention_seconds)
        if row.finished_at and retention_seconds
        else None,
    }
    return Job.model_validate({name: getattr(row, name) for name in Job.model_fields.keys() - shown} | shown)


def _names_in(upload: UploadRow) -> list[str]:
    return [file["name"] for file in upload.files]


def _identity_of(samples: list[StoredFile]) -> object:
    """What tells samples apart. One .npz goes by its content alone, as in the digests that earlier releases stored."""
    if samples and len(samples) == 1 and samples[0]["name"].endswith(".npz"):
        return samples[0]["sha256"]
    return [(file["name"], file["sha256"]) for file in samples or ()] or None


class QueueFull(ModelkilnError):
    """The error for a request that is refused because too many are waiting. It is answered with 429."""


@dataclass(frozen=True)
class QueueLimits:
    """How many conversions and inspections may wait."""

    in_all: float = math.inf
    of_one_key: float = math.inf


class JobStore:
    """The database operations with which the API adds, finds and cancels jobs.

    Every method that takes an id from a caller takes the owner, so that one caller never reaches another's job.
    """

    def __init__(self, engine: Engine, resend_seconds: float, limits: QueueLimits | None = None) -> None:
        self._limits = limits or QueueLimits()
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        self._resend_after = timedelta(seconds=resend_seconds)

    def draft(self, owner: str, step: Step, upload: UploadRow, options: Options, idempotency_key: str | None) -> JobRow:
        files = [sorted((file["name"], file["sha256"]) for file in upload.files), _identity_of(upload.samples)]
        return JobRow(
            id=uuid.uuid4().hex,
            owner=owner,
            step=step,
            upload=upload,
            options=options.as_given(),
            idempotency_key=idempotency_key,
            request_digest=_digest(step, *files, options.as_given()),
            content_key=_digest(owner, step, *files, options.of_the_artifacts()),
            due_at=now() + self._resend_after,
            labels=[LabelRow(key=key, value=value) for key, value in options.labels.items()],
            search=SearchRow(owner=owner, text=search_text(_names_in(upload), options.labels)),
            webhook=Delivery(status="pending").model_dump() if options.webhook else None,
            webhook_due_at=now() if options.webhook else None,
        )

    def add(self, job: JobRow, prefixes: Collection[str] = ()) -> JobRow:
        """Store a draft, or return the job that its idempotency key already made. It takes the files at `prefixes`."""
        owner, key, digest = job.owner, job.idempotency_key, job.request_digest
        try:
            with self._sessions.begin() as session:
                taken = delete(GarbageRow).where(GarbageRow.prefix.in_(prefixes), GarbageRow.due_at > now())
                if prefixes and len(session.scalars(taken.returning(GarbageRow.prefix)).all()) < len(prefixes):
                    hint = "Send it over a faster link, or ask the operator to raise MODELKILN_UPLOAD_SECONDS."
                    raise ModelkilnError("limit_exceeded", "The upload took too long.", hint)
                session.add(job)
                session.flush()  # From here on SQLite lets nobody else write, and PostgreSQL needs a lock for that.
                if not job.cached:
                    if session.get_bind().dialect.name == "postgresql":
                        session.execute(select(func.pg_advisory_xact_lock(_QUEUE_LOCK)))
                    self._require_room(session, owner, coming=0)
                counters.add(session, [counters.outcome("succeeded")] if job.cached else [])
        except IntegrityError as error:
            earlier = self.made_by(owner, key)
            if earlier is None:
                message = "The upload was deleted while this request was being handled."
                raise ModelkilnError("not_found", message, "Upload the files again.") from error
            if earlier.request_digest != digest:
                message = f"This Idempotency-Key already made job {earlier.id}, from other files or options."
                raise ModelkilnError("conflict", message, "Send a new key with each new request.") from error
            return earlier
        return job

    def made_by(self, owner: str, idempotency_key: str | None) -> JobRow | None:
        if idempotency_key is None:
            return None
        with self._sessions() as session:
            return session.scalar(_WITH_UPLOAD.filter_by(owner=owner, idempotency_key=idempotency_key))

    def same_as(self, job: JobRow, made_with: Collection[str]) -> JobRow | None:
        """The newest job that succeeded with the same owner, files and options."""
        same = select(JobRow).filter_by(content_key=job.content_key).where(JobRow.made_with.in_(made_with))
        with self._sessions() as session:
            return session.scalar(same.where(JobRow.status == "succeeded").order_by(JobRow.number.desc()).limit(1))

    def get(self, owner: str, job_id: str) -> JobRow:
        with self._sessions() as session:
            job = session.scalar(_WITH_UPLOAD.filter_by(id=checked_id(job_id)))
        if job is None or job.owner != owner:
            raise no_such_job(job_id)
        return job

    def newest(
        self,
        owner: str,
        *,
        status: Status | None,
        labels: Iterable[tuple[str, str]],
        before: int,
        limit: int,
        words: Sequence[str] = (),
    ) -> list[JobRow]:
        """The owner's jobs with that status, all of those labels, and each word in a file's name or a label."""
        query, order = _WITH_UPLOAD.filter_by(owner=owner, **({"status": status} if status else {})), JobRow.number
        if words:
            found = (SearchRow.text.contains(word.casefold(), autoescape=True) for word in words)
            # The narrow table is read first. Its own copy of the owner keeps SQLite from choosing the jobs' index.
            query = _WITH_UPLOAD.join(SearchRow).where(SearchRow.owner == owner, *found)
            query, order = query.where(JobRow.status + "" == status) if status else query, SearchRow.job_number
        for key, value in labels:
            label = aliased(LabelRow)
            query = query.join(label, (label.job_number == JobRow.number) & (label.key == key) & (label.value == value))
            order = label.job_number  # The same order, which the label's index has already.
        if before:
            query = query.where(order < min(before, 2**31 - 1))
        with self._sessions() as session:
            return list(session.scalars(query.order_by(order.desc()).limit(limit)))

    def require_room(self, owner: str) -> None:
        """Raise `QueueFull` if one more job would not fit. Only `add` decides that for good."""
        with self._sessions() as session:
            self._require_room(session, owner, coming=1)

    def _require_room(self, session: Session, owner: str, coming: int) -> None:
        queued = select(JobRow.owner, func.count()).filter_by(status="queued", queue=CPU).group_by(JobRow.owner)
        counts = {key: count for key, count in session.execute(queued)}  # noqa: C416  A result is no mapping.
        hint = "Send it again after the time in Retry-After, or ask the operator to start more workers."
        if sum(counts.values()) + coming > self._limits.in_all:
            raise QueueFull("busy", f"The queue is full, with {self._limits.in_all:,} jobs waiting.", hint)
        if counts.get(owner, 0) + coming > self._limits.of_one_key:
            raise QueueFull(
                "busy", f"The queue is full for this key, with {self._limits.of_one_key:,} of its jobs waiting.", hint
            )

    def positions(self, jobs: Sequence[JobRow]) -> dict[str, int]:
        """Where each queued job stands in its queue, by id. 1 is next. Another key's job may yet come before it."""
        queues, wanted = {job.queue for job in jobs if job.status == "queued"}, {job.id for job in jobs}
        if not queues:
            return {}
        with self._sessions() as session:
            places = (each for queue in queues for each in enumerate(in_turn(session, queue), 1))
            return {job_id: place for place, job_id in places if job_id in wanted}

    def cancel(self, owner: str, job_id: str) -> JobRow:
        """End an unfinished job. Its worker finds out at the next heartbeat, and kills the conversion."""
        unfinished = update(JobRow).filter_by(owner=owner, id=checked_id(job_id)).where(JobRow.status.in_(UNFINISHED))
        cancelled = unfinished.values(status="cancelled", stage=None, progress=None, finished_at=now())
        with self._sessions.begin() as session:
            if session.scalar(cancelled.returning(JobRow.id)):
                counters.add(session, [counters.outcome("cancelled")])
        return self.get(owner, job_id)

    def states(self, job_ids: Collection[str]) -> dict[str, tuple[Status, int]]:
        """The status and the number of events of jobs whose owner has been checked."""
        query = select(JobRow.id, JobRow.status, JobRow.event_count).where(JobRow.id.in_(job_ids))
        with self._sessions() as session:
            return {job_id: (status, count) for job_id, status, count in session.execute(query)}

    def events(self, job: JobRow, after: int) -> Sequence[EventRow]:
        query = select(EventRow).where(EventRow.job_number == job.number, EventRow.number > after)
        with self._sessions() as session:
            return session.scalars(query.order_by(EventRow.number)).all()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
