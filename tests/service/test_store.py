import json
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

import modelkiln.service
from modelkiln.contract.options import Options
from modelkiln.contract.steps import Outcome
from modelkiln.service.database import open_database
from modelkiln.service.jobs import JobStore
from modelkiln.service.leases import Leases
from modelkiln.service.settings import Settings
from modelkiln.service.tables import Base, UploadRow
from tests.service.harness import start_service


@pytest.fixture
def engine(tmp_path):
    return open_database(Settings(data_dir=tmp_path))


@pytest.fixture
def jobs(engine):
    return JobStore(engine, resend_seconds=0)


@pytest.fixture
def job(jobs):
    return jobs.add("me", "convert", UploadRow(id="u", files=[]), Options(), None)


def test_the_migrations_make_the_schema_that_the_code_uses(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_message_that_arrives_twice_is_claimed_once(engine, job):
    leases = Leases(engine, seconds=60, max_attempts=3)
    assert leases.claim(job.id).attempt == 1
    assert leases.claim(job.id) is None


def test_a_worker_that_lost_its_lease_can_write_nothing(engine, jobs, job):
    leases = Leases(engine, seconds=-1, max_attempts=3)
    stale = leases.claim(job.id)
    leases.requeue_expired()
    assert leases.take_overdue() == [job.id]
    fresh = leases.claim(job.id)

    assert not leases.heartbeat(stale, "export")
    assert not leases.finish(stale, Outcome(), [])
    assert leases.finish(fresh, Outcome(), [])
    assert (jobs.get("me", job.id).status, fresh.attempt) == ("succeeded", 2)


def test_a_job_that_keeps_losing_its_worker_fails_but_an_orderly_release_does_not_count(engine, jobs, job):
    leases = Leases(engine, seconds=-1, max_attempts=2)
    statuses = []
    leases.release(leases.claim(job.id))
    for _ in range(2):
        leases.claim(job.id)
        leases.requeue_expired()
        statuses.append(jobs.get("me", job.id).status)

    assert statuses == ["queued", "failed"]
    assert "2 attempts" in jobs.get("me", job.id).error["message"]


def test_a_busy_sweep_resends_only_the_oldest_job_and_that_only_once_a_lease(engine, jobs, job):
    later = jobs.add("me", "convert", UploadRow(id="v", files=[]), Options(), None)
    leases = Leases(engine, seconds=60, max_attempts=3)
    assert [leases.take_overdue(limit) for limit in (1, 1, None)] == [[job.id], [], [later.id]]


def as_far_as(stored, shown):
    """What is shown, without the keys that later releases have added."""
    return {key: as_far_as(value, shown[key]) for key, value in stored.items()} if isinstance(stored, dict) else shown


def test_a_data_folder_of_the_first_format_opens_whole(tmp_path):
    stored = json.loads((Path(__file__).parent / "format_0001.json").read_text())
    data = tmp_path / "data"
    for key, text in stored["files"].items():
        (data / "files" / key).parent.mkdir(parents=True, exist_ok=True)
        (data / "files" / key).write_text(text)
    with create_engine(f"sqlite:///{data}/jobs.db").begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(modelkiln.service.__file__).with_name("migrations")))
        command.upgrade(config, "0001")
        for table, row in stored["rows"].items():
            values = tuple(json.dumps(value) if isinstance(value, dict | list) else value for value in row.values())
            connection.exec_driver_sql(
                f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", values
            )

    with start_service(tmp_path, "api") as api:
        (job,) = api.http.get("/v1/jobs", params={"label": "team=vision"}).json()["items"]
        row = stored["rows"]["jobs"]
        assert (job["id"], job["options"], job["created_at"]) == (row["id"], row["options"], "2026-12-25T10:00:00Z")
        assert as_far_as(row["report"], job["report"]) == row["report"]
        assert api.http.get(job["artifacts"][0]["url"]).text == "the log\n"
