"""The text that jobs are searched by."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_BATCH_SIZE = 2000


def upgrade() -> None:
    search = op.create_table(
        "search",
        sa.Column("job_number", sa.Integer, nullable=False),
        sa.Column("owner", sa.String, nullable=False),
        sa.Column("text", sa.String, nullable=False),
        sa.PrimaryKeyConstraint("job_number", name="pk_search"),
        sa.ForeignKeyConstraint(["job_number"], ["jobs.number"], name="fk_search_job_number", ondelete="CASCADE"),
    )
    jobs = sa.table("jobs", *map(sa.column, ("number", "owner", "upload_id")), sa.column("options", sa.JSON))
    uploads = sa.table("uploads", sa.column("id"), sa.column("files", sa.JSON))
    query = sa.select(jobs.c.number, jobs.c.owner, jobs.c.options, uploads.c.files)
    query = query.join(uploads, uploads.c.id == jobs.c.upload_id).order_by(jobs.c.number).limit(_BATCH_SIZE)
    last = 0
    while rows := op.get_bind().execute(query.where(jobs.c.number > last)).all():
        op.bulk_insert(
            search,
            [{"job_number": row.number, "owner": row.owner, "text": _text(row.options, row.files)} for row in rows],
        )
        last = rows[-1].number


def _text(options: dict[str, dict[str, str]], files: list[dict[str, str]]) -> str:
    labels = (f"{key}={value}" for key, value in options.get("labels", {}).items())
    return "\n".join([*labels, "\n".join(file["name"] for file in files)[:2000]]).casefold()
