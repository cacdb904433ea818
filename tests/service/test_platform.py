"""One service with everything that a platform turns on."""

import base64
import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address, ip_network

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from modelkiln.conversion.process import sandbox
from modelkiln.service.addresses import is_allowed
from tests import onnx_models
from tests.service.harness import MODELKILN, assert_problem, eventually, start_service, start_worker

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
HOOKS = {"webhook_secret": SECRET, "webhook_networks": "127.0.0.1/32", "webhook_retry_seconds": 0.2}
KEY, OTHER = "the-first-key", {"Authorization": "Bearer the-second-key"}


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("platform")
    settings = {
        "api_keys": f"{KEY},the-second-key",
        "root_path": "kiln/",
        "cors_origins": "https://app.example",
        "max_queued_jobs": 2,
    }
    with (folder / "log").open("w") as log, start_service(folder, output=log, **settings, **HOOKS) as service:
        service.http.headers["Authorization"] = f"Bearer {KEY}"
        yield service


@contextlib.contextmanager
def receiver(answers, host="127.0.0.1"):
    """Gives these statuses in turn, then the last for good."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(answers[min(len(calls), len(answers)) - 1])
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://{host}:{server.server_port}/hook", calls
        server.shutdown()


def events_in(text):
    blocks = (dict(line.split(": ", 1) for line in block.splitlines()) for block in text.strip().split("\n\n"))
    return [block | {"data": json.loads(block["data"])} for block in blocks]


def test_events_give_stages_and_log_lines_and_resume(platform):
    job = platform.submit(onnx_models.doubling(11))
    events = events_in(platform.http.get(f"/v1/jobs/{job['id']}/events").text)

    stages = [event["data"]["stage"] for event in events if event["event"] == "stage"]
    assert stages == ["recognise", "load", "export", "optimise", "validate"]
    lines = [event["data"]["line"] for event in events if event["event"] == "log"]
    assert lines == platform.download(job, "job.log").decode().splitlines()
    assert events[-1] == {"event": "end", "data": {"status": "succeeded"}}
    resumed = platform.http.get(f"/v1/jobs/{job['id']}/events", headers={"Last-Event-ID": events[3]["id"]})
    assert events_in(resumed.text) == events[4:]
    assert_problem(platform.http.get(f"/v1/jobs/{job['id']}/events", headers=OTHER), 404, "not_found")
    unknown = {"Authorization": "Bearer no-such-key"}
    assert_problem(platform.http.get(f"/v1/jobs/{job['id']}/events", headers=unknown), 401, "unauthorized")


def test_the_same_request_is_answered_from_the_cache_but_only_for_the_same_key(platform):
    first = platform.ended(platform.submit(onnx_models.doubling(12)))

    again = platform.submit(onnx_models.doubling(12), {"labels": {"run": 2}})

    assert (first["cached"], again["cached"], again["status"], again["report"]) == (
        False,
        True,
        "succeeded",
        first["report"],
    )
    model = platform.download(first, "model.onnx")
    platform.http.delete(f"/v1/jobs/{first['id']}")
    assert platform.download(again, "model.onnx") == model
    assert not platform.ended(platform.submit(onnx_models.doubling(12), {"opset": 18}))["cached"]
    theirs = platform.submit(onnx_models.doubling(12), headers=OTHER)
    assert not platform.http.get(f"/v1/jobs/{theirs['id']}?wait=60", headers=OTHER).json()["cached"]


def test_a_full_queue_says_when_to_come_back_but_still_answers_a_retry(platform):
    jobs = [platform.submit(onnx_models.endless())]
    platform.reaches(jobs[0], "validate")
    jobs += [platform.submit(onnx_models.endless(), headers={"Idempotency-Key": key}) for key in "ab"]

    refused = platform.post("/v1/jobs", onnx_models.endless())

    assert_problem(refused, 429, "busy")
    assert int(refused.headers["Retry-After"]) > 0
    retried = platform.submit(onnx_models.endless(), headers={"Idempotency-Key": "b"})
    assert (retried["id"], retried["queue_position"]) == (jobs[2]["id"], 2)
    assert 'modelkiln_queue_depth{queue="cpu"} 2.0' in platform.http.get("/metrics").text
    for job in reversed(jobs):
        platform.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()


def test_metrics_count_outcomes_and_time_stages(platform):
    def sample(name, **labels):
        families = text_string_to_metric_families(platform.http.get("/metrics").text)
        return sum(
            each.value for family in families for each in family.samples if (each.name, each.labels) == (name, labels)
        )

    failures, stages = {"status": "failed", "code": "unrecognized_model"}, {"stage": "recognise", "le": "+Inf"}
    before = sample("modelkiln_jobs_total", **failures), sample("modelkiln_stage_duration_seconds_bucket", **stages)
    job = platform.ended(platform.submit(b"not a model"))
    platform.http.delete(f"/v1/jobs/{job['id']}")

    assert sample("modelkiln_jobs_total", **failures) == before[0] + 1
    assert sample("modelkiln_stage_duration_seconds_bucket", **stages) == before[1] + 1


@pytest.mark.parametrize("seen_as", ["", "/kiln"], ids=["the proxy strips it", "the proxy keeps it"])
def test_everything_works_under_a_prefix(platform, seen_as):
    answer = platform.post(f"{seen_as}/v1/convert", onnx_models.doubling(13))
    job = platform.http.get(answer.headers["Location"]).json()
    assert job["artifacts"][0]["url"] == f"/kiln/v1/jobs/{job['id']}/artifacts/model.onnx"
    assert platform.http.get(job["artifacts"][0]["url"]).content == answer.content
    assert "/kiln/openapi.json" in platform.http.get(f"{seen_as}/docs").text
    assert platform.http.get(f"{seen_as}/static-offline-docs/swagger-ui.css").status_code == 200


def test_cors_is_open_only_to_the_origins_that_are_set(platform, service):
    def allowed(server, origin):
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return server.http.options("/v1/jobs", headers=asking).headers.get("Access-Control-Allow-Origin")

    assert allowed(platform, "https://app.example") == "https://app.example"
    assert allowed(platform, "https://other.example") is allowed(service, "https://app.example") is None


def test_logs_are_json_with_the_job_id_and_without_keys(platform):
    job, log = platform.ended(platform.submit(onnx_models.doubling(14))), platform.data.parent / "log"
    eventually(lambda: f"{job['id']} ended" in log.read_text())
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert {entry["logger"].partition(".")[0] for entry in entries if entry.get("job_id") == job["id"]} == {
        "app",
        "uvicorn",
        "worker",
    }
    assert KEY not in log.read_text()


def test_a_webhook_is_signed_and_tried_again_without_following_redirects(platform):
    with receiver([500, 302, 204]) as (url, calls):
        job = platform.submit(onnx_models.doubling(15), {"webhook": url})
        eventually(lambda: platform.job(job)["webhook"]["status"] == "delivered")

    payloads = [Webhook(SECRET).verify(body, headers) for headers, body in calls]
    assert [(each["type"], each["data"]["id"]) for each in payloads] == [("job.succeeded", job["id"])] * 3
    assert len({headers["webhook-id"] for headers, _ in calls}) == 1


def test_a_webhook_at_a_private_address_is_refused_and_needs_a_secret(platform, service):
    with receiver([204], "127.0.0.2") as (url, calls):
        assert_problem(
            platform.post("/v1/jobs", onnx_models.doubling(), {"webhook": url}), 422, "invalid_options", "private"
        )
        assert_problem(
            service.post("/v1/jobs", onnx_models.doubling(), {"webhook": url}), 422, "invalid_options", "SECRET"
        )
    assert calls == []


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "fd00::1",
        "224.0.0.1",
    ],
)
def test_which_addresses_count_as_private(address):
    """Nothing is connected to."""
    assert not is_allowed(ip_address(address), [])
    assert is_allowed(ip_address(address), [ip_network("0.0.0.0/0"), ip_network("::/0")])


def test_webhooks_outlast_a_restart_are_checked_again_when_sent_and_jobs_expire(tmp_path):
    both = HOOKS | {"webhook_networks": "127.0.0.0/8"}
    with (
        receiver([503]) as (url, calls),
        receiver([204], "127.0.0.2") as (barred, strays),
        start_service(tmp_path, "api", **both) as api,
    ):
        job, stray = (api.submit(onnx_models.doubling(), {"webhook": each}) for each in (url, barred))
        with start_worker(tmp_path, api.data, **HOOKS | {"webhook_retry_seconds": 2}):
            eventually(lambda: api.job(job)["webhook"]["attempts"] and api.job(stray)["webhook"]["status"] == "failed")
        before = len(calls)
        with start_worker(tmp_path, api.data, **HOOKS):
            eventually(lambda: len(calls) > before)
        assert strays == []

        with start_worker(tmp_path, api.data, retention_seconds=0.1):
            eventually(lambda: not api.http.get("/v1/jobs").json()["items"] and not api.stored_files())


def test_listening_beyond_loopback_needs_keys_or_a_setting(tmp_path):
    result = subprocess.run(
        [MODELKILN, "serve", "--host", "0.0.0.0"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, "MODELKILN_ALLOW_ANONYMOUS" in result.stderr) == (1, True)


def test_capabilities_say_what_is_in_force(platform):
    capabilities = platform.http.get("/v1/capabilities").json()
    assert capabilities["sandbox"] == sandbox.available().model_dump()
    assert (capabilities["tensorrt"][:1], capabilities["webhooks"], "pytorch" in capabilities["formats"]) == (
        ["check"],
        True,
        True,
    )


def test_an_uploaded_file_can_be_fetched_only_as_an_attachment(platform):
    job = platform.ended(platform.submit({"a/pagé; x.html": b"<script>"}))
    answer = platform.http.get(f"/v1/jobs/{job['id']}/files/{job['files'][0]}")
    assert (answer.content, answer.headers["content-type"]) == (b"<script>", "application/octet-stream")
    assert (
        answer.headers["content-disposition"]
        == "attachment; filename=\"pag__ x.html\"; filename*=UTF-8''pag%C3%A9%3B%20x.html"
    )
