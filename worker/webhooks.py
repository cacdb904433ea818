"""Tell a job's webhook that it has ended, signed as Standard Webhooks describes."""

import asyncio
import json
import logging

import httpx
from standardwebhooks import Webhook

from modelkiln.contract.errors import gist
from modelkiln.contract.job import Delivery
from modelkiln.service.addresses import PrivateAddress, allowed_addresses
from modelkiln.service.jobs import as_job
from modelkiln.service.parts import Parts
from modelkiln.service.tables import JobRow, now

_TIMEOUT_SECONDS = 15
_MOST_ATTEMPTS = 10
_BACKOFF = 3  # From 5 seconds, the last attempt comes about 14 hours after the first.

_log = logging.getLogger(__name__)


class Webhooks:
    """The sender of signed webhook calls, which retries a failed one with exponential backoff."""

    def __init__(self, parts: Parts, secret: str) -> None:
        self._deliveries, self._settings, self._signer = parts.deliveries, parts.settings, Webhook(secret)

    def send_next(self) -> bool:
        job = self._deliveries.take_due(seconds=2 * _TIMEOUT_SECONDS)
        if job is None:
            return False
        attempts = Delivery.model_validate(job.webhook).attempts + 1
        try:
            status = self._post(job)
            error = None if httpx.codes.is_success(status) else f"It answered {status}."
            is_final = status == httpx.codes.GONE
        except (OSError, httpx.HTTPError, httpx.InvalidURL, PrivateAddress) as fault:
            error, is_final = gist(fault, 200), isinstance(fault, PrivateAddress)
        delivery = Delivery(status="pending" if error else "delivered", attempts=attempts, last_error=error)
        if error and (is_final or attempts >= _MOST_ATTEMPTS):
            delivery.status = "failed"
        _log.info("The webhook of job %s is %s. %s", job.id, delivery.status, error or "")
        self._deliveries.record(job.id, delivery, self._settings.webhook_retry_seconds * _BACKOFF ** (attempts - 1))
        return True

    def _post(self, row: JobRow) -> int:
        job = as_job(row, self._settings.root_path, self._settings.retention_seconds).model_dump(
            mode="json", exclude={"webhook"}
        )
        body = json.dumps({"type": f"job.{row.status}", "timestamp": job["finished_at"], "data": job})
        url, message_id, sent_at = httpx.URL(row.options["webhook"]), f"msg_{row.id}", now()
        headers = {
            "Host": url.netloc.decode(),
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": self._signer.sign(message_id, sent_at, body),
        }
        addresses = allowed_addresses(url.raw_host.decode(), self._settings.webhook_networks)
        return asyncio.run(asyncio.wait_for(_post_to_one_of(addresses, url, headers, body), _TIMEOUT_SECONDS))


async def _post_to_one_of(addresses: list[str], url: httpx.URL, headers: dict[str, str], body: str) -> int:
    """Post to the first address that accepts a connection, and return the status.

    Redirects are not followed, and the answer's body is not read.
    """
    async with httpx.AsyncClient(
        timeout=httpx.Timeout(None, connect=5), trust_env=False, verify=httpx.create_ssl_context()
    ) as client:
        for address in addresses:
            request = client.stream(
                "POST",
                url.copy_with(host=address),
                content=body,
                headers=headers,
                extensions={"sni_hostname": url.raw_host.decode()},
            )
            try:
                async with request as answer:
                    return answer.status_code
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if address == addresses[-1]:
                    raise
    raise AssertionError("there is always an address")
