"""Work out which queues this worker serves. A GPU counts only while it has passed its self-test."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from modelkiln.contract.gpus import Gpu
from modelkiln.isolation import hardware
from modelkiln.service.queues import GPU, served_queues
from modelkiln.service.settings import Settings, Work

_NEEDS = {"check": "modelkiln[tensorrt-rtx]", "gpu": "modelkiln[tensorrt] and a GPU with NVIDIA's driver"}


@dataclass(frozen=True)
class _GpuState:
    """The self-test state of one GPU. One that has neither passed nor failed is waiting for its test."""

    gpu: Gpu
    has_passed: bool = False
    fault: str | None = None
    test_at: float = 0


class WorkerCapabilities:
    """The kinds of work that this worker takes, the state of its GPUs, and the queues that follow from them."""

    def __init__(self, work: Sequence[Work], inventory: hardware.GpuInventory) -> None:
        self.work, self._unusable = work, inventory.faults
        self._states = {gpu.uuid: _GpuState(gpu) for gpu in inventory.gpus}

    @classmethod
    def detect(cls, settings: Settings) -> Self:
        """Find all that this machine can do, or what the operator has chosen of it.

        Exits if the machine lacks the parts for what was chosen.
        """
        wants_a_gpu = "gpu" in (settings.queues or ["gpu"]) and hardware.has_tensorrt()
        inventory = hardware.gpu_inventory() if wants_a_gpu else hardware.GpuInventory()
        # With only unusable GPUs it starts all the same, so that /v1/capabilities can say what is wrong with them.
        has_a_gpu = bool(inventory.gpus or inventory.faults)
        possible: dict[Work, bool] = {"cpu": True, "check": hardware.has_tensorrt_rtx(), "gpu": has_a_gpu}
        for work in (work for work in settings.queues if not possible[work]):
            raise SystemExit(f"MODELKILN_QUEUES: `{work}` needs {_NEEDS[work]}.")
        return cls(settings.queues or [work for work, is_possible in possible.items() if is_possible], inventory)

    @property
    def gpus(self) -> list[Gpu]:
        return [each.gpu for each in self._states.values() if each.has_passed]

    @property
    def queues(self) -> list[str]:
        return served_queues(self.work, (gpu.name for gpu in self.gpus))

    @property
    def pending_queues(self) -> list[str]:
        """The queues of the GPUs that are waiting for their test."""
        waiting = (each.gpu.name for each in self._states.values() if not (each.has_passed or each.fault))
        return served_queues(["gpu"], waiting) if GPU in self.work else []

    @property
    def gpu_faults(self) -> list[str]:
        return [*self._unusable, *(each.fault for each in self._states.values() if each.fault)]

    def due_for_a_test(self) -> list[Gpu]:
        return [each.gpu for each in self._states.values() if each.test_at <= time.monotonic()]

    def record_test(self, gpu: Gpu, fault: str | None, retry_seconds: float) -> None:
        test_at = time.monotonic() + retry_seconds if fault else math.inf
        self._states[gpu.uuid] = _GpuState(gpu, not fault, fault, test_at)

    def require_self_test(self, gpu: Gpu) -> None:
        """Take a GPU out of use until it has passed its test again."""
        self._states[gpu.uuid] = _GpuState(gpu)
