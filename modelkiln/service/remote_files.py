"""Read models that are in object storage already, and are submitted by URL."""

from collections.abc import Iterator
from dataclasses import dataclass

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from modelkiln.contract.errors import ModelkilnError
from modelkiln.service.settings import Settings
from modelkiln.service.storage import remote_store

_OUR_FOLDERS = ("uploads/", "jobs/", "timing-caches/")
_READ_BYTES = 2**20


@dataclass(frozen=True)
class RemoteFile:
    """One object in a bucket that a request has named by URL."""

    name: str
    size: int
    store: ObjectStore
    key: str

    def content(self) -> Iterator[bytes]:
        return map(bytes, obstore.get(self.store, self.key).stream(_READ_BYTES))


def files_at(url: str, settings: Settings) -> Iterator[RemoteFile]:
    """The object with that URL, or else those in the folder."""
    folder = f"{url.rstrip('/')}/"
    scheme, _, rest = folder.partition("://")
    bucket, *parts = rest.rstrip("/").split("/")
    ours = [f"{settings.storage_url.rstrip('/')}/{name}" for name in _OUR_FOLDERS] if settings.storage_url else []
    is_allowed = folder.startswith(tuple(settings.source_prefixes)) and {"", ".", ".."}.isdisjoint(parts)
    if not is_allowed or any(folder.startswith(own) or own.startswith(folder) for own in ours):
        allowed = ", ".join(settings.source_prefixes)
        hint = (
            f"Name a file or folder under {allowed}."
            if allowed
            else "Upload the files, or ask the operator to set MODELKILN_SOURCE_PREFIXES."
        )
        raise ModelkilnError("invalid_request", f"This service does not read from {url[:200]!r}.", hint)

    store, key, is_empty = remote_store(f"{scheme}://{bucket}"), "/".join(parts), True
    try:
        for page in obstore.list(store, key or None):
            for entry in (entry for entry in page if entry["size"]):  # An empty object may stand for a folder.
                is_empty = False
                yield RemoteFile(entry["path"].removeprefix(f"{key}/"), entry["size"], store, entry["path"])
        if is_empty:
            yield RemoteFile(key.rpartition("/")[2], obstore.head(store, key)["size"], store, key)
    except (FileNotFoundError, ValueError, BaseError) as error:
        hint = "Check the URL, and that this service may read it."
        raise ModelkilnError("missing_files", f"Nothing can be read at {url[:200]!r}.", hint) from error
