"""The schedule of webhook calls. Their state is in the job's row, so retries outlast a restart."""

from datetime import timedelta

from sqlalchemy import Engine, select, update
from sqlalchemy.orm import joinedload, sessionmaker

from modelkiln.contract.job import Delivery
from modelkiln.service.tables import JobRow, now


class Deliveries:
    """The store of webhook calls, which hands out those that are due and records how each went."""

    def __init__(self, engine: Engine) -> None:
        self._sessions = sessionmaker(engine, expire_on_commit=False)

    def take_due(self, seconds: float) -> JobRow | None:
        """Claim an ended job whose webhook is due. No other worker gets it for `seconds`."""
        is_due = JobRow.webhook_due_at <= now()
        first = select(JobRow).options(joinedload(JobRow.upload)).where(is_due, JobRow.finished_at.is_not(None))
        with self._sessions.begin() as session:
            job = session.scalar(first.order_by(JobRow.webhook_due_at).limit(1))
            if job is None:
                return None
            taken = (
                update(JobRow)
                .where(JobRow.number == job.number, is_due)
                .values(webhook_due_at=now() + timedelta(seconds=seconds))
            )
            return job if session.scalar(taken.returning(JobRow.id)) else None

    def record(self, job_id: str, delivery: Delivery, retry_seconds: float) -> None:
        due_at = now() + timedelta(seconds=retry_seconds) if delivery.status == "pending" else None
        with self._sessions.begin() as session:
            session.execute(
                update(JobRow).filter_by(id=job_id).values(webhook=delivery.model_dump(), webhook_due_at=due_at)
            )
