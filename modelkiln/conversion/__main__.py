"""The child's side of the protocol in `modelkiln.contract.steps`. Its workspace is the working folder."""

import logging
import os
import resource
import sys
import threading
from pathlib import Path

from modelkiln.contract.steps import Outcome, StageStarted, StepRequest, Workspace


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _limit_memory(size: int | None) -> None:
    """A generated input can make a model ask for any amount. The limit is on data: address space runs far higher."""
    size = size or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (size if ceiling == resource.RLIM_INFINITY else min(size, ceiling), ceiling)
    )


def main() -> None:
    # Libraries print to standard output, so the events move to a descriptor of their own.
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelkiln").setLevel(logging.INFO)

    def send(event: StageStarted | Outcome) -> None:
        sys.stdout.flush()
        print(event.model_dump_json(), file=events, flush=True)

    request = StepRequest.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _limit_memory(request.limits.job_memory_bytes)

    from modelkiln.conversion import pipeline

    send(pipeline.run(request, Workspace(Path.cwd()), lambda stage: send(StageStarted(stage=stage))))


if __name__ == "__main__":
    main()
