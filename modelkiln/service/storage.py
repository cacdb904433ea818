"""Uploads and artifacts, in a folder or an object store.

Keys never hold a name that a user chose: `uploads/<upload>/<number>` and `jobs/<job>/<attempt>/<artifact>`.
"""

import contextlib
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

import obstore
from obstore.store import LocalStore, ObjectStore, from_url

from modelkiln.service.settings import Settings
from modelkiln.service.tables import StoredFile

_PART_BYTES = 5 * 2**20  # The least that S3 takes.
_READ_BYTES = 2**20


def upload_prefix(upload_id: str) -> str:
    return f"uploads/{upload_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def attempt_prefix(job_id: str, attempt: int) -> str:
    return f"{job_prefix(job_id)}/{attempt}"


class FileWriter:
    """Hashes a file on its way in. Nothing is stored unless `finish` is called."""

    def __init__(self, store: ObjectStore, key: str, name: str) -> None:
        self._writer = obstore.open_writer(store, key, buffer_size=_PART_BYTES, max_concurrency=2)
        self._hash = hashlib.sha256()
        self._key, self._name, self._size = key, name, 0

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._writer.write(data)
        self._size += len(data)

    def finish(self) -> StoredFile:
        self._writer.close()
        return StoredFile(name=self._name, key=self._key, size=self._size, sha256=self._hash.hexdigest())


class Storage:
    def __init__(self, settings: Settings) -> None:
        url = settings.storage_url
        self._store: ObjectStore
        if url is None:
            self._store = LocalStore(settings.folder("files"), automatic_cleanup=True)
        elif url.startswith("file:"):
            self._store = LocalStore.from_url(url, automatic_cleanup=True, mkdir=True)
        else:
            self._store = from_url(url)

    def writer(self, key: str, name: str) -> FileWriter:
        return FileWriter(self._store, key, name)

    def save(self, path: Path, prefix: str) -> StoredFile:
        writer = self.writer(f"{prefix}/{path.name}", path.name)
        with path.open("rb") as file:
            while data := file.read(_PART_BYTES):
                writer.write(data)
        return writer.finish()

    def fetch(self, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(obstore.get(self._store, key).stream(_READ_BYTES))

    async def stream(self, key: str, span: range | None = None) -> AsyncIterator[memoryview]:
        """Opens the file before returning, so that a missing one fails before a response has begun."""
        result = await obstore.get_async(self._store, key, options={"range": (span.start, span.stop)} if span else {})
        return (memoryview(chunk) async for chunk in result.stream(_READ_BYTES))

    def delete(self, prefix: str) -> None:
        for entry in obstore.list(self._store, prefix).collect():
            with contextlib.suppress(FileNotFoundError):
                obstore.delete(self._store, entry["path"])

    def check(self) -> None:
        """Raise if the store cannot be reached."""
        obstore.list_with_delimiter(self._store)
