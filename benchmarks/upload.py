"""What a large upload costs the API: python -m benchmarks.upload [GIGABYTES]

Needs curl. The API runs without a worker, so nothing else touches the disk.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.service import api, counter, spread, timing_gets


def upload_zeros(http: httpx.Client, folder: Path, size: int) -> None:
    with (folder / "zeros").open("wb") as file:
        file.truncate(size)
    subprocess.run(
        ["curl", "-sf", "-m600", "-o/dev/null", f"-Ffiles=@{folder}/zeros", f"{http.base_url}/v1/jobs"], check=True
    )


def measure(folder: Path, size: int) -> None:
    with api(folder) as (http, process):
        job = http.post("/v1/jobs", files={"files": ("warm-up", b"x")}).headers["location"]
        memory, written = counter(process.pid, "status", "VmHWM"), counter(process.pid, "io", "write_bytes")
        started = time.monotonic()
        with timing_gets(http, job) as waits:
            upload_zeros(http, folder, size)
        print(f"time: {time.monotonic() - started:.1f} s")
        print(f"written to disk: {(counter(process.pid, 'io', 'write_bytes') - written) / size:.2f} times the upload")
        print(f"peak memory grew by {(counter(process.pid, 'status', 'VmHWM') - memory) / 1024:.0f} MB")
        print(f"GET of a job meanwhile: {spread(waits)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), int(float(sys.argv[1] if len(sys.argv) > 1 else 2) * 2**30))
