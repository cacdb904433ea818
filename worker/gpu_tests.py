"""Run the self-tests that are due, and keep the worker's queues in step with their results."""

import logging
from collections.abc import Callable
from typing import Any

from modelkiln.public.self_test import self_test
from worker.capabilities import WorkerCapabilities
from worker.child_pool import ChildPool

IDLE = "idle"  # Celery has to consume from something, and nothing is ever sent to this queue.

_log = logging.getLogger(__name__)


class GpuTests:
    """A periodic task that runs the self-test of each GPU that is due for one."""

    def __init__(self, capabilities: WorkerCapabilities, children: ChildPool, retry_seconds: float) -> None:
        self._capabilities, self._children, self._retry_seconds = capabilities, children, retry_seconds

    def run_due(self) -> None:
        for gpu in self._capabilities.due_for_a_test():
            with self._children.lock_gpu([gpu], lambda: None):
                fault = self_test(gpu, self._children.folder)
            self._capabilities.record_test(gpu, fault, self._retry_seconds)
            if fault:
                _log.error("%s It takes no jobs, and is tested again in %g seconds.", fault, self._retry_seconds)
            else:
                _log.info("%s passed its self-test.", gpu.name)


class Subscriptions:
    """A periodic task that keeps Celery's consumer on just the queues that the worker can serve.

    A message that we took and cannot serve would be lost to other workers.
    """

    def __init__(self, capabilities: WorkerCapabilities, consumer: Any, on_change: Callable[[], None]) -> None:
        self._capabilities, self._consumer, self._on_change = capabilities, consumer, on_change
        self._queues = set(consumer.app.amqp.queues.consume_from) - {IDLE}
        self._announced: object = None

    def update(self) -> None:
        capabilities, consumer = self._capabilities, self._consumer
        state = (queues := set(capabilities.queues), capabilities.pending_queues, capabilities.gpu_faults)
        for queue in queues - self._queues:
            consumer.call_soon(consumer.add_task_queue, queue, routing_key=queue)
        for queue in self._queues - queues:
            consumer.call_soon(consumer.cancel_task_queue, queue)
        self._queues = queues
        if state != self._announced:
            self._on_change()
            self._announced = state
