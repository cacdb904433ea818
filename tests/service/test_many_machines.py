"""An API and two workers that share PostgreSQL, Redis and S3, and no folder."""

import contextlib
import hashlib
import time

import httpx
import obstore
import pytest
from obstore.store import from_url

from tests import onnx_models
from tests.service import harness, servers
from tests.service.harness import assert_problem, eventually, start_service, start_worker
from tests.service.manual import examples_in


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, find_program, postgres):
    folder, broker_port = tmp_path_factory.mktemp("cluster"), harness.free_port()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            servers.s3(find_program("weed"), find_program("curl"), tmp_path_factory.mktemp("s3"), "kiln", "models")
        )
        broker = stack.enter_context(contextlib.ExitStack())

        def restart_broker():
            broker.close()
            return broker.enter_context(harness.redis(find_program("redis-server"), folder, broker_port))

        settings = {
            "database_url": postgres.new_database(),
            "broker_url": restart_broker(),
            "storage_url": "s3://kiln/service",
            "lease_seconds": 3,
        }
        for name in ("one", "two"):
            stack.enter_context(start_worker(folder, folder / name, trial_seconds=3, **settings))
        api = stack.enter_context(
            start_service(
                folder, "api", signed_url_seconds=60, source_prefixes="s3://models/released,s3://kiln", **settings
            )
        )
        eventually(lambda: len(api.http.get("/v1/capabilities").json()["workers"]) == 2)
        api.restart_broker, api.broker_url = restart_broker, settings["broker_url"]
        yield api


def test_the_manuals_commands_for_scaling_out_serve_a_conversion(cluster, postgres, tmp_path):
    port, (_, script, _) = harness.free_port(), examples_in("operations")[1]
    ours = {
        "redis://broker:6379/0": f"{cluster.broker_url}/1",
        "postgresql://user@database/modelkiln": f"'{postgres.new_database()}'",
        "s3://bucket": "s3://kiln",
        "0.0.0.0 --port 8000": f"127.0.0.1 --port {port}",
        "\nmodelkiln ": f"\n{harness.MODELKILN} ",
    }
    for theirs, own in ours.items():
        script = script.replace(theirs, own)
    headers = {"Authorization": "Bearer choose-a-long-key"}
    with (
        harness.running("sh", "-c", script, cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=180, trust_env=False) as http,
    ):
        service = harness.Service(http, process, tmp_path)
        eventually(lambda: service.answers("/readyz"))
        assert service.ended(service.submit(onnx_models.doubling()))["status"] == "succeeded"


def keys_of(job):
    return [entry["path"] for entry in obstore.list(from_url("s3://kiln"), f"service/jobs/{job['id']}").collect()]


def test_a_job_runs_and_its_download_is_a_signed_url_and_deleting_it_empties_the_bucket(cluster):
    job = cluster.ended(cluster.submit(onnx_models.doubling(3), {"tensorrt": "check"}))
    assert (job["status"], job["report"]["engine"]["built"]) == ("succeeded", True)

    answer = cluster.http.get(job["artifacts"][0]["url"])

    assert answer.status_code == 307
    content = httpx.get(answer.headers["location"], trust_env=False).content
    assert hashlib.sha256(content).hexdigest() == job["artifacts"][0]["sha256"]
    again = cluster.submit(onnx_models.doubling(3), {"tensorrt": "check"})
    assert cluster.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
    assert (keys_of(job), again["cached"], cluster.download(again, "model.onnx")) == ([], True, content)
    assert not list(cluster.data.rglob("*"))


def test_a_model_is_submitted_by_reference_from_an_allowed_prefix(cluster):
    for key in ("released/v1/model.onnx", "released-not/model.onnx"):
        obstore.put(from_url("s3://models"), key, onnx_models.doubling(4))

    def submit(url):
        return cluster.http.post("/v1/jobs", files={"urls": (None, url)})

    for url in ("s3://models/released/v1", "s3://models/released/v1/model.onnx"):
        job = cluster.ended(submit(url).json())
        assert (job["status"], job["files"]) == ("succeeded", ["model.onnx"])
    assert_problem(submit("s3://models/released/v2"), 422, "missing_files")
    for url in (
        "s3://models/released-not/model.onnx",
        "s3://models/released/../released-not",
        "s3://kiln/service/jobs",
        "s3://kiln",
    ):
        assert_problem(submit(url), 400, "invalid_request", "does not read")


def test_jobs_outlast_dropped_database_connections_and_an_emptied_broker(cluster, postgres):
    slow = [cluster.submit(onnx_models.endless(), {"labels": {"n": number}}) for number in range(2)]
    cluster.reaches(slow[0], "validate")
    waiting = [cluster.submit(onnx_models.doubling(10 + number)) for number in range(4)]

    cluster.restart_broker()
    for _ in range(5):
        assert postgres.drop_connections()
        time.sleep(0.5)
    for job in slow:
        cluster.http.post(f"/v1/jobs/{job['id']}/cancel")

    assert [cluster.ended(job)["status"] for job in waiting] == ["succeeded"] * 4


def test_text_that_postgresql_cannot_hold_is_no_server_error(cluster):
    assert_problem(cluster.http.get("/v1/jobs/a%00b"), 404, "not_found")
    job = cluster.ended(cluster.submit(onnx_models.doubling(), {"outputs": "y\0"}))
    assert job["error"]["code"] == "invalid_options"
