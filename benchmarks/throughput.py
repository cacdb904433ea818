"""How many small jobs a service gets through: python -m benchmarks.throughput [FOLDER]

FOLDER keeps the models between runs.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import service
from benchmarks.runs import REST_SECONDS, convert, deployment, made_in, median_of, stock
from benchmarks.upload import upload_zeros


def burst(http: httpx.Client, paths: list[Path]) -> float:
    """Jobs a second."""
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(lambda path: convert(http, path).raise_for_status(), paths))
    return len(paths) / (time.perf_counter() - started)


def measure(folder: Path) -> None:
    large, *small = made_in(folder, "ResNet50.h5", *(f"small-{number}.h5" for number in range(40)))
    with deployment([]) as (http, _):
        stock_seconds, rate = median_of(3, lambda: stock(small[0])).seconds, burst(http, small[:20])
        print(f"20 small models at once: {rate:.2f} a second, {rate * stock_seconds:.1f} times the stock rate")
        again = convert(http, small[0])
        is_cached = http.get(again.headers["location"]).json()["cached"]
        print(f"the same again: {again.elapsed.total_seconds():.3f} s, cached: {is_cached}")

        with large.open("rb") as file:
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
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
