"""Delete jobs and their files, in an order that leaves no file orphaned by a crash."""

from datetime import timedelta

from sqlalchemy import Engine, delete, exists, select
from sqlalchemy.orm import sessionmaker

from modelkiln.service.storage import Storage, job_prefix, upload_prefix
from modelkiln.service.tables import GarbageRow, JobRow, UploadRow, now

_BATCH_SIZE = 200


class Remover:
    """The deleter of jobs, and the garbage collector of stored files that no job refers to."""

    def __init__(self, engine: Engine, storage: Storage, lease_seconds: float) -> None:
        self._sessions, self._storage = sessionmaker(engine), storage
        self._lease = timedelta(seconds=lease_seconds)

    def expect(self, prefix: str, seconds: float) -> None:
        """Register a prefix that files are about to be stored under.

        Unless a job has taken them within `seconds`, they are deleted.
        """
        with self._sessions.begin() as session:
            session.add(GarbageRow(prefix=prefix, due_at=now() + timedelta(seconds=seconds)))

    def discard(self, prefix: str) -> None:
        """Delete expected files now, if no job has taken them."""
        with self._sessions() as session:
            if session.get(GarbageRow, prefix) is None:
                return
        self._storage.delete(prefix)
        with self._sessions.begin() as session:
            session.execute(delete(GarbageRow).filter_by(prefix=prefix))

    def remove_job(self, job_id: str, owner: str | None = None) -> bool:
        job = delete(JobRow).filter_by(id=job_id, **({} if owner is None else {"owner": owner}))
        with self._sessions.begin() as session:
            upload_id = session.scalar(job.returning(JobRow.upload_id))
            if upload_id is None:
                return False
            # Locked first, so that of two jobs that share it and go together, the later sees the other gone.
            session.execute(select(UploadRow.id).filter_by(id=upload_id).with_for_update())
            unused = delete(UploadRow).where(UploadRow.id == upload_id, ~exists().where(JobRow.upload_id == upload_id))
            prefixes = [job_prefix(job_id), *map(upload_prefix, session.scalars(unused.returning(UploadRow.id)))]
            # They are deleted again later, since the job's worker may still be storing one.
            session.add_all(GarbageRow(prefix=prefix, due_at=now() + 2 * self._lease) for prefix in prefixes)
        for prefix in prefixes:
            self._storage.delete(prefix)
        return True

    def remove_expired(self, retention_seconds: float) -> None:
        expired = select(JobRow.id).where(JobRow.finished_at < now() - timedelta(seconds=retention_seconds))
        with self._sessions() as session:
            job_ids = session.scalars(expired.limit(_BATCH_SIZE)).all()
        for job_id in job_ids:
            self.remove_job(job_id)

    def collect_garbage(self) -> None:
        with self._sessions() as session:
            prefixes = session.scalars(
                select(GarbageRow.prefix).where(GarbageRow.due_at < now()).limit(_BATCH_SIZE)
            ).all()
        for prefix in prefixes:
            self.discard(prefix)
