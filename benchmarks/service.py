"""Start the service's processes, and time requests to it."""

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

MODELKILN = str(Path(sys.executable).with_name("modelkiln"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def start(*command: object, **settings: object) -> subprocess.Popen[bytes]:
    environment = os.environ | {f"MODELKILN_{name.upper()}": str(value) for name, value in settings.items()}
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        list(map(str, command)), env=environment, stdout=quiet, stderr=quiet, start_new_session=True
    )


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def running(*command: object, **settings: object) -> Iterator[subprocess.Popen[bytes]]:
    process = start(*command, **settings)
    try:
        yield process
    finally:
        kill(process)


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


@contextlib.contextmanager
def api(data: Path, **settings: object) -> Iterator[tuple[httpx.Client, subprocess.Popen[bytes]]]:
    port = free_port()
    with (
        running(MODELKILN, "api", "--port", port, "--data", data, **settings) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False) as http,
    ):
        wait_until(lambda: http.get("/healthz").is_success)
        yield http, process


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in map(int, listing.read_text().split()) for each in (child, *descendants(child))]
    return found


def conversions_of(worker: int) -> list[int]:
    def works_in_a_job(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/cwd").readlink().name == "scratch"
        return False

    return list(filter(works_in_a_job, descendants(worker)))


def counter(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), 0)


@contextlib.contextmanager
def sampling(measure: Callable[[], float], pause_seconds: float) -> Iterator[list[float]]:
    samples: list[float] = []
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause_seconds):
            with contextlib.suppress(OSError):
                samples.append(measure())

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def timing_gets(http: httpx.Client, path: str) -> contextlib.AbstractContextManager[list[float]]:
    return sampling(lambda: http.get(path).raise_for_status().elapsed.total_seconds() * 1000, 0.02)


def spread(milliseconds: list[float]) -> str:
    p99 = statistics.quantiles(milliseconds, n=100, method="inclusive")[98]
    return f"median {statistics.median(milliseconds):.0f} ms, p99 {p99:.0f} ms, of {len(milliseconds)}"
