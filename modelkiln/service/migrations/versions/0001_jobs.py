"""Uploads, jobs, their labels, and workers."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    time = sa.DateTime(timezone=True)
    op.create_table(
        "uploads",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("samples", sa.JSON),
        sa.PrimaryKeyConstraint("id", name="pk_uploads"),
    )
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("id", sa.String, nullable=False),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("upload_id", sa.String, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("idempotency_key", sa.String),
        sa.Column("request_digest", sa.String, nullable=False),
        sa.Column("step", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("stage", sa.String),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("lost_attempts", sa.Integer, nullable=False),
        sa.Column("due_at", time, nullable=False),
        sa.Column("created_at", time, nullable=False),
        sa.Column("started_at", time),
        sa.Column("finished_at", time),
        sa.Column("error", sa.JSON),
        sa.Column("report", sa.JSON),
        sa.Column("inspection", sa.JSON),
        sa.Column("artifacts", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
        sa.UniqueConstraint("owner", "idempotency_key", name="uq_jobs_owner_idempotency_key"),
        sa.ForeignKeyConstraint(["upload_id"], ["uploads.id"], name="fk_jobs_upload_id"),
        sa.Index("ix_jobs_upload_id", "upload_id"),
        sa.Index("ix_jobs_owner_number", "owner", "number"),
        sa.Index("ix_jobs_owner_status_number", "owner", "status", "number"),
        sa.Index("ix_jobs_status_due_at", "status", "due_at"),
    )
    op.create_table(
        "labels",
        sa.Column("job_number", sa.Integer, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("value", sa.String, nullable=False),
        sa.PrimaryKeyConstraint("job_number", "key", name="pk_labels"),
        sa.ForeignKeyConstraint(["job_number"], ["jobs.number"], name="fk_labels_job_number", ondelete="CASCADE"),
        sa.Index("ix_labels_key_value_job_number", "key", "value", "job_number"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, nullable=False),
        sa.Column("alive_until", time, nullable=False),
        sa.Column("description", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
