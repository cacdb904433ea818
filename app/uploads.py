"""Stream a multipart request into storage.

FastAPI's `UploadFile` would spool the whole body to a temporary file before the API key is checked, and we would
then write it a second time.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from app.bodies import chunks_of
from modelkiln.contract.errors import ModelkilnError, nearest
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.options import Options
from modelkiln.service.parts import Parts
from modelkiln.service.remote_files import files_at
from modelkiln.service.settings import Settings
from modelkiln.service.storage import FileWriter, upload_prefix
from modelkiln.service.tables import StoredFile, UploadRow

_BATCH_BYTES = (
    2**18
)  # A stalled upload holds its batch. Larger ones also delay other requests, by the interpreter lock.
_HOW_TO_SEND = "Send multipart/form-data with each file in a part called `files`: curl -F files=@model.h5 …"
_FILE = {"type": "string", "format": "binary"}
_PARTS: dict[str, dict[str, Any]] = {
    "files": {
        "type": "array",
        "items": _FILE,
        "description": "The model's files, or one .zip, .tar or .tar.gz of them.",
    },
    "urls": {
        "type": "array",
        "items": {"type": "string"},
        "default": [],
        "description": "URLs of files or folders in object storage, instead of `files` or in addition to them.",
    },
    "options": {"type": "string", "default": "{}", "description": "The options, as a JSON object. All are optional."},
    "samples": {
        "anyOf": [_FILE, {"type": "array", "items": _FILE}],
        "description": "Real inputs: pictures, text, WAV, CSV or .npz files, or an archive of them.",
    },
}
OPENAPI_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": _PARTS}}}
OPENAPI_BODY = {"requestBody": {"required": True, "content": OPENAPI_FORM}}


@dataclass(frozen=True)
class Submission:
    """The stored files and the parsed options of one multipart request."""

    upload: UploadRow
    options: Options | None


def is_a_form(request: Request) -> bool:
    return bool(parse_options_header(request.headers.get("content-type"))[0] == b"multipart/form-data")


def no_model_file() -> ModelkilnError:
    return ModelkilnError("invalid_request", "The request holds no model file.", _HOW_TO_SEND)


def boundary_of(request: Request, settings: Settings) -> bytes:
    """The request's multipart boundary. A wrong media type or length is refused before the body is read."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or b"boundary" not in parameters:
        raise ModelkilnError("invalid_request", "The request is not a multipart form.", _HOW_TO_SEND)
    check_size(int(request.headers.get("content-length", 0)), settings)
    return parameters[b"boundary"]


async def receive(request: Request, boundary: bytes, upload_id: str, parts: Parts) -> Submission:
    """Store the request's files under the upload's prefix."""
    form, settings = _FormReceiver(upload_id, parts), parts.settings
    try:
        parser = form.parser(boundary)
        batch, received = bytearray(), 0
        async for chunk in chunks_of(request, settings):
            batch += chunk
            received += len(chunk)
            check_size(received, settings)
            if len(batch) >= _BATCH_BYTES:
                await run_in_threadpool(parser.write, bytes(batch))
                batch.clear()
        await run_in_threadpool(parser.write, bytes(batch))
        return form.submission()
    except FormParserError as error:
        raise ModelkilnError("invalid_request", f"The form is malformed: {error}.", _HOW_TO_SEND) from error
    finally:
        form.abort_unfinished_file()


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_bytes:
        message = f"The request is larger than {settings.max_upload_bytes:,} bytes."
        hint = "Upload only the model's own files, or ask the operator to raise MODELKILN_MAX_UPLOAD_BYTES."
        raise ModelkilnError("limit_exceeded", message, hint)


def check_file_count(count: int, settings: Settings) -> None:
    if count > settings.max_files:
        message = f"The request holds more than {settings.max_files:,} files."
        hint = "Upload only the model's own files and fewer samples, or ask the operator to raise MODELKILN_MAX_FILES."
        raise ModelkilnError("limit_exceeded", message, hint)


def name_clash(path: PurePosixPath) -> ModelkilnError:
    hint = "Keep each file's folder in its name (curl -F 'files=@a/x;filename=a/x'), or upload one archive."
    return ModelkilnError("invalid_request", f"Two files or folders claim the name {str(path)!r}.", hint)


def check_options_size(size: int, settings: Settings) -> None:
    if size > settings.max_options_bytes:
        message = f"The options are larger than {settings.max_options_bytes:,} bytes."
        hint = (
            "Check that `options` holds JSON and not a model, or ask the operator to raise MODELKILN_MAX_OPTIONS_BYTES."
        )
        raise ModelkilnError("limit_exceeded", message, hint)


class _FormReceiver:
    """The multipart parser's callbacks, which stream files into storage and collect the text parts."""

    def __init__(self, upload_id: str, parts: Parts) -> None:
        self._storage, self._settings, self._disk = parts.storage, parts.settings, parts.disk
        self._upload_id = upload_id
        self._stored: dict[str, list[StoredFile]] = {"files": [], "samples": []}
        self._options: Options | None = None
        self._paths: set[PurePosixPath] = set()
        self._folders: set[PurePosixPath] = set()
        self._writer: FileWriter | None = None
        self._complete = False
        self._begin_part()

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_begin": lambda: self._headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, start, end: self._headers[-1][0].extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._headers[-1][1].extend(data[start:end]),
                "on_headers_finished": self._open_part,
                "on_part_data": lambda data, start, end: self._write(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def submission(self) -> Submission:
        if not self._complete:
            raise ModelkilnError("invalid_request", "The form ends before its last part does.", "Send it again.")
        upload = UploadRow(id=self._upload_id, files=self._stored["files"], samples=self._stored["samples"])
        return Submission(upload, self._options)

    def abort_unfinished_file(self) -> None:
        self._writer = None  # Dropping a writer aborts its upload.

    def _begin_part(self) -> None:
        self._headers: list[tuple[bytearray, bytearray]] = []
        self._field = ""
        self._text = bytearray()
        self._writer = None

    def _open_part(self) -> None:
        header = next((bytes(value) for name, value in self._headers if name.lower() == b"content-disposition"), b"")
        _, disposition = parse_options_header(header)
        self._field = disposition.get(b"name", b"").decode(errors="replace").removesuffix("[]")
        filename = disposition.get(b"filename", b"").decode(errors="replace")
        if self._field not in _PARTS:
            message = (
                f"There is no part called {self._field[:64]!r}; the nearest is {nearest(self._field, _PARTS)[0]!r}."
            )
            raise ModelkilnError("invalid_request", message, _HOW_TO_SEND)
        if self._field == "options" and self._options:
            raise ModelkilnError("invalid_request", "`options` was sent twice.", "Send it once.")
        if self._field in self._stored and filename:
            self._writer = self._new_writer(
                self._reserve(filename) if self._field == "files" else str(relative_path(filename))
            )

    def _new_writer(self, name: str) -> FileWriter:
        count = sum(map(len, self._stored.values()))
        check_file_count(count + 1, self._settings)
        return self._storage.writer(f"{upload_prefix(self._upload_id)}/{count}", name)

    def _copy_from(self, url: str) -> None:
        """Copy the files at a URL into the upload.

        The job gets copies, so it does not depend on the originals once it is accepted.
        """
        for file in files_at(url, self._settings):
            check_size(file.size + sum(stored["size"] for stored in self._stored["files"]), self._settings)
            self._writer = self._new_writer(self._reserve(file.name))
            for data in file.content():
                self._write(data)
            self._stored["files"].append(self._writer.finish())

    def _reserve(self, filename: str) -> str:
        path = relative_path(filename)
        if path in self._paths or path in self._folders or not self._paths.isdisjoint(path.parents):
            raise name_clash(path)
        self._paths.add(path)
        self._folders.update(path.parents)
        return str(path)

    def _write(self, data: bytes) -> None:
        if self._writer:
            self._disk.require_room(len(data))  # Other uploads may have taken what was there at the start.
            self._writer.write(data)
        elif self._field in ("options", "urls"):
            self._text += data
            check_options_size(len(self._text), self._settings)
        elif data:  # An empty part with no file name is how a browser sends a file field that was left blank.
            message = f"The part `{self._field}` is text, not a file."
            raise ModelkilnError("invalid_request", message, f"With curl, put @ before the path: -F {self._field}=@…")

    def _end_part(self) -> None:
        if self._writer:
            self._stored[self._field].append(self._writer.finish())
        elif self._field == "options":
            self._options = Options.parse(bytes(self._text))
        elif self._field == "urls" and (url := self._text.decode(errors="replace").strip()):
            self._copy_from(url)

    def _end(self) -> None:
        self._complete = True
