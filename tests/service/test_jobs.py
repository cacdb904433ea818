import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import onnx_models
from tests.service.harness import assert_problem, conversion_process_of, eventually, is_alive, start_service


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """An API with no worker, so that its jobs stay queued."""
    with start_service(tmp_path_factory.mktemp("idle"), "api") as started:
        yield started


def test_the_list_is_newest_first_in_pages_and_filtered(idle):
    labels = {"team": "vision; DROP TABLE jobs --", "formula": "a=b"}
    ids = [idle.submit(b"x", {"labels": labels | {"run": number}})["id"] for number in range(5)]
    idle.submit(b"x", {"labels": {"team": "speech"}})
    idle.http.post(f"/v1/jobs/{ids[1]}/cancel")
    ours = [f"{key}={value}" for key, value in labels.items()]

    def page(**query):
        body = idle.http.get("/v1/jobs", params={"label": ours} | query).json()
        return [job["id"] for job in body["items"]], body["next_cursor"]

    first, cursor = page(limit=3)
    assert first == ids[:1:-1]
    assert page(limit=3, cursor=cursor) == (ids[1::-1], None)
    assert page(status="cancelled") == ([ids[1]], None)
    assert page(label=[*ours, "run=3"]) == ([ids[3]], None)


@pytest.mark.parametrize("query", ["status=done", "cursor=abc", "label=team", "limit=0"])
def test_a_bad_query_is_a_problem(idle, query):
    assert_problem(idle.http.get(f"/v1/jobs?{query}"), 422, "invalid_request", query.partition("=")[0])


def test_retries_with_one_key_make_one_job_and_store_one_upload(idle):
    headers, before = {"Idempotency-Key": uuid.uuid4().hex}, idle.stored_files()

    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda _: idle.submit(b"model", headers=headers), range(6)))

    assert len({job["id"] for job in jobs}) == 1
    assert_problem(idle.post("/v1/jobs", b"another model", headers=headers), 409, "conflict", jobs[0]["id"])
    assert_problem(idle.post("/v1/jobs", b"model", {"opset": 13}, headers=headers), 409, "conflict")
    assert len(idle.stored_files() - before) == 1


def test_without_a_worker_the_service_is_alive_but_not_ready(idle):
    assert idle.answers("/healthz")
    assert_problem(idle.http.get("/readyz"), 503, "busy", "worker")
    assert idle.http.get("/v1/capabilities").json()["workers"] == []
    assert idle.job(idle.submit(b"x"), wait=0.2)["status"] == "queued"


def test_unknown_things_are_problems(idle):
    assert_problem(idle.http.get("/v1/jobs/nope"), 404, "not_found")
    assert_problem(idle.http.delete("/v1/jobs/nope"), 404, "not_found")
    assert_problem(idle.http.post("/v1/jobs/nope/cancel"), 404, "not_found")
    assert_problem(idle.http.get("/v2/jobs"), 404, "not_found")
    assert_problem(idle.http.get("/v1/convert"), 405, "invalid_request")


def test_capabilities_name_the_formats_limits_and_workers(service):
    capabilities = service.http.get("/v1/capabilities").json()

    assert {"keras", "tf_checkpoint", "onnx"} <= set(capabilities["formats"])
    assert capabilities["limits"]["max_files"] == 20
    assert capabilities["versions"]["tensorflow"].startswith("2.")
    assert [worker["concurrency"] for worker in capabilities["workers"]] == [1]


def test_cancelling_kills_the_conversion_and_frees_the_worker(any_service):
    job = any_service.submit(onnx_models.endless())
    eventually(lambda: any_service.job(job)["stage"] == "validate")
    child = conversion_process_of(any_service.process)

    assert any_service.http.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "cancelled"

    eventually(lambda: not is_alive(child), seconds=20)
    done = any_service.ended(any_service.submit(onnx_models.doubling()))
    assert (done["status"], any_service.job(job)["status"]) == ("succeeded", "cancelled")
    assert_problem(any_service.http.post(f"/v1/jobs/{done['id']}/cancel"), 409, "conflict")


def test_deleting_removes_the_job_and_its_files_even_while_it_runs(service):
    before = service.stored_files()
    done, busy = service.ended(service.submit(onnx_models.doubling())), service.submit(onnx_models.endless())
    eventually(lambda: service.job(busy)["stage"] == "validate")

    assert [service.http.delete(f"/v1/jobs/{job['id']}").status_code for job in (done, busy)] == [204, 204]

    assert_problem(service.http.get(done["artifacts"][0]["url"]), 404, "not_found")
    eventually(lambda: not any(service.data.glob("work/*/*/upload/*")), seconds=20)
    assert service.stored_files() == before


def test_a_download_can_be_resumed_and_revalidated(service):
    artifact = service.ended(service.submit(onnx_models.doubling()))["artifacts"][0]
    whole, size = service.http.get(artifact["url"]), artifact["size"]

    def get(**headers):
        return service.http.get(
            artifact["url"], headers={key.replace("_", "-"): value for key, value in headers.items()}
        )

    assert whole.headers["etag"] == f'"{artifact["sha256"]}"'
    assert get(if_none_match=whole.headers["etag"]).status_code == 304
    middle = get(range="bytes=2-9")
    assert (middle.status_code, middle.headers["content-range"]) == (206, f"bytes 2-9/{size}")
    assert middle.content == whole.content[2:10]
    assert get(range="bytes=10-").content == whole.content[10:]
    assert get(range="bytes=-4").content == whole.content[-4:]
    assert get(range="bytes=2-9", if_range='"stale"').content == whole.content
    assert_problem(get(range=f"bytes={size}-"), 416, "invalid_request")
    assert service.http.head(artifact["url"]).headers["content-length"] == str(size)


def test_a_key_is_needed_and_sees_only_its_own_jobs(tmp_path):
    first, second = ({"Authorization": f"Bearer {key}"} for key in ("first-key", "second-key"))
    with start_service(tmp_path, "api", api_keys="first-key, second-key") as locked:
        assert_problem(locked.post("/v1/jobs", b"x"), 401, "unauthorized")
        assert_problem(locked.post("/v1/jobs", b"x", headers={"Authorization": "Bearer guess"}), 401, "unauthorized")
        assert not locked.stored_files()

        route = f"/v1/jobs/{locked.submit(b'x', headers=first)['id']}"

        for method, path in (
            ("GET", route),
            ("DELETE", route),
            ("POST", f"{route}/cancel"),
            ("POST", f"{route}/rerun"),
        ):
            assert_problem(locked.http.request(method, path, headers=second), 404, "not_found")
        assert locked.http.get("/v1/jobs", headers=second).json()["items"] == []
        assert locked.http.get(route, headers=first).json()["status"] == "queued"
