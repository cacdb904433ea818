"""Delete jobs and their files, in an order that leaves no file orphaned by a crash."""

from datetime import timedelta

from sqlalchemy import Engine, delete, exists, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import sessionmaker

from modelkiln.service.database import is_for_lack_of_room
from modelkiln.service.disk import Disk
from modelkiln.service.storage import Storage, job_prefix, upload_prefix
from modelkiln.service.tables import GarbageRow, JobRow, UploadRow, now

_BATCH_SIZE = 200


class Remover:
    """The deleter of jobs, and the garbage collector of stored files that no job refers to."""

    def __init__(self, engine: Engine, storage: Storage, disk: Disk, lease_seconds: float) -> None:
        self._sessions, self._storage, self._disk = sessionmaker(engine), storage, disk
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

    def discard_upload(self, upload_id: str) -> None:
        """Delete an upload that no job has. One that was overdue may have gone on writing after it was collected."""
        with self._sessions() as session:
            if session.get(UploadRow, upload_id):
                return
        self._storage.delete(upload_prefix(upload_id))
        self.discard(upload_prefix(upload_id))

    def remove_job(self, job_id: str, owner: str | None = None) -> bool:
        """Delete a job and its files. On a full disk the files go first, to make room for the deletion of its row."""
        which = {"id": job_id} | ({} if owner is None else {"owner": owner})
        try:
            return self._remove_row_and_files(job_id, which)
        except DBAPIError as error:
            if not is_for_lack_of_room(error):
                raise
        self._disk.drop_ballast()
        with self._sessions() as session:
            upload_id = session.scalar(select(JobRow.upload_id).filter_by(**which))
            is_shared = session.scalar(select(exists().where(JobRow.upload_id == upload_id, JobRow.id != job_id)))
        for prefix in [job_prefix(job_id), *[upload_prefix(upload_id)] * (not is_shared)] if upload_id else ():
            self._storage.delete(prefix)
        return self._remove_row_and_files(job_id, which)

    def _remove_row_and_files(self, job_id: str, which: dict[str, str]) -> bool:
        job = delete(JobRow).filter_by(**which)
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
