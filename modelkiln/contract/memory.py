"""The memory that a job may use where the operator has set no limit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_FOR_THE_SERVICE = 2**30  # The worker itself, and the libraries that its jobs share.
_LEAST = 2**28


def default_job_memory(concurrency: int, root: Path = Path("/")) -> int:
    """Each job's equal part of three quarters of the machine's memory, or of the container's if that is less."""
    total = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_control_group_limits(root)])
    return max(min(total * 3 // 4, total - _FOR_THE_SERVICE) // concurrency, _LEAST)


def _control_group_limits(root: Path) -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version of their files."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            folder, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            # In a container, the group's own folder is mounted as the top one.
            for group in (own := PurePosixPath(name.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # It holds "max" if there is no limit.
                    yield int((root / "sys/fs/cgroup" / folder / group / file).read_text())
