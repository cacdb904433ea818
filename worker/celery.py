"""Assembles the worker from the settings in the environment."""

import logging
import uuid
from typing import Any

from celery import signals
from celery.worker import state
from kombu import Queue

from modelkiln.contract.versions import installation_digest, library_versions, readable_formats
from modelkiln.service import logs
from modelkiln.service.broker import RUN_JOB, create_celery
from modelkiln.service.parts import Parts
from modelkiln.service.queues import CPU
from modelkiln.service.settings import Settings
from modelkiln.service.workers import WorkerDescription
from worker.capabilities import WorkerCapabilities
from worker.child_pool import ChildPool
from worker.executor import Executor
from worker.gpu_tests import IDLE, GpuTests, Subscriptions
from worker.maintenance import Maintenance
from worker.periodic_tasks import PeriodicTasks
from worker.webhooks import Webhooks

_WEBHOOK_SENDERS = 4  # A receiver that hangs holds up only one.
_WEBHOOK_POLL_SECONDS = 1
_GPU_POLL_SECONDS = 0.5
_LEASES_BETWEEN_GPU_TESTS = 4  # For a GPU that has failed one.

_log = logging.getLogger(__name__)
_settings = Settings()
logs.configure(_settings)
_capabilities = WorkerCapabilities.detect(_settings)
_parts = Parts.connect(_settings)
_children = ChildPool(_settings, converts=CPU in _capabilities.queues)
_executor = Executor(_parts, _capabilities, _children)
_periodic_tasks = PeriodicTasks()
_worker = WorkerDescription(
    id=uuid.uuid4().hex,
    concurrency=_settings.concurrency,
    versions=library_versions(),
    formats=readable_formats() if CPU in _capabilities.queues else [],
    installation=installation_digest(),
)

app = create_celery(_settings)
_first_queues = _capabilities.queues or [IDLE]
app.conf.task_queues = [Queue(name, routing_key=name) for name in _first_queues]
app.conf.task_default_queue = _first_queues[0]


def run_job(task: Any, job_id: str) -> None:
    _executor.run(job_id, task.request.delivery_info["routing_key"])


def _describe() -> WorkerDescription:
    return _worker.model_copy(
        update={
            "gpus": [gpu.name for gpu in _capabilities.gpus],
            "gpu_faults": _capabilities.gpu_faults,
            "queues": _capabilities.queues,
            "pending_queues": _capabilities.pending_queues,
        }
    )


def _on_setup_logging(**_details: Any) -> None:
    """Keep our logging configuration. With a receiver for this signal, Celery leaves logging as it is."""


def _on_init(sender: Any, **_details: Any) -> None:
    _settings.concurrency = sender.concurrency  # Celery's own flag may have changed it, and it divides the memory.
    try:
        _worker.sandbox = sandbox = _children.warm_up()
    except OSError as error:
        raise SystemExit(f"The worker cannot start: {error}.") from error
    _worker.runs_code = _children.may_run_code
    if _settings.allow_code and not sandbox.holds_code:
        _log.warning("MODELKILN_ALLOW_CODE has no effect, since it needs seccomp and Landlock ABI 6: %s", sandbox)
    if not sandbox.is_complete:
        if _settings.require_sandbox:
            raise SystemExit(f"MODELKILN_REQUIRE_SANDBOX is set, but this machine offers only: {sandbox}.")
        _log.warning("Jobs are not fully confined on this machine: %s", sandbox)


def _on_ready(sender: Any, **_details: Any) -> None:
    _worker.concurrency = sender.controller.concurrency
    maintenance = Maintenance(_parts, _describe, is_busy=lambda: len(state.reserved_requests) >= _worker.concurrency)
    for task in (maintenance.announce, maintenance.sweep, maintenance.clean_up, _children.remove_abandoned_folders):
        _periodic_tasks.every(_settings.lease_seconds / 6, task)
    if "gpu" in _capabilities.work:
        for fault in _capabilities.gpu_faults:
            _log.error("%s", fault)
        tests = GpuTests(_capabilities, _children, _LEASES_BETWEEN_GPU_TESTS * _settings.lease_seconds)
        for task in (tests.run_due, Subscriptions(_capabilities, sender, maintenance.announce).update):
            _periodic_tasks.every(_GPU_POLL_SECONDS, task)
    if secret := _settings.webhook_secret:
        for _ in range(_WEBHOOK_SENDERS):
            _periodic_tasks.every(_WEBHOOK_POLL_SECONDS, Webhooks(_parts, secret.get_secret_value()).send_next)


def _on_shutting_down(**_details: Any) -> None:
    _executor.drain()


def _on_shutdown(**_details: Any) -> None:
    _periodic_tasks.stop(timeout_seconds=1)
    _children.close()
    _parts.workers.withdraw(_worker.id)


app.task(name=RUN_JOB, bind=True)(run_job)
signals.setup_logging.connect(_on_setup_logging)
signals.worker_init.connect(_on_init)
signals.worker_ready.connect(_on_ready)
signals.worker_shutting_down.connect(_on_shutting_down)
signals.worker_shutdown.connect(_on_shutdown)
