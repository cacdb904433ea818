"""One caller never harms the others: turns, the queue's limit, stalled uploads and options that are costly to read."""

import contextlib
import json
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from modelkiln.contract.memory import default_job_memory
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Outcome
from modelkiln.service.database import open_database
from modelkiln.service.jobs import JobStore, QueueFull, QueueLimits, as_job
from modelkiln.service.leases import Leases, Result
from modelkiln.service.queues import CPU
from modelkiln.service.settings import Settings
from modelkiln.service.tables import UploadRow
from tests import onnx_models
from tests.service.harness import assert_problem, eventually, start_service, start_worker

GIBIBYTE = 2**30


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    engine = open_database(Settings(data_dir=tmp_path, database_url=url))
    yield engine
    engine.dispose()


def add(jobs, name, **options):
    """The name's first letter is the owner, and a question mark makes it an inspection."""
    step, upload = "inspect" if "?" in name else "convert", UploadRow(id=name, files=[])
    return jobs.add(jobs.draft(name[0], step, upload, Options(**options), None))


def order_of_starts(engine, names, then=()):
    """The jobs in `then` come once the first has started. Each job's message is answered in the order sent."""
    jobs, leases = JobStore(engine, 60), Leases(engine, 60)
    added, started = {add(jobs, name).id: name for name in names}, []
    for number in range(len(names) + len(then)):
        lease = leases.claim_next(list(added)[number], CPU)
        added |= {add(jobs, name).id: name for name in then if not number}
        leases.finish(lease, Result(Outcome(), []))
        started.append(added[lease.job_id])
    return " ".join(started)


def test_keys_take_turns_and_an_inspection_goes_first(engine):
    started = order_of_starts(engine, ["a1", "a2", "a3", "a4"], then=["b1", "b2", "a?", "c1", "c?"])
    assert started == "a1 c? a? b1 c1 a2 b2 a3 a4"


@pytest.mark.parametrize("conversion", ["a1", "b1"])
def test_a_flood_of_inspections_does_not_keep_a_conversion_waiting(engine, conversion):
    starts = order_of_starts(engine, [*(f"a?{number}" for number in range(20)), conversion])
    assert starts.split().index(conversion) == 8


def test_a_free_worker_goes_to_the_key_that_has_none_and_positions_say_so(engine):
    jobs, leases = JobStore(engine, 60), Leases(engine, 60)
    burst = [add(jobs, f"a{number}") for number in range(4)]
    leases.claim_next(burst[0].id, CPU)
    other = add(jobs, "b")
    assert jobs.positions([burst[1], other]) == {other.id: 1, burst[1].id: 2}
    assert leases.claim_next(burst[1].id, CPU).job_id == other.id


def test_another_jobs_message_does_not_cut_short_the_pause_before_a_retry(engine):
    jobs, leases = JobStore(engine, 60), Leases(engine, 60)
    unlucky, later = add(jobs, "a1"), add(jobs, "a2")
    leases.release(leases.claim_next(unlucky.id, CPU), as_lost=True, after_seconds=60)
    claims = [leases.claim_next(each.id, CPU) for each in (later, later, unlucky)]
    assert [lease and lease.job_id for lease in claims] == [later.id, None, unlucky.id]


def test_requests_at_the_same_moment_cannot_pass_the_queues_limits(engine):
    jobs = JobStore(engine, 60, QueueLimits(in_all=5, of_one_key=4))

    def is_accepted(name):
        with contextlib.suppress(QueueFull):
            return bool(add(jobs, name))
        return False

    with ThreadPoolExecutor(12) as threads:
        accepted = [sum(threads.map(is_accepted, (f"{key}{number}" for number in range(24)))) for key in "ab"]
    assert accepted == [4, 1]


@pytest.mark.parametrize("stored", ['"\\ud800 and \\ud83d\\ude00"', "[" * 250 + "]" * 250])
def test_options_that_an_earlier_release_stored_and_could_not_show_are_opened(engine, stored):
    jobs = JobStore(engine, 60)
    job, options = add(jobs, "a"), f'{{"constants": {{"c": {stored}}}}}'
    with engine.begin() as connection:
        connection.execute(text("UPDATE jobs SET options = :options"), {"options": options})

    shown = json.loads(as_job(jobs.get("a", job.id), "", None).model_dump_json())

    assert shown["options"]["constants"]["c"] == ("? and 😀" if "and" in stored else json.loads(stored))
    assert Leases(engine, 60).claim(job.id, [CPU]).options.constants.keys() == {"c"}


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ('{"constants": {"c": "\\ud800"}}', "surrogate"),
        ('{"constants": {"\\udc00": 1}}', "surrogate"),
        ('{"constants": {"c": [NaN]}}', "not finite"),
        ('{"constants": {"c": ' + "[" * 200 + "]" * 200 + "}}", "16 levels"),
        (json.dumps({"outputs": "," * 200_000}), "10,000 values"),
        (json.dumps({"outputs": "a" * 200_000}), "65,536 characters"),
        (json.dumps({"inputs": [{"name": "x", "shape": [0] * 200_000}]}), "10,000 values"),
        (json.dumps({"triton": {"labels": [[]] * 200_000}}), "options.triton.labels.0"),
        (json.dumps({"k" * 60_000: 1}), "there is no key"),
    ],
    ids=lambda value: value[:30],
)
def test_options_that_are_costly_or_unreadable_are_refused_briefly(service, options, mention):
    answer = service.http.post("/v1/jobs", files={"files": onnx_models.doubling()}, data={"options": options})
    assert_problem(answer, 422, "invalid_options", mention)
    assert len(answer.content) < 3000
    assert service.http.get("/v1/jobs").status_code == 200


def test_no_answer_of_the_api_may_be_stored_and_a_download_keeps_its_true_name(service):
    job = service.ended(service.submit({"größe; 模型.onnx": onnx_models.doubling()}))
    routes = ["", f"/{job['id']}", f"/{job['id']}/events", "/nothing", f"/{job['id']}/files/größe; 模型.onnx"]
    answers = [service.http.get(f"/v1/jobs{route}") for route in routes]
    assert {answer.headers["cache-control"] for answer in answers} == {"no-store"}
    assert answers[-1].headers["content-disposition"] == (
        "attachment; filename=\"gr__e_ __.onnx\"; filename*=UTF-8''gr%C3%B6%C3%9Fe%3B%20%E6%A8%A1%E5%9E%8B.onnx"
    )


def test_another_keys_job_and_an_inspection_start_before_the_rest_of_a_burst(tmp_path):
    with start_service(tmp_path, "api", api_keys="burst,other") as api:
        api.http.headers["Authorization"] = "Bearer burst"
        burst = [api.submit(onnx_models.doubling(factor)) for factor in range(3, 9)]
        other = api.submit(onnx_models.doubling(), headers={"Authorization": "Bearer other"})
        with ThreadPoolExecutor(1) as thread:
            inspecting = thread.submit(api.post, "/v1/inspect", onnx_models.doubling())
            eventually(lambda: len(api.http.get("/v1/jobs").json()["items"]) > len(burst))
            with start_worker(tmp_path, api.data):
                inspection = api.http.get(inspecting.result().headers["location"]).json()
                starts = [api.ended(job)["started_at"] for job in burst]
        api.http.headers["Authorization"] = "Bearer other"
        assert inspection["started_at"] < api.ended(other)["started_at"] < min(starts)


@contextlib.contextmanager
def stalled_upload(api, megabytes):
    head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="m.onnx"\r\n\r\n'
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=60) as connection:
        connection.sendall(
            b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\n"
            b"Content-Length: 99000000\r\n\r\n" + head + bytes(megabytes * 2**20)
        )
        yield connection


def resident_megabytes(process):
    with open(f"/proc/{process.pid}/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) / 256


def test_stalled_uploads_hold_little_memory_and_only_so_many_are_taken(tmp_path):
    with start_service(tmp_path, "api", max_open_uploads=30) as api, contextlib.ExitStack() as stack:
        api.submit(bytes(7 * 2**20))
        before = resident_megabytes(api.process)
        for _ in range(30):
            stack.enter_context(stalled_upload(api, 7))
        eventually(lambda: sum(path.stat().st_size > 6 * 2**20 for path in api.stored_files()) == 31)
        assert resident_megabytes(api.process) - before < 2.5 * 30
        assert_problem(api.post("/v1/jobs", onnx_models.doubling()), 429, "busy", "30 requests")
        stack.close()
        eventually(lambda: api.post("/v1/jobs", onnx_models.doubling()).status_code == 202)


@pytest.mark.parametrize(
    ("setting", "mention"), [("upload_stall_seconds", b"arrived"), ("upload_seconds", b"too long")]
)
def test_an_upload_that_stalls_or_is_overdue_is_ended_and_leaves_no_file(tmp_path, setting, mention):
    with start_service(tmp_path, "api", **{setting: 1.5}) as api, stalled_upload(api, 2) as connection:
        eventually(api.stored_files)
        with contextlib.closing(sqlite3.connect(api.data / "jobs.db")) as database, database:
            database.execute("DELETE FROM garbage")  # As a worker does with an overdue one.
        answer = b""
        while b"hint" not in answer:
            answer += connection.recv(4096)
        assert (answer.split()[1], mention in answer) == (b"413", True)
        assert api.stored_files() == set()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 8 * GIBIBYTE}),
        ("0::/pod/worker", {"pod/worker/memory.max": "max", "pod/memory.max": 8 * GIBIBYTE}),
        ("5:cpu:/x\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 8 * GIBIBYTE}),
    ],
)
def test_jobs_share_three_quarters_of_the_containers_memory(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 64 * GIBIBYTE // 4096, "SC_PAGE_SIZE": 4096}.get)
    assert default_job_memory(3, tmp_path) == 16 * GIBIBYTE
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert default_job_memory(3, tmp_path) == 2 * GIBIBYTE


def test_the_default_memory_limit_follows_the_concurrency_and_a_set_one_does_not():
    one, two = (Settings(concurrency=count).step_limits().job_memory_bytes for count in (1, 2))
    assert two == one // 2
    assert Settings(concurrency=2, job_memory_bytes=GIBIBYTE).step_limits().job_memory_bytes == GIBIBYTE
