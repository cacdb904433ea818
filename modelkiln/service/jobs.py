"""The job store as the API uses it: add, find, cancel and delete."""

import hashlib
import json
import uuid
from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import Engine, delete, exists, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import joinedload, sessionmaker

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.job import UNFINISHED, Status
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Step
from modelkiln.service.tables import JobRow, LabelRow, UploadRow, now


def no_such_job(job_id: str) -> ModelkilnError:
    return ModelkilnError("not_found", f"There is no job {job_id[:64]!r}.", "GET /v1/jobs lists your jobs.")


class JobStore:
    """Every method takes the owner, so that one caller never reaches another's job."""

    def __init__(self, engine: Engine, resend_seconds: float) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        self._resend_after = timedelta(seconds=resend_seconds)

    def add(self, owner: str, step: Step, upload: UploadRow, options: Options, idempotency_key: str | None) -> JobRow:
        """Queue a job, or return the one that this idempotency key already made."""
        job = JobRow(
            id=uuid.uuid4().hex,
            owner=owner,
            step=step,
            upload=upload,
            options=options.as_given(),
            idempotency_key=idempotency_key,
            request_digest=_digest(step, upload, options),
            due_at=now() + self._resend_after,
            labels=[LabelRow(key=key, value=value) for key, value in options.labels.items()],
        )
        digest = job.request_digest
        try:
            with self._sessions.begin() as session:
                session.add(job)
        except IntegrityError as error:
            earlier = self._made_by(owner, idempotency_key) if idempotency_key else None
            if earlier is None:
                message = "The upload was deleted while this request was on its way."
                raise ModelkilnError("not_found", message, "Upload the files again.") from error
            if earlier.request_digest != digest:
                message = f"This Idempotency-Key already made job {earlier.id}, from other files or options."
                raise ModelkilnError("conflict", message, "Send a new key with each new request.") from error
            return earlier
        return job

    def _made_by(self, owner: str, idempotency_key: str) -> JobRow | None:
        with self._sessions() as session:
            return session.scalar(select(JobRow).filter_by(owner=owner, idempotency_key=idempotency_key))

    def get(self, owner: str, job_id: str, *, with_upload: bool = False) -> JobRow:
        query = select(JobRow).filter_by(owner=owner, id=job_id)
        with self._sessions() as session:
            job = session.scalar(query.options(joinedload(JobRow.upload)) if with_upload else query)
        if job is None:
            raise no_such_job(job_id)
        return job

    def newest(
        self, owner: str, *, status: Status | None, labels: Iterable[tuple[str, str]], before: int, limit: int
    ) -> list[JobRow]:
        query = select(JobRow).filter_by(owner=owner).order_by(JobRow.number.desc()).limit(limit)
        if status:
            query = query.where(JobRow.status == status)
        if before:
            query = query.where(JobRow.number < before)
        for key, value in labels:
            query = query.where(JobRow.number.in_(select(LabelRow.job_number).filter_by(key=key, value=value)))
        with self._sessions() as session:
            return list(session.scalars(query))

    def cancel(self, owner: str, job_id: str) -> JobRow:
        """End an unfinished job. Its worker finds out at the next heartbeat, and kills the conversion."""
        unfinished = update(JobRow).filter_by(owner=owner, id=job_id).where(JobRow.status.in_(UNFINISHED))
        with self._sessions.begin() as session:
            session.execute(unfinished.values(status="cancelled", stage=None, finished_at=now()))
        return self.get(owner, job_id)

    def delete(self, owner: str, job_id: str) -> str | None:
        """Remove a job. Returns the id of its upload if no other job uses that."""
        with self._sessions.begin() as session:
            upload_id = session.scalar(delete(JobRow).filter_by(owner=owner, id=job_id).returning(JobRow.upload_id))
            if upload_id is None:
                raise no_such_job(job_id)
            unused = ~exists().where(JobRow.upload_id == upload_id)
            return session.scalar(delete(UploadRow).where(UploadRow.id == upload_id, unused).returning(UploadRow.id))


def _digest(step: Step, upload: UploadRow, options: Options) -> str:
    files = sorted((file["name"], file["sha256"]) for file in upload.files)
    request = [step, files, upload.samples and upload.samples["sha256"], options.as_given()]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
