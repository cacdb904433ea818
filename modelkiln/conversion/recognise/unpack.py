"""List the upload's files, with archives replaced by their members."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.recognise.sniff import sniff

_MAX_NESTING = 2  # A CI system zips an artifact that is already a tarball.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_ENCRYPTED = 0x1

_Member = tuple[str, int, IO[bytes]]


def unpack(upload: Path, destination: Path, limits: StepLimits) -> list[File]:
    paths = sorted(path for path in upload.rglob("*") if path.is_file())
    unpacker = _Unpacker(destination, limits)
    return [file for path in paths for file in unpacker.expand(PurePosixPath(path.relative_to(upload)), path, depth=0)]


class _Unpacker:
    def __init__(self, destination: Path, limits: StepLimits) -> None:
        self._destination, self._limits = destination, limits
        self._files = self._bytes = 0

    def expand(self, name: PurePosixPath, path: Path, depth: int) -> Iterator[File]:
        if "__MACOSX" in name.parts or name.name.startswith("._"):
            return
        file = File(str(name), path, sniff(path, name.name))
        if file.kind not in (Kind.ZIP, Kind.TAR) or depth == _MAX_NESTING:
            yield file
            return
        try:
            for member, size, content in _zip_members(file) if file.kind is Kind.ZIP else _tar_members(file):
                member_name = name.parent / _member_path(member, file)
                yield from self.expand(member_name, self._extract(member_name, size, content), depth + 1)
        except _DAMAGE as error:
            raise file.damaged(gist(error)) from error

    def _extract(self, name: PurePosixPath, size: int, content: IO[bytes]) -> Path:
        """Write a member under its own name, which `relative_path` has kept from leaving the folder."""
        self._files += 1
        self._bytes += size
        if self._files > self._limits.max_files or self._bytes > self._limits.max_unpacked_bytes:
            raise ModelkilnError(
                "limit_exceeded",
                f"Unpacked, the upload has more than {self._limits.max_files:,} files "
                f"or {self._limits.max_unpacked_bytes:,} bytes.",
                "Upload only the model's files, or have MODELKILN_MAX_FILES or MODELKILN_MAX_UNPACKED_BYTES raised.",
            )
        try:
            return _write_new(self._destination / "all" / name, content)
        except (FileExistsError, NotADirectoryError):  # Archives may hold a name twice, or as a file and a folder.
            return _write_new(self._destination / str(self._files) / name, content)


def _write_new(path: Path, content: IO[bytes]) -> Path:
    """Write a new file. Only plain files and folders are made, so no link can lead a later member elsewhere."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
    return path


def _member_path(member: str, archive: File) -> PurePosixPath:
    try:
        return relative_path(member)
    except ModelkilnError as error:
        message = f"{archive.name} holds {member[:200]!r}, a name that leaves its folder or is too long."
        raise ModelkilnError("unsafe_model", message, "Pack it again from inside the model's folder.") from error


def _zip_members(file: File) -> Iterator[_Member]:
    hint = "Upload the files loose, or as a plain zip or .tar.gz with no password."
    with zipfile.ZipFile(file.path) as archive:
        for entry in archive.infolist():
            if entry.flag_bits & _ENCRYPTED:
                raise ModelkilnError("unrecognized_model", f"{file.name} is protected by a password.", hint)
            if entry.filename.endswith(("/", "\\")):
                continue
            try:
                content = archive.open(entry)
            except NotImplementedError as error:
                raise ModelkilnError("unrecognized_model", f"{file.name}: {gist(error)}.", hint) from error
            with content:
                yield entry.filename, entry.file_size, content


def _tar_members(file: File) -> Iterator[_Member]:
    with tarfile.open(file.path) as archive:
        for entry in archive:
            if entry.isfile() and (content := archive.extractfile(entry)):
                yield entry.name, entry.size, content
