"""The order in which a queue's jobs are started, which shares the workers fairly between keys."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import takewhile

from sqlalchemy import select
from sqlalchemy.orm import Session

from modelkiln.service.tables import JobRow

_JOBS_REMEMBERED = 200
# After so many, they lose their precedence once, or they could keep every conversion waiting.
_INSPECTIONS_IN_A_ROW = 8


def in_turn(session: Session, queue: str) -> Iterator[str]:
    """The ids of the queued jobs, in the order in which they would start if no other came.

    Inspections go first. Then the turn is that of the key with the fewest jobs running, and among those, of the one
    that has waited longest since it had a turn. Each key's inspections keep their order, and so do its other jobs.
    """
    lines = defaultdict[tuple[str, bool], deque[str]](deque)  # By the key, and whether they are inspections.
    queued = select(JobRow.owner, JobRow.id, JobRow.step).filter_by(status="queued", queue=queue)
    for owner, job_id, step in session.execute(queued.order_by(JobRow.number)):
        lines[owner, step == "inspect"].append(job_id)
    running, starts = _history(session, queue) if len(lines) > 1 else (Counter[str](), [])
    last_turn = {owner: turn for turn, (owner, _) in enumerate(starts)}
    streak = sum(takewhile(bool, (is_an_inspection for _, is_an_inspection in reversed(starts))))
    turn = len(starts)
    while lines:
        first = [line for line in lines if line[1] == (streak < _INSPECTIONS_IN_A_ROW)]
        line = min(first or lines, key=lambda line: (running[line[0]], last_turn.get(line[0], -1)))
        yield lines[line].popleft()
        if not lines[line]:
            del lines[line]
        owner, is_an_inspection = line
        last_turn[owner], turn, streak = turn, turn + 1, (streak + 1) * is_an_inspection
        running.clear()  # By the later turns, those jobs will have ended.


def _history(session: Session, queue: str) -> tuple[Counter[str], list[tuple[str, bool]]]:
    """How many jobs each key has running, and the latest starts in order: the key, and whether it was an inspection."""
    columns = select(JobRow.started_at, JobRow.owner, JobRow.step, JobRow.queue, JobRow.cached)
    running = session.execute(columns.filter_by(status="running", queue=queue)).all()
    latest = columns.where(JobRow.finished_at.is_not(None)).order_by(JobRow.finished_at.desc()).limit(_JOBS_REMEMBERED)
    rows = [
        row for row in (*running, *session.execute(latest)) if row.started_at and row.queue == queue and not row.cached
    ]
    return Counter(row.owner for row in running), [(row.owner, row.step == "inspect") for row in sorted(rows)]
