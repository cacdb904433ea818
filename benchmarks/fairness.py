"""How long one key waits behind another's burst of 100 jobs: python -m benchmarks.fairness

It has one worker, and uses the database, broker and storage that the MODELKILN_* variables name.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from benchmarks import service
from benchmarks.other_models import chain

BURST, TRIES = 100, 5


def send(http: httpx.Client, key: str, route: str, model: bytes) -> str:
    headers = {"Authorization": f"Bearer {key}"}
    return http.post(route, files={"files": ("m.onnx", model)}, headers=headers).raise_for_status().headers["location"]


def ended(http: httpx.Client, key: str, job: str) -> dict[str, Any]:
    answer: dict[str, Any] = http.get(job, params={"wait": 600}, headers={"Authorization": f"Bearer {key}"}).json()
    assert answer["status"] == "succeeded", answer
    return answer


def seconds(job: dict[str, Any], start: str, end: str) -> float:
    return (datetime.fromisoformat(job[f"{end}_at"]) - datetime.fromisoformat(job[f"{start}_at"])).total_seconds()


def measure(http: httpx.Client) -> None:
    model = chain(200).SerializeToString()
    with ThreadPoolExecutor(20) as threads:
        burst = list(threads.map(lambda _: send(http, "burst", "/v1/jobs", model), range(BURST)))
    waits: dict[str, list[float]] = {"/v1/jobs": [], "/v1/inspect": []}
    for number in range(TRIES):
        for route, own in waits.items():
            time.sleep(0.3 + 0.17 * number)  # So that it comes at another moment of the running job.
            own.append(seconds(ended(http, "other", send(http, "other", route, model)), "created", "started"))
    jobs = [ended(http, "burst", job) for job in burst]
    starts = sorted(datetime.fromisoformat(job["started_at"]).timestamp() for job in jobs)
    one = statistics.median(later - earlier for earlier, later in pairwise(starts))
    print(f"One job takes {one:.2f} s, and the burst's last waited {seconds(jobs[-1], 'created', 'started'):.0f} s.")
    for route, own in waits.items():
        print(f"Another key's {route} waited a median of {statistics.median(own):.2f} s, and at most {max(own):.2f} s.")


if __name__ == "__main__":
    settings = {"cache": False, "preload_tensorflow": False, "preload_huggingface": False}
    with (
        tempfile.TemporaryDirectory() as data,
        service.api(Path(data), api_keys="burst,other", **settings) as (client, _),
        service.running(service.MODELKILN, "worker", "--data", data, **settings),
    ):
        service.wait_until(lambda: client.get("/readyz").is_success)
        measure(client)
