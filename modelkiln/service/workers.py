"""The registry of live workers, kept by their heartbeats in the database."""

from datetime import timedelta

from pydantic import BaseModel, Field
from sqlalchemy import Engine, delete, select
from sqlalchemy.orm import sessionmaker

from modelkiln.contract.report import Format
from modelkiln.contract.steps import Confinement
from modelkiln.service.queues import CPU
from modelkiln.service.tables import WorkerRow, now


class WorkerDescription(BaseModel):
    """A worker's description of itself: its libraries, GPUs, queues and sandbox."""

    id: str
    concurrency: int
    versions: dict[str, str]
    gpus: list[str] = Field([], description="The GPUs that have passed their self-test.")
    gpu_faults: list[str] = Field([], description="Why each of its other GPUs takes no jobs.")
    # The defaults describe a worker of the first release.
    queues: list[str] = [CPU]
    pending_queues: list[str] = Field([], description="The queues of its GPUs that are still being self-tested.")
    formats: list[Format] = ["tf_checkpoint", "tf_graph", "tf_saved_model", "keras", "onnx"]
    sandbox: Confinement = Confinement()
    runs_code: bool = Field(False, description="Whether it honours the option `code`.")
    installation: str = Field("", description="A digest of its libraries and its conversion code.")

    def may_serve(self, queue: str) -> bool:
        """Whether the worker serves a queue, or will once a GPU has passed its self-test."""
        return queue in (*self.queues, *self.pending_queues)


class WorkerRegistry:
    """The list of live workers, to which each sends heartbeats."""

    def __init__(self, engine: Engine) -> None:
        self._sessions = sessionmaker(engine)

    def announce(self, worker: WorkerDescription, seconds: float) -> None:
        alive_until = now() + timedelta(seconds=seconds)
        with self._sessions.begin() as session:
            session.execute(delete(WorkerRow).where(WorkerRow.alive_until < now()))
            session.merge(WorkerRow(id=worker.id, alive_until=alive_until, description=worker.model_dump()))

    def withdraw(self, worker_id: str) -> None:
        with self._sessions.begin() as session:
            session.execute(delete(WorkerRow).filter_by(id=worker_id))

    def alive(self) -> list[WorkerDescription]:
        query = select(WorkerRow.description).where(WorkerRow.alive_until >= now()).order_by(WorkerRow.id)
        with self._sessions() as session:
            return [WorkerDescription.model_validate(description) for description in session.scalars(query)]
