"""Read a request's body within the limits on its time, and on how many one key may send at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from fastapi import Request

from modelkiln.contract.errors import ModelkilnError
from modelkiln.service.jobs import QueueFull
from modelkiln.service.settings import Settings


@contextlib.contextmanager
def counted(request: Request, owner: str, settings: Settings) -> Iterator[None]:
    """Count a body as open. Each holds some memory for as long as its sender takes."""
    open_bodies = request.state.open_bodies
    if open_bodies[owner] >= settings.max_open_uploads:
        message = f"This key is sending {settings.max_open_uploads:,} requests already."
        raise QueueFull("busy", message, "Send it again after the time in Retry-After, and fewer at once.")
    open_bodies[owner] += 1
    try:
        yield
    finally:
        open_bodies[owner] -= 1


async def chunks_of(request: Request, settings: Settings) -> AsyncIterator[bytes]:
    """The body as it arrives. Raises once it has stalled or is overdue."""
    deadline, chunks = time.monotonic() + settings.upload_seconds, request.stream()
    while (left := deadline - time.monotonic()) > 0:
        try:
            async with asyncio.timeout(min(left, settings.upload_stall_seconds)):
                chunk = await anext(chunks, None)
        except TimeoutError:
            if left <= settings.upload_stall_seconds:
                break
            message = f"Nothing more of the request arrived for {settings.upload_stall_seconds:g} seconds."
            hint = "Send it again, or have MODELKILN_UPLOAD_STALL_SECONDS raised."
            raise ModelkilnError("limit_exceeded", message, hint) from None
        if chunk is None:
            return
        yield chunk
    hint = "Send it over a faster link, or have MODELKILN_UPLOAD_SECONDS raised."
    raise ModelkilnError("limit_exceeded", "The upload took too long.", hint)
