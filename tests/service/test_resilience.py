"""No accepted job is lost."""

import contextlib
import hashlib
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelkiln.service.broker import Dispatcher
from modelkiln.service.settings import Settings
from tests import onnx_models
from tests.service import harness
from tests.service.harness import conversion_process_of, eventually, is_alive, start_service, start_worker


def test_a_model_that_kills_its_process_every_time_fails_after_three_tries_with_the_reason(service):
    job = service.submit(onnx_models.endless())
    for _ in range(3):
        service.reaches(job, "validate")
        os.kill(pid := conversion_process_of(service.process), signal.SIGSEGV)
        eventually(lambda: not is_alive(pid) and service.job(job)["stage"] != "validate")

    error = service.ended(job)["error"]
    assert error["code"] == "needs_options"
    assert all(words in error["message"] for words in ("validate stage", "Segmentation", "3 times"))
    assert service.ended(service.submit(onnx_models.doubling(5)))["status"] == "succeeded"


def test_a_message_that_arrives_twice_makes_one_attempt(service):
    job = service.submit(onnx_models.doubling(6))
    for _ in range(3):
        assert Dispatcher(Settings(data_dir=service.data)).send(job["id"])
    service.ended(job), service.ended(service.submit(onnx_models.doubling(7)))
    assert [path.name for path in (service.data / "files/jobs" / job["id"]).iterdir()] == ["1"]


def test_concurrent_retries_with_one_idempotency_key_make_one_job(service):
    def submit(_):
        return service.submit(onnx_models.doubling(8), {"labels": {"race": "yes"}}, headers={"Idempotency-Key": "race"})

    before = set((service.data / "files/uploads").glob("*"))
    with ThreadPoolExecutor(8) as threads:
        assert len({job["id"] for job in threads.map(submit, range(8))}) == 1
    assert len(set((service.data / "files/uploads").glob("*")) - before) == 1


def test_killing_the_whole_service_loses_nothing_and_leaves_no_work_folder(tmp_path):
    with start_service(tmp_path, lease_seconds=2) as doomed:
        busy, waiting = doomed.submit(onnx_models.endless()), doomed.submit(onnx_models.doubling())
        doomed.reaches(busy, "validate")
        assert doomed.job(waiting)["queue_position"] == 1
        processes, (abandoned,) = harness.descendants(doomed.process.pid), (doomed.data / "work").iterdir()
    eventually(lambda: not any(map(is_alive, processes)))

    with start_service(tmp_path, lease_seconds=2, trial_seconds=0.1) as service:
        assert (service.ended(busy)["error"]["code"], service.ended(waiting)["status"]) == (
            "needs_options",
            "succeeded",
        )
        eventually(lambda: not abandoned.exists())


def test_a_worker_that_wakes_after_losing_its_lease_changes_nothing(tmp_path):
    with start_service(tmp_path, "api") as api, start_worker(tmp_path, api.data, lease_seconds=2) as frozen:
        job = api.submit(onnx_models.endless())
        api.reaches(job, "validate")
        child = conversion_process_of(frozen)
        eventually(lambda: freeze_outside_a_transaction(frozen, api.data / "jobs.db"))
        with start_worker(tmp_path, api.data, lease_seconds=2, trial_seconds=0.1):
            ended = api.ended(job)

        frozen.send_signal(signal.SIGCONT)

        eventually(lambda: not is_alive(child))
        assert api.job(job) == ended
        assert all(
            hashlib.sha256(api.download(job, file["name"])).hexdigest() == file["sha256"] for file in ended["artifacts"]
        )


def freeze_outside_a_transaction(process, database):
    """A process that is stopped while it writes would hold SQLite's one lock."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    with contextlib.closing(sqlite3.connect(database, timeout=1)) as connection:
        try:
            return connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            process.send_signal(signal.SIGCONT)


@pytest.fixture
def small_disk(mount_disk):
    return mount_disk(megabytes=4)


def test_a_full_disk_refuses_new_jobs_and_keeps_the_accepted_ones(tmp_path, small_disk):
    settings = {"storage_url": small_disk.as_uri(), "lease_seconds": 2, "max_attempts": 20}
    with start_service(tmp_path, "api", **settings) as api:
        job = api.submit(onnx_models.doubling())
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**23))
        refused = api.post("/v1/jobs", onnx_models.doubling(3))
        harness.assert_problem(refused, 503, "busy", "full")

        with (tmp_path / "log").open("w") as log, start_worker(tmp_path, api.data, output=log, **settings):
            eventually(lambda: "will be tried again" in (tmp_path / "log").read_text())
            assert api.job(job)["artifacts"] == []
            (small_disk / "filler").unlink()
            assert api.ended(job)["status"] == "succeeded"
        assert len(list((small_disk / "uploads").iterdir())) == 1
