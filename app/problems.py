"""Every HTTP error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from obstore.exceptions import BaseError as StoreError
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from modelkiln.contract.errors import REPORT_IT, ErrorCode, Failure, ModelkilnError
from modelkiln.service.jobs import QueueFull

_MEDIA_TYPE = "application/problem+json"
_READ_THE_REFERENCE = "The page at /docs describes every route."
_STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "unauthorized": 401,
    "not_found": 404,
    "conflict": 409,
    "limit_exceeded": 413,
    "internal_error": 500,
    "busy": 503,
}
_RETRY = {"Retry-After": "5"}

_log = logging.getLogger(__name__)


class Problem(Failure):
    """The body of an error response: a failure with the fields of an RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {
        "description": "A problem document, with a `code` and a `hint`.",
        "content": {_MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    for statuses in ("4XX", "5XX")
}


def problem(failure: Failure, status: int, headers: Mapping[str, str] | None = None) -> Response:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=failure.message, **dict(failure))
    return Response(body.model_dump_json(), status, headers, _MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(ModelkilnError)
    async def refused(_request: Request, error: ModelkilnError) -> Response:
        headers = {"unauthorized": {"WWW-Authenticate": "Bearer"}, "busy": _RETRY}.get(error.failure.code)
        return problem(
            error.failure, 429 if isinstance(error, QueueFull) else _STATUS.get(error.failure.code, 422), headers
        )

    @app.exception_handler(OperationalError)
    @app.exception_handler(InterfaceError)
    @app.exception_handler(PoolTimeout)
    @app.exception_handler(StoreError)
    @app.exception_handler(OSError)
    async def unavailable(_request: Request, error: Exception) -> Response:
        _log.error("A request failed: %s", error)  # The cause may name a host or a user, so it goes only to the log.
        message = "The service's database or storage does not answer, or is full."
        hint = "Send the request again, with the same Idempotency-Key if it makes a job."
        return problem(Failure(code="busy", message=message, hint=hint), 503, _RETRY)

    @app.exception_handler(RequestValidationError)
    async def malformed(_request: Request, error: RequestValidationError) -> Response:
        message = "; ".join(f"{' '.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors()[:8])
        return problem(Failure(code="invalid_request", message=f"{message}.", hint=_READ_THE_REFERENCE), 422)

    @app.exception_handler(HTTPException)
    async def unrouted(_request: Request, error: HTTPException) -> Response:
        code: ErrorCode = "not_found" if error.status_code == 404 else "invalid_request"
        failure = Failure(code=code, message=f"{error.detail}.", hint=_READ_THE_REFERENCE)
        return problem(failure, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def gone(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # Nobody is left to read it.

    @app.exception_handler(Exception)
    async def crashed(_request: Request, _error: Exception) -> Response:
        return problem(Failure(code="internal_error", message="The service failed to answer.", hint=REPORT_IT), 500)
