"""Keep room on the disks that hold the database and the files, so that the service can always delete."""

import contextlib
import os
import shutil
from pathlib import Path

from modelkiln.contract.errors import ModelkilnError

_USUAL_RESERVE = 2**30
_SHARE_OF_A_SMALL_DISK = 10  # A tenth.
_BALLAST_BYTES = 2**22


class Disk:
    """The guard of the local folders that uploads fill. `database` is the folder of an SQLite file, if there is one.

    Jobs and other programs may fill a disk all the same. SQLite must write before it can delete a row, so a file of
    ballast lies beside it, to be given up then.
    """

    def __init__(self, storage: Path | None, database: Path | None, min_free_bytes: int | None) -> None:
        self._storage, self._database, self._min_free_bytes = storage, database, min_free_bytes
        self._ballast = database and database / "ballast"

    def require_room(self, size: int) -> None:
        """Raise if so many more bytes of files would leave less free than the reserve."""
        for folder, needed in ((self._storage, size), (self._database, 0)):
            if folder and self._room_in(folder) < needed:
                message = "The service's disk is too full to take this request."
                hint = (
                    "Delete jobs that you no longer need, or ask the operator to free disk space; then send it again."
                )
                raise ModelkilnError("busy", message, hint)

    def _room_in(self, folder: Path) -> int:
        usage = shutil.disk_usage(folder)
        usual = min(_USUAL_RESERVE, usage.total // _SHARE_OF_A_SMALL_DISK)
        return usage.free - (usual if self._min_free_bytes is None else self._min_free_bytes)

    def restore_ballast(self) -> None:
        if self._ballast and not self._ballast.exists():
            size = min(_BALLAST_BYTES, shutil.disk_usage(self._ballast.parent).total // _SHARE_OF_A_SMALL_DISK)
            if self._room_in(self._ballast.parent) > size:
                with contextlib.suppress(OSError):
                    self._ballast.write_bytes(os.urandom(size))  # A file system may compress zeros to nothing.

    def drop_ballast(self) -> None:
        if self._ballast:
            self._ballast.unlink(missing_ok=True)

    def drop_ballast_if_full(self) -> None:
        """Opening the database writes too."""
        if self._database and self._database.exists() and shutil.disk_usage(self._database).free < _BALLAST_BYTES // 16:
            self.drop_ballast()
