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
        message = f"This API key is sending {settings.max_open_uploads:,} requests already, which is the limit."
        raise QueueFull("busy", message, "Try again after the time in Retry-After, and send fewer at once.")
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
            message = f"The upload stalled: no data arrived for {settings.upload_stall_seconds:g} seconds."
            hint = "Send it again, or ask the operator to raise MODELKILN_UPLOAD_STALL_SECONDS."
            raise ModelkilnError("limit_exceeded", message, hint) from None
        if chunk is None:
            return
        yield chunk
    hint = "Send it over a faster link, or ask the operator to raise MODELKILN_UPLOAD_SECONDS."
    raise ModelkilnError("limit_exceeded", "The upload took too long.", hint)
