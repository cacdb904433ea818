"""Answer with a stored file, honouring `Range` and the `ETag` conditions."""

import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from app.problems import problem
from modelkiln.contract.errors import Failure, ModelkilnError, listed
from modelkiln.contract.steps import LOG, REPORT, TRITON
from modelkiln.service.jobs import no_such_job
from modelkiln.service.storage import Storage
from modelkiln.service.tables import JobRow, StoredFile

_BINARY = "application/octet-stream"
_MEDIA_TYPES = {LOG: "text/plain", REPORT: "application/json", TRITON: "application/zip"}
_ONE_RANGE = re.compile(r"bytes=(?:(?P<first>\d{1,20})-(?P<last>\d{0,20})|-(?P<tail>\d{1,20}))")

OPENAPI_FILE: dict[str, Any] = {
    "description": "The file.",
    "content": {media_type: {} for media_type in _MEDIA_TYPES.values()}
    | {_BINARY: {"schema": {"type": "string", "format": "binary"}}},
}


def artifact_of(job: JobRow, name: str) -> StoredFile:
    file = next((file for file in job.artifacts if file["name"] == name), None)
    if file is None:
        names = listed(file["name"] for file in job.artifacts)
        hint = f"Its artifacts are {names}." if names else f"The job has no artifacts; its status is {job.status}."
        raise ModelkilnError("not_found", f"Job {job.id} has no artifact {name[:64]!r}.", hint)
    return file


async def send_file(request: Request, storage: Storage, job: JobRow, file: StoredFile) -> Response:
    etag = f'"{file["sha256"]}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    span = None
    if request.method != "POST":
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        if request.headers.get("if-range", etag) == etag:
            span = _requested_span(request.headers.get("range", ""), file["size"])
    if span is not None and not span:
        return _unsatisfiable(file)

    if span:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{file['size']}"
    headers["Content-Length"] = str(len(span) if span else file["size"])
    headers["Content-Disposition"] = _disposition(PurePosixPath(file["name"]).name)
    status = 206 if span else 200
    media_type = _MEDIA_TYPES.get(file["name"], _BINARY)
    if request.method == "HEAD":
        return Response(None, status, headers, media_type)
    try:
        return StreamingResponse(await storage.stream(file["key"], span), status, headers, media_type)
    except FileNotFoundError as error:  # Deleted since it was looked up.
        raise no_such_job(job.id) from error


def _disposition(name: str) -> str:
    """The header of RFC 6266: a plain name for every client, and the true one for those that read `filename*`."""
    plain = re.sub(r"[^\w .+=,()-]", "_", name, flags=re.ASCII)
    return f'attachment; filename="{plain}"' + f"; filename*=UTF-8''{quote(name, safe='')}" * (plain != name)


def _requested_span(header: str, size: int) -> range | None:
    """The bytes that a `Range` header asks for.

    None means the whole file, which HTTP allows as the answer to a malformed or multiple range.
    """
    match = _ONE_RANGE.fullmatch(header.strip())
    if not match:
        return None
    if match["tail"]:
        return range(max(size - int(match["tail"]), 0), size)
    return range(int(match["first"]), min(int(match["last"] or size) + 1, size))


def _unsatisfiable(file: StoredFile) -> Response:
    message = f"The range lies outside {file['name']}, which has {file['size']} bytes."
    failure = Failure(code="invalid_request", message=message, hint="Ask again without the Range header.")
    return problem(failure, 416, {"Content-Range": f"bytes */{file['size']}"})
