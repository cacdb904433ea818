"""The service's parts, connected as the settings say."""

from dataclasses import dataclass
from typing import Self

from sqlalchemy import Engine

from modelkiln.service.broker import Dispatcher
from modelkiln.service.database import open_database, sqlite_folder
from modelkiln.service.deliveries import Deliveries
from modelkiln.service.disk import Disk
from modelkiln.service.jobs import JobStore, QueueLimits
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
    disk: Disk
    dispatcher: Dispatcher
    jobs: JobStore
    leases: Leases
    sweep: Sweep
    remover: Remover
    deliveries: Deliveries
    workers: WorkerRegistry

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        storage, lease = Storage(settings), settings.lease_seconds
        disk = Disk(storage.folder, sqlite_folder(settings), settings.min_free_bytes)
        disk.drop_ballast_if_full()
        database = open_database(settings)
        disk.restore_ballast()
        # A tenth of the queue is kept from any one key, so that its burst does not lock the others out.
        most = settings.max_queued_jobs
        limits = QueueLimits(most, most - most // 10 * (len(settings.api_keys) > 1))
        return cls(
            settings=settings,
            database=database,
            storage=storage,
            disk=disk,
            dispatcher=Dispatcher(settings),
            jobs=JobStore(database, resend_seconds=lease, limits=limits),
            leases=Leases(database, lease),
            sweep=Sweep(database, lease, settings.max_attempts),
            remover=Remover(database, storage, disk, lease),
            deliveries=Deliveries(database),
            workers=WorkerRegistry(database),
        )
