"""Us and `python -m tf2onnx.convert`, side by side: python -m benchmarks.speed [FOLDER]

FOLDER keeps the models between runs; files that it has already, such as MobileNetV2.h5, are used as they are.
"""

import compileall
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnxruntime

from benchmarks import service
from benchmarks.upload import upload_zeros

FULL_SIZE = ("MobileNetV2", "ResNet50", "DenseNet121")
SMALL = [f"small-{number}" for number in range(40)]
DENSE = ("dense-3", "dense-30")
REST_SECONDS = 2  # For the worker to have a spare process ready.


@dataclass
class Run:
    seconds: float
    megabytes: float
    model: bytes
    stages: Counter[str] = field(default_factory=Counter)


def stock(path: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "tf2onnx.convert",
            "--keras",
            path,
            "--opset",
            "17",
            "--output",
            f"{folder}/m.onnx",
        ]
        started = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | {"TF_USE_LEGACY_KERAS": "1"}, stderr=subprocess.DEVNULL)
        _, _, usage = os.wait4(process.pid, 0)
        return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, Path(folder, "m.onnx").read_bytes())


def convert(http: httpx.Client, path: Path) -> httpx.Response:
    with path.open("rb") as file:
        return http.post("/v1/convert", files={"files": file}).raise_for_status()


def stage_seconds(http: httpx.Client) -> Counter[str]:
    sums = re.findall(r'duration_seconds_sum\{stage="(\w+)"\} (\S+)', http.get("/metrics").text)
    return Counter({stage: float(seconds) for stage, seconds in sums})


def ours(http: httpx.Client, worker: int, path: Path) -> Run:
    time.sleep(REST_SECONDS)
    before, (spare,) = stage_seconds(http), service.conversions_of(worker)
    with service.sampling(lambda: service.counter(spare, "status", "VmHWM") / 1024, 0.05) as memory:
        started = time.perf_counter()
        model = convert(http, path).content
        seconds = time.perf_counter() - started
    return Run(seconds, max(memory), model, stage_seconds(http) - before)


def latencies(*models: bytes) -> list[float]:
    """Medians in milliseconds. The models take turns, so that both meet the same disturbances."""
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    sessions = [onnxruntime.InferenceSession(model, settings) for model in models]
    image = np.random.default_rng(0).random([1, *sessions[0].get_inputs()[0].shape[1:]], np.float32)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(41):
        for session, own in zip(sessions, times, strict=True):
            started = time.perf_counter()
            session.run(None, {session.get_inputs()[0].name: image})
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def compare(name: str, mine: Run, theirs: Run) -> float:
    nodes = [len(onnx.load_from_string(run.model).graph.node) for run in (mine, theirs)]
    milliseconds = latencies(mine.model, theirs.model)
    print(
        f"{name}: {mine.seconds:.2f} s against {theirs.seconds:.2f} s, "
        f"{theirs.seconds / mine.seconds:.1f} times as fast; "
        f"{mine.megabytes:.0f} against {theirs.megabytes:.0f} MB; {nodes[0]} against {nodes[1]} nodes; "
        f"latency {milliseconds[0]:.2f} against {milliseconds[1]:.2f} ms\n"
        f"    {', '.join(f'{stage} {seconds:.2f}' for stage, seconds in mine.stages.items())}, "
        f"transfers and bookkeeping {mine.seconds - mine.stages.total():.2f} s"
    )
    return theirs.seconds / mine.seconds


def burst(http: httpx.Client, paths: list[Path]) -> float:
    """Jobs a second."""
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(lambda path: convert(http, path), paths))
    return len(paths) / (time.perf_counter() - started)


@contextlib.contextmanager
def deployment(*pinned: list[str]) -> Iterator[tuple[httpx.Client, int]]:
    """A fresh API, with a worker under each command prefix."""
    with tempfile.TemporaryDirectory() as data, service.api(Path(data)) as (http, _), contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(service.running(*prefix, service.MODELKILN, "worker", "--data", data))
            for prefix in pinned
        ]
        service.wait_until(lambda: len(http.get("/v1/capabilities").json()["workers"]) == len(workers))
        yield http, workers[0].pid


def median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def measure(models: dict[str, Path]) -> None:
    small = [models[name] for name in SMALL]
    with deployment([]) as (http, worker):
        stock_small = median_run([stock(path) for path in small[:3]])
        compare("small", median_run([ours(http, worker, path) for path in small[:5]]), stock_small)
        ratios = [compare(name, ours(http, worker, models[name]), stock(models[name])) for name in FULL_SIZE]
        print(f"geometric mean of the full-size models: {statistics.geometric_mean(ratios):.1f} times as fast")
        rate = burst(http, small[10:30])
        print(f"20 small models at once: {rate:.2f} a second, {rate * stock_small.seconds:.1f} times the stock rate")
        again = convert(http, small[0])
        is_cached = http.get(again.headers["location"]).json()["cached"]
        print(f"the same again: {again.elapsed.total_seconds():.3f} s, cached: {is_cached}")
        for name in DENSE:
            peak = ours(http, worker, models[name]).megabytes
            print(f"{models[name].stat().st_size / 2**20:.0f} MB of weights: peak of {peak:.0f} MB")

        with models["ResNet50"].open("rb") as file:
            busy = http.post("/v1/jobs", files={"files": ("another name", file)}).headers["location"]
        with service.timing_gets(http, busy) as waits, tempfile.TemporaryDirectory() as folder:
            upload_zeros(http, Path(folder), 2**30)
        print(f"GET of a job during a conversion and an upload: {service.spread(waits)}")

    rates, cores = [], [["taskset", "-c", str(core)] for core in sorted(os.sched_getaffinity(0))]
    for count in (1, 2):
        with deployment(*cores[:count]) as (http, _):
            rates.append(burst(http, small))
    print(
        f"40 small jobs: {rates[0]:.2f} a second on one pinned worker, "
        f"{rates[1]:.2f} on two; {rates[1] / rates[0]:.2f} times"
    )


if __name__ == "__main__":
    for package in ("app", "modelkiln", "worker"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        kept.mkdir(parents=True, exist_ok=True)
        names = (*FULL_SIZE, *SMALL, *DENSE)
        subprocess.run([sys.executable, "-m", "benchmarks.models", kept, *names], check=True, stderr=subprocess.DEVNULL)
        measure({name: kept / f"{name}.h5" for name in names})
