"""Queues, progress, events, the cache, webhooks, retention, files to delete and counters."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    time = sa.DateTime(timezone=True)
    op.add_column("jobs", sa.Column("queue", sa.String, nullable=False, server_default="cpu"))
    op.add_column("jobs", sa.Column("handed_over_at", time))
    op.add_column("jobs", sa.Column("progress", sa.Float))
    op.add_column("jobs", sa.Column("event_count", sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("cached", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("content_key", sa.String))
    op.add_column("jobs", sa.Column("made_with", sa.String))
    op.add_column("jobs", sa.Column("webhook", sa.JSON))
    op.add_column("jobs", sa.Column("webhook_due_at", time))
    op.create_index("ix_jobs_status_queue_number", "jobs", ["status", "queue", "number"])
    op.create_index("ix_jobs_content_key", "jobs", ["content_key"])
    op.create_index("ix_jobs_webhook_due_at", "jobs", ["webhook_due_at"])
    op.create_index("ix_jobs_finished_at", "jobs", ["finished_at"])
    op.create_table(
        "events",
        sa.Column("job_number", sa.Integer, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("data", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("job_number", "number", name="pk_events"),
        sa.ForeignKeyConstraint(["job_number"], ["jobs.number"], name="fk_events_job_number", ondelete="CASCADE"),
    )
    op.create_table(
        "garbage",
        sa.Column("prefix", sa.String, nullable=False),
        sa.Column("due_at", time, nullable=False),
        sa.PrimaryKeyConstraint("prefix", name="pk_garbage"),
        sa.Index("ix_garbage_due_at", "due_at"),
    )
    op.create_table(
        "counters",
        sa.Column("name", sa.String, nullable=False),
        sa.Column("label", sa.String, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", "label", name="pk_counters"),
    )
