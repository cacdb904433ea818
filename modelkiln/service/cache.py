"""Answer a request that was made before with the earlier job's result."""

from collections.abc import Sequence

from modelkiln.contract.options import Options
from modelkiln.service.queues import CHECK, CPU, queue_for, queues_of
from modelkiln.service.storage import Storage, attempt_prefix
from modelkiln.service.tables import JobRow, now
from modelkiln.service.titles import further_search_text
from modelkiln.service.workers import WorkerDescription


def environment_key(installation: str, converted_with: str | None = None, gpu: str | None = None) -> str:
    """The part of a cache key that names the installations, and the GPU, that made a result."""
    return " ".join(filter(None, (converted_with, installation, gpu)))


def live_environment_keys(workers: Sequence[WorkerDescription], options: Options) -> set[str]:
    """The environment keys that the live workers would give a job with these options.

    A stored result is used only if today's workers could make the same one.
    """
    converters = {environment_key(worker.installation) for worker in workers if CPU in worker.queues}
    if not options.engine:
        return converters
    queue = queue_for(options.engine)
    return {
        environment_key(worker.installation, converter, gpu)
        for converter in converters
        for worker in workers
        if queue in worker.queues
        for gpu in ([None] if queue == CHECK else worker.gpus)
        if gpu is None or queue in queues_of(gpu)
    }


def fill_from(job: JobRow, earlier: JobRow, storage: Storage) -> None:
    """Complete a job with an earlier job's result.

    The files are copied within the store, so that either job can be deleted by itself.
    """
    job.artifacts = [storage.copy(file, f"{attempt_prefix(job.id, 0)}/{file['name']}") for file in earlier.artifacts]
    job.status, job.cached, job.made_with = "succeeded", True, earlier.made_with
    job.report, job.inspection = earlier.report, earlier.inspection
    job.search.text += further_search_text(job.report or job.inspection)
    job.created_at = job.started_at = job.finished_at = now()
