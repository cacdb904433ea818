import base64
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

import modelkiln.service
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Outcome
from modelkiln.service import counters
from modelkiln.service.database import open_database
from modelkiln.service.disk import Disk
from modelkiln.service.jobs import JobStore
from modelkiln.service.leases import Leases, Result
from modelkiln.service.queues import CPU
from modelkiln.service.removal import Remover
from modelkiln.service.settings import Settings
from modelkiln.service.storage import Storage
from modelkiln.service.sweep import Sweep
from modelkiln.service.tables import Base, UploadRow
from tests.service.harness import start_service, start_worker


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path, database_url=url)


@pytest.fixture
def engine(settings):
    engine = open_database(settings)
    yield engine
    engine.dispose()


@pytest.fixture
def jobs(engine):
    return JobStore(engine, resend_seconds=0)


def add(jobs, upload_id, **options):
    return jobs.add(jobs.draft("me", "convert", UploadRow(id=upload_id, files=[]), Options(**options), None))


@pytest.fixture
def job(jobs):
    return add(jobs, "u")


DONE = Result(Outcome(), [{"name": "job.log", "key": "k", "size": 0, "sha256": ""}])


def test_the_migrations_make_the_schema_that_the_code_uses(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_message_that_arrives_many_times_at_once_is_claimed_once(engine, job):
    leases = Leases(engine, seconds=60)
    with ThreadPoolExecutor(8) as threads:
        claims = list(threads.map(lambda _: leases.claim(job.id, [CPU]), range(8)))
    assert [lease.attempt for lease in claims if lease] == [1]


def test_a_worker_that_lost_its_lease_can_write_nothing(engine, jobs, job):
    leases, sweep = Leases(engine, seconds=-1), Sweep(engine, 60, max_attempts=3)
    stale = leases.claim(job.id, [CPU])
    sweep.requeue_expired()
    assert sweep.take_overdue(CPU) == [job.id]
    fresh = leases.claim(job.id, [CPU])

    assert not leases.heartbeat(stale, "export", events=[("log", {})])
    assert not leases.finish(stale, Result(Outcome(), []))
    assert leases.finish(fresh, DONE)
    assert (jobs.get("me", job.id).status, fresh.attempt, jobs.events(job, 0)) == ("succeeded", 2, [])


def test_a_result_that_is_written_twice_counts_once_and_keeps_its_files(engine, job):
    leases = Leases(engine, seconds=60)
    lease = leases.claim(job.id, [CPU])
    assert [leases.finish(lease, DONE), leases.finish(lease, DONE)] == [True, True]
    assert counters.totals(engine)[counters.OUTCOMES] == {"succeeded ": 1}


def test_a_late_message_cannot_take_a_job_that_has_moved_on_to_its_engine(engine, job):
    leases = Leases(engine, seconds=60)
    assert leases.hand_over(leases.claim(job.id, [CPU]), DONE, "gpu-l4")
    assert leases.claim(job.id, [CPU, "gpu", "gpu-l40"]) is None
    lease = leases.claim(job.id, ["gpu", "gpu-l4"])
    assert (lease.step, lease.artifacts) == ("engine", DONE.artifacts)


def test_a_job_that_keeps_losing_its_worker_fails_but_an_orderly_release_does_not_count(engine, jobs, job):
    leases, sweep = Leases(engine, seconds=-1), Sweep(engine, 60, max_attempts=2)
    statuses = []
    leases.release(leases.claim(job.id, [CPU]))
    for _ in range(2):
        leases.claim(job.id, [CPU])
        sweep.requeue_expired()
        statuses.append(jobs.get("me", job.id).status)

    assert statuses == ["queued", "failed"]
    assert "2 attempts" in jobs.get("me", job.id).error["message"]


def test_a_busy_sweep_resends_only_the_oldest_job_and_that_only_once_a_lease(engine, jobs, job):
    later, sweep = add(jobs, "v"), Sweep(engine, 60, max_attempts=3)
    assert [sweep.take_overdue(CPU, limit) for limit in (1, 1, None)] == [[job.id], [], [later.id]]


def test_labels_and_positions(jobs):
    first, second, third = (add(jobs, str(n), labels={"team": "a", "run": str(n % 2)}) for n in range(3))
    jobs.cancel("me", first.id)

    found = jobs.newest("me", status=None, labels=[("team", "a"), ("run", "0")], before=10**17, limit=9)

    assert [job.id for job in found] == [third.id, first.id]
    assert jobs.positions([second, third]) == {second.id: 1, third.id: 2}


def test_files_that_no_job_took_in_time_are_deleted_and_cannot_be_taken_later(engine, settings, jobs, tmp_path):
    storage = Storage(settings)
    remover = Remover(engine, storage, Disk(None, None, None), lease_seconds=1)
    for name, seconds in (("late", -1), ("on-its-way", 60)):
        remover.expect(f"uploads/{name}", seconds)
        storage.writer(f"uploads/{name}/0", "m").finish()
    (tmp_path / "files/uploads/late/1#1").write_text("what a killed write leaves")

    with pytest.raises(ModelkilnError, match="too long"):
        jobs.add(jobs.draft("me", "convert", UploadRow(id="late", files=[]), Options(), None), ["uploads/late"])
    remover.collect_garbage()

    assert [path.name for path in (tmp_path / "files/uploads").iterdir()] == ["on-its-way"]


def as_far_as(stored, shown):
    """What is shown, without the keys that later releases have added."""
    if isinstance(stored, list):
        return [as_far_as(*pair) for pair in zip(stored, shown, strict=True)]
    return {key: as_far_as(value, shown[key]) for key, value in stored.items()} if isinstance(stored, dict) else shown


class StoredFormat:
    """A data folder as a release wrote it, read from its `format_*.json`."""

    def __init__(self, path):
        self.name, self._stored = path.stem, json.loads(path.read_text(encoding="utf-8"))
        self.files = {
            key: content.encode() if isinstance(content, str) else base64.b64decode(content["base64"])
            for key, content in self._stored["files"].items()
        }

    def rows(self, table, **wanted):
        rows = self._stored["rows"].get(table, [])
        return [row for row in ([rows] if isinstance(rows, dict) else rows) if wanted.items() <= row.items()]

    def restore(self, data):
        messages = {name: json.dumps(message).encode() for name, message in self._stored.get("messages", {}).items()}
        for folder, files in (("files", self.files), ("broker/messages", messages)):
            for name, content in files.items():
                (data / folder / name).parent.mkdir(parents=True, exist_ok=True)
                (data / folder / name).write_bytes(content)
        engine = create_engine(f"sqlite:///{data}/jobs.db")
        with engine.begin() as connection:
            self._create_tables(connection)
            for table in self._stored["rows"]:
                for row in self.rows(table):
                    values = (json.dumps(value) if isinstance(value, dict | list) else value for value in row.values())
                    connection.exec_driver_sql(
                        f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", tuple(values)
                    )
        engine.dispose()

    def _create_tables(self, connection):
        """The release's own statements are preferred, since they also catch an edit to one of its migrations."""
        for statement in self._stored.get("schema", []):
            connection.exec_driver_sql(statement)
        if "schema" not in self._stored:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(modelkiln.service.__file__).with_name("migrations")))
            command.upgrade(config, self.name.removeprefix("format_"))


FORMATS = [StoredFormat(path) for path in sorted(Path(__file__).parent.glob("format_*.json"))]


def document(row, column):
    """A JSON column's value. SQLAlchemy stores None there as the text `null`."""
    return None if row.get(column) == "null" else row.get(column)


def assert_shown_as_stored(job, row):
    assert (job["id"], job["status"], job["options"]) == (row["id"], row["status"], row["options"])
    assert job["cached"] == bool(row.get("cached"))
    for column in ("created_at", "started_at", "finished_at"):
        stored_time = row[column] and datetime.fromisoformat(row[column]).replace(tzinfo=UTC)
        assert (job[column] and datetime.fromisoformat(job[column])) == stored_time
    for column in ("report", "inspection", "error"):
        assert as_far_as(document(row, column), job[column]) == document(row, column)


def assert_files_are_served(api, stored, row):
    artifacts = api.job(row)["artifacts"]
    assert [artifact["name"] for artifact in artifacts] == [file["name"] for file in row["artifacts"]]
    for artifact, file in zip(artifacts, row["artifacts"], strict=True):
        content = api.http.get(artifact["url"]).content
        assert content == stored.files[file["key"]]
        assert (artifact["size"], artifact["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    (upload,) = stored.rows("uploads", id=row["upload_id"])
    for file in upload["files"]:
        assert api.http.get(f"/v1/jobs/{row['id']}/files/{file['name']}").content == stored.files[file["key"]]


def assert_events_are_replayed(api, stored, row):
    lines = api.http.get(f"/v1/jobs/{row['id']}/events").text.splitlines()
    sent = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    events = sorted(stored.rows("events", job_number=row["number"]), key=lambda event: event["number"])
    assert sent == [*(event["data"] for event in events), {"status": row["status"]}]


@pytest.mark.parametrize("stored", FORMATS, ids=lambda stored: stored.name)
def test_a_data_folder_of_an_earlier_release_opens_whole(tmp_path, stored):
    stored.restore(tmp_path / "data")
    rows = sorted(stored.rows("jobs"), key=lambda row: -row["number"])

    with start_service(tmp_path, "api") as api:
        for job, row in zip(api.http.get("/v1/jobs").json()["items"], rows, strict=True):
            assert_shown_as_stored(job, row)
            assert_files_are_served(api, stored, row)
            if row["status"] != "queued":
                assert_events_are_replayed(api, stored, row)
        for key, value in {(label["key"], label["value"]) for label in stored.rows("labels")}:
            found = api.http.get("/v1/jobs", params={"label": f"{key}={value}"}).json()["items"]
            labelled = [row["id"] for row in rows if row["options"]["labels"].get(key) == value]
            assert [job["id"] for job in found] == labelled != []
        for row in rows:
            (upload,) = stored.rows("uploads", id=row["upload_id"])
            found = api.http.get("/v1/jobs", params={"search": upload["files"][0]["name"]}).json()["items"]
            assert row["id"] in [job["id"] for job in found]


@pytest.mark.parametrize(
    "stored", [stored for stored in FORMATS if stored.rows("jobs", status="queued")], ids=lambda stored: stored.name
)
def test_a_job_that_an_earlier_release_queued_runs(tmp_path, stored):
    stored.restore(tmp_path / "data")
    (row,) = stored.rows("jobs", status="queued")
    (upload,) = stored.rows("uploads", id=row["upload_id"])

    with start_service(tmp_path, "api") as api, start_worker(tmp_path, api.data):
        job = api.ended(row)
        assert job["status"] == "succeeded", job["error"]
        models = (api.download(job, "model.onnx"), stored.files[upload["files"][0]["key"]])

    assert (job["report"]["opset"], job["report"]["validation"]["inputs"]) == (row["options"]["opset"], "samples")
    feed = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
    np.testing.assert_array_equal(*(onnxruntime.InferenceSession(model).run(None, feed) for model in models))


def test_an_idempotency_key_of_an_earlier_release_still_finds_its_job(tmp_path):
    stored = StoredFormat(Path(__file__).with_name("format_0002.json"))
    stored.restore(tmp_path / "data")
    (row,) = stored.rows("jobs", idempotency_key="first")
    (upload,) = stored.rows("uploads", id=row["upload_id"])
    files = {file["name"]: stored.files[file["key"]] for file in upload["files"]}

    with start_service(tmp_path, "api") as api:
        assert api.submit(files, row["options"], headers={"Idempotency-Key": "first"})["id"] == row["id"]
