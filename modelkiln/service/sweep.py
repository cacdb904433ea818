"""Find the jobs that have stalled."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Engine, Update, select, update
from sqlalchemy.orm import Session, sessionmaker

from modelkiln.contract.errors import Failure
from modelkiln.service import counters
from modelkiln.service.leases import as_json
from modelkiln.service.queues import CHECK, CPU, GPU
from modelkiln.service.tables import JobRow, now
from modelkiln.service.workers import WorkerDescription


def unavailable(queue: str, workers: Collection[WorkerDescription]) -> Failure:
    """The failure of a job whose queue none of the live workers serves."""
    gpus = {gpu for worker in workers for gpu in worker.gpus}
    faults = sorted({fault for worker in workers for fault in worker.gpu_faults if queue != CHECK})
    if queue == CHECK:
        message, cure = "No live worker has TensorRT-RTX.", "Install modelkiln[tensorrt-rtx] on a worker."
    elif queue == GPU or not gpus:
        message = f"No live worker has a {'working ' * bool(faults)}GPU and TensorRT."
        cure = "Run the `report.engine.trtexec` command on a machine that has both."
    else:
        message = f"No live worker has a GPU of the kind {queue.removeprefix(f'{GPU}-')!r}."
        cure = f"The live workers have {', '.join(sorted(gpus))}."
    hint = f"{cure} The validated ONNX model is among the job's artifacts."
    return Failure(code="tensorrt_unavailable", message=" ".join([message, *faults]), hint=hint)


class Sweep:
    """The database operations that recover stalled jobs: expired leases, lost messages and unserved queues."""

    def __init__(self, engine: Engine, lease_seconds: float, max_attempts: int) -> None:
        self._sessions = sessionmaker(engine)
        self._lease, self._max_attempts = timedelta(seconds=lease_seconds), max_attempts

    def requeue_expired(self) -> None:
        """Take jobs back from workers that went silent, and give up on those that keep doing this."""
        failure = Failure(
            code="internal_error",
            message=f"The worker stopped answering during each of {self._max_attempts} attempts at this job.",
            hint="The model may exhaust the worker's memory. Ask the operator to check its log, then rerun the job.",
        )
        expired = (
            update(JobRow).where(JobRow.status == "running", JobRow.due_at < now()).values(stage=None, progress=None)
        )
        with self._sessions.begin() as session:
            _fail(session, expired.where(JobRow.lost_attempts + 1 >= self._max_attempts), failure)
            session.execute(expired.values(status="queued", lost_attempts=JobRow.lost_attempts + 1))

    def take_overdue(self, queue: str, limit: int | None = None) -> list[str]:
        """Queued jobs, oldest first, whose message may have vanished. Each is handed out once a lease length."""
        oldest = select(JobRow.number).filter_by(status="queued", queue=queue).order_by(JobRow.number).limit(limit)
        overdue = update(JobRow).where(JobRow.number.in_(oldest), JobRow.status == "queued", JobRow.due_at <= now())
        with self._sessions.begin() as session:
            rows = session.execute(overdue.values(due_at=now() + self._lease).returning(JobRow.number, JobRow.id))
            return [job_id for _, job_id in sorted(rows)]

    def waiting_queues(self) -> set[str]:
        with self._sessions() as session:
            return set(session.scalars(select(JobRow.queue).filter_by(status="queued").distinct()))

    def fail_unserved(self, queue: str, waited_seconds: float, failure: Failure) -> None:
        assert queue != CPU  # A conversion waits for as long as it takes.
        waiting = update(JobRow).filter_by(status="queued", queue=queue)
        with self._sessions.begin() as session:
            _fail(session, waiting.where(JobRow.handed_over_at <= now() - timedelta(seconds=waited_seconds)), failure)


def _fail(session: Session, jobs: Update, failure: Failure) -> None:
    failed = session.scalars(
        jobs.values(status="failed", finished_at=now(), error=as_json(failure)).returning(JobRow.id)
    )
    counters.add(session, [counters.outcome("failed", failure) for _ in failed.all()])
