"""The Celery application. A message only wakes a worker; the database is the truth about jobs and their order."""

import logging
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery

from modelkiln.service.queues import CPU
from modelkiln.service.settings import Settings

RUN_JOB = "modelkiln.run_job"

_log = logging.getLogger(__name__)


def create_celery(settings: Settings) -> Celery:
    """Create the Celery application with a worker's settings, under which it waits for a broker that is away."""
    celery = Celery("modelkiln", set_as_current=False)
    celery.conf.update(
        task_default_queue=CPU,
        task_ignore_result=True,
        # Late acknowledgement stops a busy worker from holding a second job.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        # The work happens in a child process, so threads are enough.
        worker_pool="threads",
        worker_concurrency=settings.concurrency,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        **_transport(settings),
    )
    return celery


def _transport(settings: Settings) -> dict[str, Any]:
    if settings.broker_url:
        # With emulation, a Redis outage during an acknowledgement leaves the worker alive but deaf. Without it
        # nothing is redelivered, which is the sweep's job anyway.
        return {
            **_address(settings.broker_url.get_secret_value()),
            "broker_transport_options": {"ack_emulation": False},
        }
    messages = str(settings.folder("broker/messages"))
    return {
        "broker_url": "filesystem://",
        "broker_transport": "modelkiln.service.folder_transport:Transport",
        "broker_transport_options": {
            "data_folder_in": messages,
            "data_folder_out": messages,
            "control_folder": str(settings.folder("broker/control")),
            "polling_interval": 0.02,
        },
    }


def _address(url: str) -> dict[str, Any]:
    """A broker's URL as Celery's settings. Left to itself, kombu accepts any certificate for `rediss://`."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return {"broker_url": url}
    query = dict(parse_qsl(parts.query))
    tls: dict[str, Any] = {key: query.pop(key) for key in list(query) if key.startswith("ssl_")}
    is_verified = tls.get("ssl_cert_reqs", "").lower() not in ("none", "cert_none")
    tls["ssl_cert_reqs"] = ssl.CERT_REQUIRED if is_verified else ssl.CERT_NONE
    tls["ssl_check_hostname"] = is_verified and tls.get("ssl_check_hostname", "").lower() != "false"
    return {"broker_url": parts._replace(query=urlencode(query)).geturl(), "broker_use_ssl": tls}


class Dispatcher:
    """The sender of job ids to the broker. It gives up within a second on a broker that is away."""

    def __init__(self, settings: Settings) -> None:
        self._celery = create_celery(settings)
        self._celery.conf.task_publish_retry = False
        self._celery.conf.broker_transport_options |= {
            "max_retries": 0,
            "socket_timeout": 1,
            "socket_connect_timeout": 1,
        }

    def send(self, job_id: str, queue: str = CPU) -> bool:
        """Publish a job's id, and return whether the broker took it.

        Call after the job is committed. A job whose message fails is sent again by the sweep.
        """
        try:
            self._celery.send_task(RUN_JOB, args=[job_id], queue=queue)
        except Exception as error:  # Each transport has errors of its own.
            _log.warning("Job %s stays queued until the broker is back: %s", job_id, error)
            return False
        return True

    def check(self) -> None:
        """Raise if the broker cannot be reached."""
        with self._celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
