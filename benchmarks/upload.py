"""What a large upload costs the API: python benchmarks/upload.py [GIGABYTES]

Needs Linux and curl. The API runs without a worker, so nothing else touches the disk.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx


def counter(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def measure(folder: Path, size: int) -> None:
    with (folder / "model.bin").open("wb") as model:
        model.truncate(size)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("modelkiln")), "api", "--port", str(port), "--data", str(folder)]
    transport = httpx.HTTPTransport(retries=8)  # Until the API listens.
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as api,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport) as client,
    ):
        try:
            job = client.post("/v1/jobs", files={"files": ("warm-up", b"x")}).headers["location"]
            memory, written = counter(api.pid, "status", "VmHWM"), counter(api.pid, "io", "write_bytes")
            started, waits = time.monotonic(), []
            curl = ["curl", "-sf", "-m600", "-o/dev/null", f"-Ffiles=@{folder}/model.bin", f"{client.base_url}/v1/jobs"]
            with subprocess.Popen(curl) as upload:
                while upload.poll() is None:
                    waits.append(client.get(job).raise_for_status().elapsed.total_seconds() * 1000)
                    time.sleep(0.02)
            print(f"curl exited with {upload.returncode} after {time.monotonic() - started:.1f} s")
            print(f"written to disk: {(counter(api.pid, 'io', 'write_bytes') - written) / size:.2f} times the upload")
            print(f"peak memory grew by {(counter(api.pid, 'status', 'VmHWM') - memory) / 1024:.0f} MB")
            p99 = statistics.quantiles(waits, n=100)[98]
            print(f"GET of a job meanwhile: median {statistics.median(waits):.0f} ms, p99 {p99:.0f} ms")
        finally:
            api.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), int(float(sys.argv[1] if len(sys.argv) > 1 else 2) * 2**30))
