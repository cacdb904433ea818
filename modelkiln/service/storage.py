"""Uploads and artifacts, in a folder or an object store.

Keys never hold a name that a user chose: `uploads/<upload>/<number>` and `jobs/<job>/<attempt>/<artifact>`.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.store import AzureStore, GCSStore, LocalStore, ObjectStore, S3Store, from_url

from modelkiln.service.settings import Settings
from modelkiln.service.tables import StoredFile

_PART_BYTES = 8 * 2**20  # S3 takes 10,000 parts, of at least 5 MiB.
_SMALL_PART_BYTES = 2**19
_READ_BYTES = 2**20


def upload_prefix(upload_id: str) -> str:
    return f"uploads/{upload_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def attempt_prefix(job_id: str, attempt: int) -> str:
    return f"{job_prefix(job_id)}/{attempt}"


def timing_cache_key(owner: str, gpu: str, installation: str) -> str:
    """The storage key of a TensorRT timing cache.

    Each owner has its own, since a cache comes out of a process that has read an upload.
    """
    return f"timing-caches/{hashlib.sha256(f'{owner} {gpu} {installation}'.encode()).hexdigest()}"


def remote_store(url: str) -> ObjectStore:
    """Open the object store at a URL.

    Its credentials and endpoint come from the environment, as AWS_ACCESS_KEY_ID and the like.
    """
    # The default limit of 30 seconds covers a request's whole body. Given any option, obstore reads none from there.
    allow_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true")
    return from_url(
        url,
        client_options={"timeout": "6h", "read_timeout": "60s", "allow_http": allow_http},
        retry_config={"max_retries": 3},
    )


class FileWriter:
    """A writer that streams one file into storage and hashes it. Nothing is stored unless `finish` is called.

    A sender may stall at any time, so little waits in memory. The large parts that a bucket wants gather in a file.
    """

    def __init__(self, store: ObjectStore, key: str, name: str) -> None:
        self._part_bytes = _SMALL_PART_BYTES if isinstance(store, LocalStore) else _PART_BYTES
        self._writer = obstore.open_writer(store, key, buffer_size=self._part_bytes, max_concurrency=2)
        self._part = tempfile.SpooledTemporaryFile(_SMALL_PART_BYTES)  # noqa: SIM115  It lives as long as the writer.
        self._hash = hashlib.sha256()
        self._key, self._name, self._size = key, name, 0

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._size += len(data)
        rest = memoryview(data)
        while len(rest) >= (room := self._part_bytes - self._part.tell()):
            self._send_part(rest[:room])
            rest = rest[room:]
        self._part.write(rest)

    def _send_part(self, end: memoryview) -> None:
        self._part.seek(0)
        self._writer.write(self._part.read() + end)
        self._part.seek(0)
        self._part.truncate()

    def finish(self) -> StoredFile:
        self._send_part(memoryview(b""))
        self._part.close()
        self._writer.close()
        return StoredFile(name=self._name, key=self._key, size=self._size, sha256=self._hash.hexdigest())


class Storage:
    """The file store for uploads and artifacts: a local folder, or a bucket in an object store."""

    def __init__(self, settings: Settings) -> None:
        url = settings.storage_url
        self._store: ObjectStore
        if url is None:
            self._store = LocalStore(settings.folder("files"), automatic_cleanup=True)
        elif url.startswith("file:"):
            self._store = LocalStore.from_url(url, automatic_cleanup=True, mkdir=True)
        else:
            self._store = remote_store(url)

    @property
    def folder(self) -> Path | None:
        """Where the files are, if that is on this machine."""
        return self._store.prefix if isinstance(self._store, LocalStore) else None

    def writer(self, key: str, name: str) -> FileWriter:
        return FileWriter(self._store, key, name)

    def save(self, path: Path, key: str) -> StoredFile:
        writer = self.writer(key, path.name)
        with path.open("rb") as file:
            while data := file.read(_PART_BYTES):
                writer.write(data)
        return writer.finish()

    def copy(self, file: StoredFile, key: str) -> StoredFile:
        obstore.copy(self._store, file["key"], key)
        return {**file, "key": key}

    def fetch(self, key: str, path: Path) -> None:
        content = obstore.get(self._store, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(content.stream(_READ_BYTES))

    async def stream(self, key: str, span: range | None = None) -> AsyncIterator[memoryview]:
        """Stream a file, or a range of it.

        It is opened before this returns, so that a missing one fails before a response has begun.
        """
        result = await obstore.get_async(self._store, key, options={"range": (span.start, span.stop)} if span else {})
        return (memoryview(chunk) async for chunk in result.stream(_READ_BYTES))

    async def signed_url(self, key: str, seconds: int) -> str | None:
        """A signed download URL, or None for a store that has no such URLs."""
        if not isinstance(self._store, S3Store | GCSStore | AzureStore):
            return None
        return await obstore.sign_async(self._store, "GET", key, timedelta(seconds=seconds))

    def delete(self, prefix: str) -> None:
        if self.folder:
            # A write that was killed leaves a file which the store does not list.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder / prefix)
        elif keys := [entry["path"] for entry in obstore.list(self._store, prefix).collect()]:
            with contextlib.suppress(FileNotFoundError):
                obstore.delete(self._store, keys)

    def check(self) -> None:
        """Raise if the store cannot be reached."""
        obstore.list_with_delimiter(self._store)
