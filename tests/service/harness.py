"""Start the real service, and talk to it as a client does."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

MODELKILN = str(Path(sys.executable).with_name("modelkiln"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    """The condition's first true value. The time is a bound on hanging, not a claim about speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def running(*command, cwd, output=None, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}
    # Most tests convert only ONNX, and start sooner without these.
    settings = {"preload_tensorflow": False, "preload_huggingface": False} | settings
    environment |= {f"MODELKILN_{name.upper()}": str(value) for name, value in settings.items()}
    process = subprocess.Popen(
        [str(part) for part in command], cwd=cwd, env=environment, stdout=output, stderr=output, start_new_session=True
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def redis(program, folder, port):
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running(program, "--bind", "127.0.0.1", "--port", port, "--save", "", cwd=folder):
        eventually(answers)
        yield f"redis://127.0.0.1:{port}"


def descendants(pid):
    """Process ids, with their command lines."""
    found = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child: Path(f"/proc/{child}/cmdline").read_text()} | descendants(child)
    return found


def is_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_text())  # Empty once it has exited, reaped or not.
    except OSError:
        return False


def conversion_process_of(process):
    """The one that has a job's files. Spare ones have none yet."""

    def has_a_job(pid):
        with contextlib.suppress(OSError):
            folder = Path(f"/proc/{pid}/cwd").readlink()
            return folder.name == "scratch" and any((folder.parent / "upload").iterdir())

    return eventually(lambda: list(filter(has_a_job, descendants(process.pid))))[0]


@dataclass
class Service:
    http: httpx.Client
    process: subprocess.Popen
    data: Path

    def answers(self, route):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(route).status_code == 200

    def post(self, route, model, options=None, **request):
        files = model if isinstance(model, dict) else {"model.onnx": model}
        parts = [("files", item) for item in files.items()]
        return self.http.post(route, files=parts, data=options and {"options": json.dumps(options)}, **request)

    def submit(self, model, options=None, **request):
        answer = self.post("/v1/jobs", model, options, **request)
        assert answer.status_code == 202, answer.text
        return answer.json()

    def job(self, job, **query):
        return self.http.get(f"/v1/jobs/{job['id']}", params=query).raise_for_status().json()

    def ended(self, job):
        job = self.job(job, wait=120)
        assert job["status"] not in ("queued", "running")
        return job

    def reaches(self, job, stage):
        eventually(lambda: self.job(job)["stage"] == stage)

    def download(self, job, name):
        return self.http.get(f"/v1/jobs/{job['id']}/artifacts/{name}", follow_redirects=True).raise_for_status().content

    def stored_files(self):
        # Unlike `rglob`, this passes over a folder that the service deletes meanwhile.
        return {Path(folder, name) for folder, _, names in os.walk(self.data / "files") for name in names}


@contextlib.contextmanager
def start_service(folder, command="serve", **settings):
    port, data = free_port(), folder / "data"
    with (
        running(MODELKILN, command, "--port", port, "--data", data, cwd=folder, **settings) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False) as http,
    ):
        started = Service(http, process, data)
        eventually(
            lambda: process.poll() is not None or started.answers("/readyz" if command == "serve" else "/healthz")
        )
        assert process.poll() is None, "the service did not start"
        yield started


@contextlib.contextmanager
def start_worker(folder, data, **settings):
    with running(MODELKILN, "worker", "--data", data, cwd=folder, **settings) as process:
        yield process


def assert_problem(answer, status, code, *mentions):
    assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json"), answer.text
    problem = answer.json()
    assert (problem["code"], problem["status"]) == (code, status)
    assert problem["hint"]
    for word in mentions:
        assert word in answer.text
