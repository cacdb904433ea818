"""Starting, stopping and losing the service's processes."""

import os
import subprocess
import sys
from pathlib import Path

import httpx

from tests import onnx_models
from tests.service import harness
from tests.service.harness import MODELKILN, conversion_process_of, eventually, is_alive, running, start_service


def test_a_job_past_its_memory_limit_says_so(tmp_path):
    greedy = "g (float[1] x) => (float[1] y) <int64[1] n = {999999999}> { all = Expand(x, n) y = ReduceMax(all) }"
    with start_service(tmp_path, job_memory_bytes=2**30) as service:
        answer = service.post("/v1/convert", onnx_models.parse(greedy).SerializeToString())
    harness.assert_problem(answer, 422, "limit_exceeded", "MODELKILN_JOB_MEMORY_BYTES")


def test_sigterm_stops_everything_and_a_restart_has_every_job(tmp_path):
    with start_service(tmp_path, drain_seconds=0.1) as first:
        done, busy = first.ended(first.submit(onnx_models.doubling())), first.submit(onnx_models.endless())
        model = first.http.get(done["artifacts"][0]["url"]).content
        eventually(lambda: first.job(busy)["stage"] == "validate")
        processes = harness.descendants(first.process.pid)

        with first.http.stream("GET", f"/v1/jobs/{busy['id']}/events") as stream:
            first.process.terminate()
            assert "event: end" not in stream.read().decode()

        assert first.process.wait(30) == 0
        eventually(lambda: not any(map(is_alive, processes)), seconds=20)

    with start_service(tmp_path, trial_seconds=0.2) as second:
        assert second.job(done) == done
        assert second.http.get(done["artifacts"][0]["url"]).content == model
        assert "not finished after 0.2 seconds" in second.ended(busy)["error"]["message"]


def test_a_killed_worker_takes_its_child_along_and_another_takes_its_job(tmp_path):
    worker = (MODELKILN, "worker", "--data", tmp_path / "data")
    with start_service(tmp_path, "api") as api:
        job = api.submit(onnx_models.endless())
        with running(*worker, cwd=tmp_path, lease_seconds=3) as doomed:
            eventually(lambda: api.job(job)["stage"] == "validate")
            child = conversion_process_of(doomed)
            doomed.kill()
            eventually(lambda: not is_alive(child), seconds=20)

        with running(*worker, cwd=tmp_path, lease_seconds=3, trial_seconds=0.2):
            assert api.ended(job)["error"]["code"] == "needs_options"


def test_a_job_accepted_while_redis_is_down_runs_when_it_is_back(tmp_path, find_program):
    program, port = find_program("redis-server"), harness.free_port()
    settings = {"broker_url": f"redis://127.0.0.1:{port}", "lease_seconds": 3}
    with start_service(tmp_path, "api", **settings) as api:
        job = api.submit(onnx_models.doubling())
        harness.assert_problem(api.http.get("/readyz"), 503, "busy", "broker")

        with (
            harness.redis(program, tmp_path, port),
            running(MODELKILN, "worker", "--data", api.data, cwd=tmp_path, **settings),
        ):
            assert api.ended(job)["status"] == "succeeded"


def test_the_halves_start_by_their_own_commands(tmp_path):
    port, programs = harness.free_port(), Path(sys.executable).parent
    with (
        running(programs / "uvicorn", "app.main:app", "--port", port, cwd=tmp_path) as api,
        running(programs / "celery", "-A", "worker", "worker", cwd=tmp_path),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        service = harness.Service(http, api, tmp_path / "modelkiln-data")
        eventually(lambda: service.answers("/readyz"))

        assert service.post("/v1/convert", onnx_models.doubling()).status_code == 200
        libraries = Path(f"/proc/{api.pid}/maps").read_text()
        assert not any(name in libraries for name in ("tensorflow", "onnx", "numpy"))


def test_a_users_own_app_and_worker_do_not_get_in_the_way(tmp_path, monkeypatch):
    for name in ("app", "worker"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with start_service(tmp_path) as service:
        files = {"m.onnx": onnx_models.doubling(), "numpy.py": b"raise SystemExit('an uploaded module')"}
        assert service.post("/v1/convert", files).status_code == 200


def test_a_bad_setting_is_named(tmp_path):
    environment = os.environ | {"MODELKILN_MAX_FILES": "many"}
    result = subprocess.run(
        [MODELKILN, "serve"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr.partition(":")[0]) == (1, "MODELKILN_MAX_FILES")
