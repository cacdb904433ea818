"""List the upload's files, with archives replaced by their members."""

import bz2
import errno
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.recognise.sniff import sniff

_MAX_NESTING = 2  # A CI system zips an artifact that is already a tarball.
# A damaged header may ask for a dictionary of gigabytes.
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    OverflowError,
    MemoryError,
)
_ENCRYPTED = 0x1
_CHUNK_BYTES = 2**20
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f": gzip.open,
    b"B": bz2.open,
    b"\xfd": lzma.open,
}  # By first byte.

_Member = tuple[str, int, IO[bytes]]  # Its name, the size that it claims, and its content.


class _Unreadable(Exception):
    """An archive is whole, but cannot be opened here."""


def unpack(upload: Path, destination: Path, limits: StepLimits) -> list[File]:
    """An archive that cannot be unpacked is listed as damaged, and none of its members is."""
    paths = sorted(path for path in upload.rglob("*") if path.is_file())
    unpacker = _Unpacker(destination, limits)
    return [file for path in paths for file in unpacker.expand(PurePosixPath(path.relative_to(upload)), path, depth=0)]


class _Unpacker:
    def __init__(self, destination: Path, limits: StepLimits) -> None:
        self._destination, self._limits = destination, limits
        self._files = self._bytes = 0

    def expand(self, name: PurePosixPath, path: Path, depth: int) -> list[File]:
        if "__MACOSX" in name.parts or name.name.startswith("._"):
            return []
        file = File(str(name), path, sniff(path, name.name))
        readers = {Kind.ZIP: _zip_members, Kind.TAR: _tar_members, Kind.COMPRESSED: _only_member}
        if file.kind not in readers or depth == _MAX_NESTING:
            return [file]
        members = list[File]()
        try:
            for member, size, content in readers[file.kind](file):
                member_name = name.parent / _member_path(member, file)
                members += self.expand(member_name, self._extract(member_name, size, content), depth + 1)
        except _Unreadable as error:
            hint = "Upload the files loose, or as a plain zip or .tar.gz with no password."
            fault = ModelkilnError("unrecognized_model", f"{file.name} {error}.", hint)
        except (*DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # That is our disk's fault.
                raise
            fault = file.damaged(gist(error))
        else:
            return members
        return [replace(file, kind=Kind.DAMAGED, fault=fault.failure)]

    def _extract(self, name: PurePosixPath, size: int, content: IO[bytes]) -> Path:
        """Write a member under its own name, which `relative_path` has kept from leaving the folder."""
        self._files += 1
        self._require_room(size)
        try:
            return self._write_new(self._destination / "all" / name, content)
        except (FileExistsError, NotADirectoryError):  # Archives may hold a name twice, or as a file and a folder.
            return self._write_new(self._destination / str(self._files) / name, content)

    def _write_new(self, path: Path, content: IO[bytes]) -> Path:
        """Write a new file. Only plain files and folders are made, so no link can lead a later member elsewhere."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            while data := content.read(_CHUNK_BYTES):
                self._require_room(len(data))
                self._bytes += file.write(data)
        return path

    def _require_room(self, size: int) -> None:
        if self._files > self._limits.max_files or self._bytes + size > self._limits.max_unpacked_bytes:
            raise ModelkilnError(
                "limit_exceeded",
                f"Unpacked, the upload has more than {self._limits.max_files:,} files "
                f"or {self._limits.max_unpacked_bytes:,} bytes.",
                "Upload only the model's files, or ask the operator to raise MODELKILN_MAX_FILES or "
                "MODELKILN_MAX_UNPACKED_BYTES.",
            )


def _member_path(member: str, archive: File) -> PurePosixPath:
    try:
        return relative_path(member)
    except ModelkilnError as error:
        if error.failure.details["is_too_long"]:
            message = f"{archive.name} holds {member[:200]!r}, a name that is too long or too many folders deep."
            raise ModelkilnError("limit_exceeded", message, error.failure.hint) from error
        message = f"{archive.name} holds {member[:200]!r}, a path that points outside the archive."
        raise ModelkilnError("unsafe_model", message, "Pack it again from inside the model's folder.") from error


def _zip_members(file: File) -> Iterator[_Member]:
    with zipfile.ZipFile(file.path) as archive:
        for entry in archive.infolist():
            if entry.flag_bits & _ENCRYPTED:
                raise _Unreadable("is protected by a password")
            if entry.filename.endswith(("/", "\\")):
                continue
            try:
                content = archive.open(entry)
            except NotImplementedError as error:
                raise _Unreadable(f"cannot be opened: {gist(error)}") from error
            with content:
                yield entry.filename, entry.file_size, content


def _tar_members(file: File) -> Iterator[_Member]:
    with tarfile.open(file.path) as archive:
        for entry in archive:
            if entry.isfile() and (content := archive.extractfile(entry)):
                yield entry.name, entry.size, content


def _only_member(file: File) -> Iterator[_Member]:
    """The content of a .gz, .bz2 or .xz file, whose size is known only once it has been read."""
    with file.path.open("rb") as stream:
        opener = _OPENERS[stream.read(1)]
    name = PurePosixPath(file.name)
    with opener(file.path) as content:
        yield name.stem if name.suffix.lower() in (".gz", ".bz2", ".xz") else name.name, 0, content
