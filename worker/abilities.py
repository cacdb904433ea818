"""Which queues this worker serves."""

from dataclasses import dataclass
from typing import Self

from modelkiln.contract.gpus import Gpu
from modelkiln.isolation import hardware
from modelkiln.service.queues import served_queues
from modelkiln.service.settings import Settings, Work

_NEEDS = {"check": "modelkiln[tensorrt-rtx]", "gpu": "modelkiln[tensorrt] and a GPU that nvidia-smi lists"}


@dataclass(frozen=True)
class Abilities:
    queues: list[str]
    gpus: list[Gpu]

    @classmethod
    def detect(cls, settings: Settings) -> Self:
        """All that it can do, unless the operator has chosen. Exits if it cannot do what was chosen."""
        gpus = hardware.usable_gpus() if "gpu" in (settings.queues or ["gpu"]) else []
        possible: dict[Work, bool] = {"cpu": True, "check": hardware.has_tensorrt_rtx(), "gpu": bool(gpus)}
        for work in (work for work in settings.queues if not possible[work]):
            raise SystemExit(f"MODELKILN_QUEUES: `{work}` needs {_NEEDS[work]}.")
        chosen = settings.queues or [work for work, is_possible in possible.items() if is_possible]
        return cls(served_queues(chosen, (gpu.name for gpu in gpus)), gpus)
