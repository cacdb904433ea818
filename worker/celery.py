"""Assembles the worker from the settings in the environment."""

from typing import Any

from celery import signals
from celery.worker import state

from modelkiln.service.broker import RUN_JOB, Dispatcher, create_celery
from modelkiln.service.database import open_database
from modelkiln.service.leases import Leases
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage
from modelkiln.service.workers import WorkerRegistry
from worker.execution import Executor
from worker.upkeep import Upkeep

_settings = Settings()
_engine = open_database(_settings)
_leases = Leases(_engine, _settings.lease_seconds, _settings.max_attempts)
_executor = Executor(_settings, _leases, Storage(_settings))
_upkeep = Upkeep(
    _settings, _leases, WorkerRegistry(_engine), Dispatcher(_settings), is_busy=lambda: bool(state.reserved_requests)
)

app = create_celery(_settings)


def run_job(job_id: str) -> None:
    _executor.run(job_id)


def _on_ready(sender: Any, **_details: Any) -> None:
    _upkeep.start(concurrency=sender.controller.concurrency)


def _on_shutting_down(**_details: Any) -> None:
    _executor.drain()


def _on_shutdown(**_details: Any) -> None:
    _upkeep.stop()


app.task(name=RUN_JOB)(run_job)
signals.worker_ready.connect(_on_ready)
signals.worker_shutting_down.connect(_on_shutting_down)
signals.worker_shutdown.connect(_on_shutdown)
