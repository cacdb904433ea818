"""The totals that /metrics shows, kept in the transaction that ends each job."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlalchemy import Engine, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from modelkiln.contract.errors import Failure
from modelkiln.contract.job import UNFINISHED
from modelkiln.contract.steps import Stage
from modelkiln.service.tables import CounterRow, JobRow

OUTCOMES, STAGE_BUCKETS, STAGE_SECONDS = "outcomes", "stage_buckets", "stage_seconds"
BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, math.inf)

Increment = tuple[str, str, float]  # A counter's name and label, and the amount.


def outcome(status: str, error: Failure | None = None) -> Increment:
    return OUTCOMES, f"{status} {error.code if error else ''}", 1


def durations(stages: Mapping[Stage, float]) -> Iterable[Increment]:
    for stage, seconds in stages.items():
        yield STAGE_BUCKETS, f"{stage} {next(bound for bound in BUCKETS if seconds <= bound)}", 1
        yield STAGE_SECONDS, stage, seconds


def add(session: Session, increments: Iterable[Increment]) -> None:
    amounts: dict[tuple[str, str], float] = defaultdict(float)
    for name, label, amount in increments:
        amounts[name, label] += amount
    if amounts:
        insert = (sqlite if session.get_bind().dialect.name == "sqlite" else postgresql).insert(CounterRow)
        upsert = insert.on_conflict_do_update(
            index_elements=["name", "label"], set_={"value": CounterRow.value + insert.excluded.value}
        )
        # In one order, or two workers could each wait for a row that the other holds.
        session.execute(
            upsert, [{"name": name, "label": label, "value": amounts[name, label]} for name, label in sorted(amounts)]
        )


def totals(engine: Engine) -> dict[str, dict[str, float]]:
    """Every counter's value, by name and label."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    with Session(engine) as session:
        for row in session.scalars(select(CounterRow)):
            found[row.name][row.label] = row.value
    return found


def unfinished_jobs(engine: Engine) -> dict[tuple[str, str], int]:
    """The number of queued and running jobs, by status and queue."""
    query = select(JobRow.status, JobRow.queue, func.count()).where(JobRow.status.in_(UNFINISHED))
    with Session(engine) as session:
        return {
            (status, queue): count
            for status, queue, count in session.execute(query.group_by(JobRow.status, JobRow.queue))
        }
