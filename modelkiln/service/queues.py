"""The broker's queues: one for conversions, one for trial builds, and one for each kind of GPU."""

from collections.abc import Collection, Iterable

from modelkiln.contract.gpus import kind_of, kinds_of
from modelkiln.contract.options import TensorRTOptions
from modelkiln.service.settings import Work

CPU, CHECK, GPU = "cpu", "check", "gpu"


def queue_for(engine: TensorRTOptions) -> str:
    if engine.check:
        return CHECK
    return f"{GPU}-{kind}" if (kind := kind_of(engine.gpu or "")) else GPU


def queues_of(gpu: str) -> list[str]:
    return [GPU, *(f"{GPU}-{kind}" for kind in kinds_of(gpu))]


def served_queues(work: Collection[Work], gpus: Iterable[str]) -> list[str]:
    by_gpu = (queue for gpu in gpus for queue in queues_of(gpu)) if GPU in work else ()
    return list(dict.fromkeys([*(queue for queue in (CPU, CHECK) if queue in work), *by_gpu]))
