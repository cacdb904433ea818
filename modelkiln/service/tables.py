"""The database schema. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar, TypedDict

from sqlalchemy import (
    JSON,
    DateTime,
    Dialect,
    Double,
    Float,
    ForeignKey,
    Index,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from modelkiln.contract.job import Status
from modelkiln.contract.steps import Stage, Step


class StoredFile(TypedDict):
    """The record of a file in storage: its name for users, its key, its size and its digest."""

    name: str
    key: str
    size: int
    sha256: str


class UtcDateTime(TypeDecorator[datetime]):
    """A column type for times in UTC. SQLite forgets time zones, so they are put back on reading."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


class SampleFiles(TypeDecorator[list[StoredFile]]):
    """A column type for the files of samples. Formats 0001 and 0002 stored null, or one .npz file under any name."""

    impl = JSON
    cache_ok = True

    def process_result_value(self, value: StoredFile | list[StoredFile] | None, dialect: Dialect) -> list[StoredFile]:
        return [{**value, "name": "samples.npz"}] if isinstance(value, dict) else value or []


def now() -> datetime:
    return datetime.now(UTC)


class Base(DeclarativeBase):
    """The declarative base of every table."""

    # Named constraints are the only ones that a later migration can alter on SQLite.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {datetime: UtcDateTime, dict[str, Any]: JSON, list[StoredFile]: JSON}


class UploadRow(Base):
    """The files of one request. Reruns share it, and it goes with the last job that uses it."""

    __tablename__ = "uploads"

    id: Mapped[str] = mapped_column(primary_key=True)
    files: Mapped[list[StoredFile]]
    samples: Mapped[list[StoredFile]] = mapped_column(SampleFiles, nullable=True)


class LabelRow(Base):
    """One label of a job, in a table of its own so that jobs can be found by it."""

    __tablename__ = "labels"
    __table_args__ = (Index(None, "key", "value", "job_number"),)

    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class SearchRow(Base):
    """The text that one job is found by. The rows are narrow, so reading all of them is quick."""

    __tablename__ = "search"

    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True)
    owner: Mapped[str]
    text: Mapped[str]


class JobRow(Base):
    """A job's stored state: its request, its place in the queue, its lease and its result."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("owner", "idempotency_key"),
        Index(None, "owner", "number"),
        Index(None, "owner", "status", "number"),
        Index(None, "status", "due_at"),
        Index(None, "status", "queue", "number"),
    )

    number: Mapped[int] = mapped_column(primary_key=True)  # Orders the list; never shown as the job's identity.
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str]
    upload_id: Mapped[str] = mapped_column(ForeignKey("uploads.id"), index=True)
    options: Mapped[dict[str, Any]]
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str]

    step: Mapped[Step] = mapped_column(String)
    status: Mapped[Status] = mapped_column(String, default="queued")
    stage: Mapped[Stage | None] = mapped_column(String)
    progress: Mapped[float | None] = mapped_column(Float)
    queue: Mapped[str] = mapped_column(default="cpu", server_default="cpu")
    handed_over_at: Mapped[datetime | None]  # When it was queued for its engine.
    event_count: Mapped[int] = mapped_column(default=0, server_default="0")
    attempt: Mapped[int] = mapped_column(default=0)
    lost_attempts: Mapped[int] = mapped_column(default=0)
    # While the job runs, the end of its lease. While it is queued, when to send its message again.
    due_at: Mapped[datetime]

    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None] = mapped_column(index=True)
    error: Mapped[dict[str, Any] | None]
    report: Mapped[dict[str, Any] | None]
    inspection: Mapped[dict[str, Any] | None]
    artifacts: Mapped[list[StoredFile]] = mapped_column(default=list)

    cached: Mapped[bool] = mapped_column(default=False, server_default=false())
    content_key: Mapped[str | None] = mapped_column(index=True)  # Of the owner, the files and the model's options.
    made_with: Mapped[str | None]  # The installations, and for an engine the GPU, that made the result.
    webhook: Mapped[dict[str, Any] | None]
    webhook_due_at: Mapped[datetime | None] = mapped_column(index=True)  # It is called then, if the job has ended.

    upload: Mapped[UploadRow] = relationship(lazy="raise")
    labels: Mapped[list[LabelRow]] = relationship(lazy="raise", passive_deletes="all")
    search: Mapped[SearchRow] = relationship(lazy="raise", passive_deletes="all")


class EventRow(Base):
    """One numbered event of a job's stream: a stage or a log line."""

    __tablename__ = "events"

    job_number: Mapped[int] = mapped_column(ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    data: Mapped[dict[str, Any]]


class GarbageRow(Base):
    """A prefix of stored files that no job refers to. The row comes before the files do, so a crash orphans none."""

    __tablename__ = "garbage"

    prefix: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime] = mapped_column(index=True)


class CounterRow(Base):
    """One total for /metrics. Totals outlast jobs, and cover every machine."""

    __tablename__ = "counters"

    name: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float] = mapped_column(Double)


class WorkerRow(Base):
    """A worker's latest heartbeat, with its description."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    alive_until: Mapped[datetime]
    description: Mapped[dict[str, Any]]
