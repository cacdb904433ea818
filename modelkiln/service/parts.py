"""The service's parts, connected as the settings say."""

from dataclasses import dataclass
from typing import Self

from sqlalchemy import Engine

from modelkiln.service.broker import Dispatcher
from modelkiln.service.database import open_database
from modelkiln.service.deliveries import Deliveries
from modelkiln.service.jobs import JobStore
from modelkiln.service.leases import Leases
from modelkiln.service.removal import Remover
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage
from modelkiln.service.sweep import Sweep
from modelkiln.service.workers import WorkerRegistry


@dataclass(frozen=True)
class Parts:
    """The settings, with the database, storage and broker clients that one API or worker process shares."""

    settings: Settings
    database: Engine
    storage: Storage
    dispatcher: Dispatcher
    jobs: JobStore
    leases: Leases
    sweep: Sweep
    remover: Remover
    deliveries: Deliveries
    workers: WorkerRegistry

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        database, storage, lease = open_database(settings), Storage(settings), settings.lease_seconds
        return cls(
            settings=settings,
            database=database,
            storage=storage,
            dispatcher=Dispatcher(settings),
            jobs=JobStore(database, resend_seconds=lease),
            leases=Leases(database, lease),
            sweep=Sweep(database, lease, settings.max_attempts),
            remover=Remover(database, storage, lease),
            deliveries=Deliveries(database),
            workers=WorkerRegistry(database),
        )
