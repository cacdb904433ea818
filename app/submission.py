"""Accept a job: store its files, commit it, and only then tell a worker."""

import contextlib
import logging
import uuid
from collections.abc import Callable
from typing import Annotated

import anyio
from fastapi import Header, Request
from fastapi.concurrency import run_in_threadpool
from obstore.exceptions import BaseError

from app import bodies, uploads
from app.additions import Additions
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Step
from modelkiln.service import cache
from modelkiln.service.addresses import PrivateAddress, allowed_addresses
from modelkiln.service.parts import Parts
from modelkiln.service.settings import Settings
from modelkiln.service.storage import job_prefix, upload_prefix
from modelkiln.service.tables import JobRow, UploadRow

_log = logging.getLogger(__name__)

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="A retry with the same key and content gets the first request's job.",
    ),
]


async def submit(
    request: Request, parts: Parts, owner: str, step: Step, key: str | None, additions: Additions | None = None
) -> JobRow:
    boundary, upload_id = uploads.boundary_of(request, parts.settings), uuid.uuid4().hex
    prefix = upload_prefix(upload_id)
    await run_in_threadpool(_admit, parts, owner, key, int(request.headers.get("content-length", 0)))
    job = None
    try:
        with bodies.counted(request, owner, parts.settings):
            await run_in_threadpool(parts.remover.expect, prefix, parts.settings.upload_seconds)
            submission = await uploads.receive(request, boundary, upload_id, parts)
        if additions:
            submission = await run_in_threadpool(additions.joined, submission, parts)
        if not submission.upload.files:
            raise uploads.no_model_file()
        options = submission.options or Options()
        job = await run_in_threadpool(_queue, parts, owner, step, submission.upload, options, key, [prefix])
        return job
    finally:
        # It was refused or broken off, or it is a retry of a request that has its files.
        if job is None or job.upload_id != upload_id:
            with anyio.CancelScope(shield=True):
                await run_in_threadpool(_discard, parts.remover.discard_upload, upload_id)


def resubmit(parts: Parts, earlier: JobRow, options: bytes, key: str | None) -> JobRow:
    _admit(parts, earlier.owner, key, 0)
    return _queue(parts, earlier.owner, "convert", earlier.upload, Options.parse(options), key, [])


def _admit(parts: Parts, owner: str, key: str | None, size: int) -> None:
    """Refuse a request before its body is read, if there is no room for its files or its job."""
    if not parts.jobs.made_by(owner, key):
        parts.disk.require_room(size)
        parts.jobs.require_room(owner)
    parts.disk.restore_ballast()


def _discard(delete: Callable[[str], None], name: str) -> None:
    try:
        delete(name)
    except Exception as error:
        _log.warning("%s is left for a worker to delete: %s", name, error)


def _queue(
    parts: Parts, owner: str, step: Step, upload: UploadRow, options: Options, key: str | None, prefixes: list[str]
) -> JobRow:
    _check_webhook(options, parts.settings)
    draft = parts.jobs.draft(owner, step, upload, options, key)
    draft_id, copies = draft.id, job_prefix(draft.id)
    earlier = parts.settings.cache and parts.jobs.same_as(
        draft, cache.live_environment_keys(parts.workers.alive(), options)
    )
    if earlier:
        parts.remover.expect(copies, parts.settings.upload_seconds)
        with contextlib.suppress(OSError, BaseError):  # It has just been deleted, or is too large to copy.
            cache.fill_from(draft, earlier, parts.storage)
    job = parts.jobs.add(draft, [*prefixes, *[copies] * bool(draft.cached)])
    if earlier:
        _discard(parts.remover.discard, copies)  # Unless the job has taken them.
    if job.id == draft_id:
        _log.info("Job %s was accepted", job.id)
        if not job.cached:
            parts.dispatcher.send(job.id)
    return job


def _check_webhook(options: Options, settings: Settings) -> None:
    if options.webhook is None:
        return
    if settings.webhook_secret is None:
        hint = "Wait with GET /v1/jobs/{id}?wait=60, or ask the operator to set MODELKILN_WEBHOOK_SECRET."
        raise ModelkilnError("invalid_options", "This service has no secret to sign webhooks with.", hint)
    try:
        with contextlib.suppress(OSError):  # The name may be known by the time that the job ends.
            allowed_addresses(options.webhook.host or "", settings.webhook_networks)
    except PrivateAddress as error:
        hint = "Give a public address, or ask the operator to add its network to MODELKILN_WEBHOOK_NETWORKS."
        raise ModelkilnError("invalid_options", f"The webhook cannot be called: {error}.", hint) from error
