"""Measure one conversion: by a service at rest, or by another tool's command."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from benchmarks import service

REST_SECONDS = 2  # For the worker to have a spare process ready.
_MEGABYTE = 2**20


@dataclass
class Run:
    seconds: float
    megabytes: float  # The peak resident size of the process that converts.
    model: bytes = b""
    stages: Counter[str] = field(default_factory=Counter)
    at_rest_megabytes: float = 0
    disk_megabytes: float = 0
    job: dict[str, Any] = field(default_factory=dict)


def median_of(count: int, measure: Callable[[], Run]) -> Run:
    """The run with the median time, but with the median of each other figure too."""
    runs = sorted((measure() for _ in range(count)), key=lambda run: run.seconds)
    for name in ("megabytes", "at_rest_megabytes", "disk_megabytes"):
        setattr(runs[count // 2], name, sorted(getattr(run, name) for run in runs)[count // 2])
    return runs[count // 2]


def command(*arguments: object) -> Run:
    """Run Python with these arguments, and after them the path of the ONNX file that it is to write."""
    with tempfile.TemporaryDirectory() as folder:
        words, started = [sys.executable, *map(str, arguments), f"{folder}/m.onnx"], time.perf_counter()
        quiet, environment = subprocess.DEVNULL, os.environ | {"TF_USE_LEGACY_KERAS": "1"}
        _, _, usage = os.wait4(subprocess.Popen(words, env=environment, stdout=quiet, stderr=quiet).pid, 0)
        return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, Path(folder, "m.onnx").read_bytes())


def stock(path: Path) -> Run:
    return command("-m", "tf2onnx.convert", "--keras", path, "--opset", 17, "--output")


def convert(http: httpx.Client, path: Path) -> httpx.Response:
    """Send a file, or the files of a folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    with contextlib.ExitStack() as opened:
        root = path if path.is_dir() else path.parent
        parts = [("files", (str(file.relative_to(root)), opened.enter_context(file.open("rb")))) for file in files]
        return http.post("/v1/convert", files=parts)


def ours(http: httpx.Client, worker: int, path: Path) -> Run:
    """From the first byte uploaded to the last byte downloaded. The job is deleted, so no later one is cached."""
    time.sleep(REST_SECONDS)
    before, (spare,) = stage_seconds(http), service.conversions_of(worker)
    at_rest, workspace = service.counter(spare, "status", "VmRSS") / 1024, Path(f"/proc/{spare}/cwd").resolve().parent
    with (
        service.sampling(lambda: service.counter(spare, "status", "VmHWM") / 1024, 0.05) as memory,
        service.sampling(lambda: _written_bytes(workspace) / _MEGABYTE, 0.1) as disk,
    ):
        started = time.perf_counter()
        answer = convert(http, path)
        seconds = time.perf_counter() - started
    job = http.get(answer.headers["location"]).json()
    http.delete(answer.headers["location"]).raise_for_status()
    return Run(seconds, max(memory), answer.content, stage_seconds(http) - before, at_rest, max(disk, default=0), job)


def _written_bytes(workspace: Path) -> int:
    """All that a job has on disk besides its upload: its drafts and its artifacts."""
    return sum(file.lstat().st_size for name in ("scratch", "output") for file in (workspace / name).rglob("*"))


def stage_seconds(http: httpx.Client) -> Counter[str]:
    sums = re.findall(r'duration_seconds_sum\{stage="(\w+)"\} (\S+)', http.get("/metrics").text)
    return Counter({stage: float(seconds) for stage, seconds in sums})


@contextlib.contextmanager
def deployment(*pinned: list[str], **settings: object) -> Iterator[tuple[httpx.Client, int]]:
    """A fresh API, with a worker under each command prefix."""
    with tempfile.TemporaryDirectory() as data, service.api(Path(data)) as (http, _), contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(service.running(*prefix, service.MODELKILN, "worker", "--data", data, **settings))
            for prefix in pinned
        ]
        service.wait_until(lambda: len(http.get("/v1/capabilities").json()["workers"]) == len(workers))
        yield http, workers[0].pid


def made_in(folder: Path, *names: str) -> list[Path]:
    """The benchmarks' models of these file names. Those that the folder lacks are written, in other processes."""
    folder.mkdir(parents=True, exist_ok=True)
    lacking = [name for name in names if not (folder / name).exists()]
    keras = [name.removesuffix(".h5") for name in lacking if name.endswith(".h5")]
    for module, own in (("models", keras), ("other_models", [name for name in lacking if not name.endswith(".h5")])):
        if own:
            subprocess.run(
                [sys.executable, "-m", f"benchmarks.{module}", folder, *own], check=True, capture_output=True
            )
    return [folder / name for name in names]
