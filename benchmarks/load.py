"""The API with 100,000 jobs stored and 500 clients waiting: python -m benchmarks.load

Set MODELKILN_DATABASE_URL to an empty database to measure another than SQLite.
"""

import contextlib
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import onnx.parser
from sqlalchemy import insert, text

from benchmarks import service
from modelkiln.service.database import open_database
from modelkiln.service.settings import Settings
from modelkiln.service.tables import JobRow, LabelRow, SearchRow, UploadRow, now

JOBS, CLIENTS = 100_000, 500
ENDLESS = """<ir_version: 8, opset_import: ["" : 17]> g (float[N, 3] x) => (float[N, 3] y) <bool always = {1}> {
    y = Loop("", always, x) <body = b (int64 i, bool go, float[N, 3] v) => (bool on, float[N, 3] w) {
        on = Identity(go)
        w = Neg(v)
    }>
}"""


def fill(data: Path) -> None:
    numbers = range(1, JOBS + 1)
    same = {
        "owner": "anonymous",
        "upload_id": "u",
        "options": {},
        "request_digest": "",
        "step": "convert",
        "due_at": now(),
    }
    with open_database(Settings(data_dir=data)).begin() as connection:
        connection.execute(insert(UploadRow), {"id": "u", "files": []})
        connection.execute(
            insert(JobRow),
            [same | {"id": f"{n:032x}", "status": "succeeded" if n % 1000 else "failed"} for n in numbers],
        )
        for key, kinds in (("team", 1), ("project", 100), ("run", JOBS)):
            connection.execute(
                insert(LabelRow), [{"job_number": n, "key": key, "value": str(n % kinds)} for n in numbers]
            )
        texts = (f"team=0\nproject={n % 100}\nrun={n}\nnet-{n}/config.json\nnet-{n}/model.safetensors" for n in numbers)
        connection.execute(
            insert(SearchRow),
            [{"job_number": n, "owner": "anonymous", "text": text} for n, text in enumerate(texts, 1)],
        )
        if connection.dialect.name == "postgresql":  # As its autovacuum would have.
            connection.execute(text("ANALYZE"))


def time_lists(http: httpx.Client) -> None:
    for query in (
        "",
        "status=failed",
        "label=team=0",
        "label=project=7",
        "label=run=7",
        "label=team=0&label=run=7",
        "cursor=99",
        "search=safetensors",
        "search=net-7/",
        "search=nothing+like+it",
        "search=safetensors&status=failed",
    ):
        times = [http.get(f"/v1/jobs?{query}").raise_for_status().elapsed.total_seconds() * 1000 for _ in range(9)]
        print(f"list ?{query}: {statistics.median(times):.0f} ms")


def time_among_waiting_clients(http: httpx.Client, data: Path) -> None:
    model = onnx.parser.parse_model(ENDLESS).SerializeToString()
    jobs = [http.post("/v1/jobs", files={"files": ("m.onnx", model)}).headers["location"] for _ in range(CLIENTS // 2)]
    with (
        service.running(
            service.MODELKILN, "worker", "--data", data, preload_tensorflow=False, preload_huggingface=False
        ),
        contextlib.ExitStack() as clients,
    ):
        service.wait_until(lambda: http.get(jobs[0]).json()["stage"] == "validate")
        for title, paths in (
            ("no other client", []),
            (f"{CLIENTS} others", [job + end for job in jobs for end in ("?wait=600", "/events")]),
        ):
            for path in paths:
                client = clients.enter_context(socket.create_connection((http.base_url.host, http.base_url.port or 80)))
                client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            time.sleep(3)
            with service.timing_gets(http, jobs[0]) as waits:
                time.sleep(8)
            print(f"GET of a running job with {title}: {service.spread(waits)}")
        (conversion,) = service.conversions_of(os.getpid())
        started = time.monotonic()
        http.post(f"{jobs[0]}/cancel")
        while Path(f"/proc/{conversion}").exists():
            time.sleep(0.01)
        print(f"its process was gone {time.monotonic() - started:.2f} s after it was cancelled")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch))
        with service.api(Path(scratch)) as (api, _):
            time_lists(api)
            time_among_waiting_clients(api, Path(scratch))
