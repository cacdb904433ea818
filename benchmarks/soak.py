"""Kill things at random while jobs run, then count the damage: python -m benchmarks.soak [JOBS]

An API, two workers and Redis, on SQLite and a folder. Needs redis-server.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import onnx.parser
import onnxruntime

from benchmarks import service
from modelkiln import Client, Job, ModelkilnError

SECONDS_BETWEEN_KILLS = 2.5
PATIENCE_SECONDS = 300


class Deployment:
    def __init__(self, data: Path) -> None:
        self.port, broker = service.free_port(), service.free_port()
        # A job that is unlucky three times would be given up on, as a model that kills its process is.
        self._settings = {
            "broker_url": f"redis://127.0.0.1:{broker}",
            "data_dir": data,
            "lease_seconds": 3,
            "max_attempts": 10,
            "preload_tensorflow": False,
            "preload_huggingface": False,
        }
        self._commands = {
            "Redis": ["redis-server", "--bind", "127.0.0.1", "--port", broker, "--save", ""],
            "the API": [service.MODELKILN, "api", "--port", self.port],
            "worker 1": [service.MODELKILN, "worker"],
            "worker 2": [service.MODELKILN, "worker"],
        }
        self._processes = {name: service.start(*command, **self._settings) for name, command in self._commands.items()}
        self.kills: Counter[str] = Counter()

    def kill_at_random(self, done: threading.Event) -> None:
        choices = random.Random(0)
        while not done.wait(choices.uniform(0, 2 * SECONDS_BETWEEN_KILLS)):
            (victim,) = choices.choices([*self._commands, "a conversion", "everything"], [2, 1, 2, 2, 4, 0.7])
            if victim == "a conversion":
                self._kill_a_conversion()
                continue
            self.kills[victim] += 1
            for name in self._commands if victim == "everything" else [victim]:
                service.kill(self._processes[name])
                self._processes[name] = service.start(*self._commands[name], **self._settings)

    def _kill_a_conversion(self) -> None:
        for _ in range(100):
            for pid in (pid for process in self._processes.values() for pid in service.conversions_of(process.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    self.kills["a conversion"] += 1
                    return
            time.sleep(0.01)

    def close(self) -> None:
        for process in self._processes.values():
            service.kill(process)


def verdict(client: Client, job: Job, factor: int, folder: Path) -> str:
    try:
        job = client.get(job)
    except ModelkilnError:
        return "lost"
    if job.status != "succeeded":
        return "failed" if job.finished_at else "stuck"
    try:
        paths = [client.download(job, artifact.name, folder) for artifact in job.artifacts]
    except ModelkilnError:
        return "damaged"
    (result,) = onnxruntime.InferenceSession(paths[0]).run(None, {"x": np.ones((2, 3), np.float32)})
    return "right" if np.all(result == factor) else "damaged"


def soak(folder: Path, count: int) -> None:
    done, started = threading.Event(), time.monotonic()
    with (
        contextlib.closing(Deployment(folder / "data")) as deployment,
        Client(f"127.0.0.1:{deployment.port}", retries=8) as client,
    ):
        killer = threading.Thread(target=deployment.kill_at_random, args=[done])
        killer.start()
        try:
            jobs = []
            for factor in range(count):
                graph = f"g (float[1, 3] x) => (float[1, 3] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
                onnx.save(
                    onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), folder / "m.onnx"
                )
                jobs.append(client.submit(folder / "m.onnx"))
                time.sleep(0.2)
            deadline = time.monotonic() + PATIENCE_SECONDS
            for job in jobs:
                with contextlib.suppress(TimeoutError, ModelkilnError):
                    client.wait(job, max(deadline - time.monotonic(), 0))
        finally:
            done.set()
            killer.join()
        verdicts = Counter(verdict(client, job, factor, folder) for factor, job in enumerate(jobs))
        metrics = httpx.get(f"http://127.0.0.1:{deployment.port}/metrics", trust_env=False).text
    endings = sum(float(line.split()[-1]) for line in metrics.splitlines() if line.startswith("modelkiln_jobs_total"))
    print(f"{count} jobs in {time.monotonic() - started:.0f} s")
    print(f"{deployment.kills.total()} kills: {dict(deployment.kills)}")
    print(
        ", ".join(f"{verdicts[name]} {name}" for name in ("right", "failed", "lost", "stuck", "damaged")),
        f"; {endings:.0f} endings",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 200)
