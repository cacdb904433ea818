"""The operator can always recover: from a full disk, from a stop, and from a broker that is not who it says it is."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from modelkiln.service.broker import Dispatcher
from modelkiln.service.settings import Settings
from tests import onnx_models
from tests.service import harness
from tests.service.harness import MODELKILN, assert_problem, eventually, running, start_service, start_worker
from tests.service.test_sharing import stalled_upload


@pytest.fixture
def disk(mount_disk):
    return mount_disk(megabytes=24)


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_uploads_are_refused_before_the_disk_is_full_and_taken_again_after_a_deletion(disk):
    with start_service(disk, "api") as api:
        answers = [api.post("/v1/jobs", os.urandom(2**21)) for _ in range(12)]
        assert_problem(answers[-1], 503, "busy", "too full")
        assert shutil.disk_usage(disk).free > 2**21
        api.http.delete(answers[0].headers["location"]).raise_for_status()
        assert api.post("/v1/jobs", os.urandom(2**20)).status_code == 202


def test_an_upload_of_no_stated_length_stops_at_the_reserve(disk):
    head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="m.onnx"\r\n\r\n'
    with start_service(disk, "api") as api:
        body, headers = [head, *[bytes(2**20)] * 22], {"Content-Type": "multipart/form-data; boundary=x"}
        assert_problem(api.http.post("/v1/jobs", content=iter(body), headers=headers), 503, "busy", "too full")
        assert api.stored_files() == set()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_on_a_disk_that_something_else_has_filled_jobs_can_be_deleted_even_after_a_restart(request, disk, database):
    settings = {"database_url": request.getfixturevalue("postgres").new_database()} if database != "sqlite" else {}
    with start_service(disk, "api", **settings) as api:
        jobs = [api.submit(os.urandom(size)) for size in (10, 2**20, 2**20)]
        for job in jobs[:2]:
            fill(disk)
            assert api.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
        assert len(api.stored_files()) == 1
        (disk / "filler").unlink()
        api.submit(b"This brings the ballast back.")
        api.process.terminate()
        api.process.wait()
    fill(disk)
    with start_service(disk, "api", **settings) as api:
        assert api.http.delete(f"/v1/jobs/{jobs[2]['id']}").status_code == 204
        assert len(api.http.get("/v1/jobs").json()["items"]) == 1


def test_retention_frees_a_full_disk(disk):
    with start_service(disk, "api") as api, start_worker(disk, api.data, lease_seconds=2, retention_seconds=3):
        api.ended(api.submit(b"no model" * 2**17))
        fill(disk)
        eventually(lambda: not api.http.get("/v1/jobs").json()["items"] and not api.stored_files())


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_a_command_that_is_stopped_leaves_no_temporary_file_and_no_process(tmp_path, temporary):
    (tmp_path / "m.onnx").write_bytes(onnx_models.endless())
    with running(MODELKILN, "convert", "m.onnx", "-o", "out", cwd=tmp_path) as process:
        conversion = harness.conversion_process_of(process)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert list(temporary.iterdir()) == []
    eventually(lambda: not harness.is_alive(conversion))


def test_a_service_that_is_stopped_in_an_upload_and_a_job_leaves_no_temporary_file(tmp_path, temporary):
    with start_service(tmp_path, drain_seconds=0) as service:
        service.reaches(service.submit(onnx_models.endless()), "validate")
        kept = service.stored_files()
        with stalled_upload(service, 2):
            eventually(lambda: service.stored_files() > kept)
            service.process.terminate()
            service.process.wait(60)
    assert (list(temporary.iterdir()), list((service.data / "work").iterdir())) == ([], [])
    assert service.stored_files() == kept


@pytest.fixture
def redis_with_tls(tmp_path, find_program):
    """Its certificate is for `localhost`, and is its own authority."""
    making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out own.pem -subj /CN=own"
    command = [find_program("openssl"), *making.split(), "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    port, flags = harness.free_port(), "--port 0 --tls-cert-file own.pem --tls-key-file key.pem --tls-auth-clients no"
    with running(find_program("redis-server"), "--bind", "127.0.0.1", "--tls-port", port, *flags.split(), cwd=tmp_path):
        eventually(lambda: reaches(f"rediss://localhost:{port}?ssl_cert_reqs=none", tmp_path))
        yield port


def reaches(url, folder):
    with contextlib.suppress(Exception):
        Dispatcher(Settings(data_dir=folder, broker_url=url)).check()
        return True
    return False


def test_a_brokers_certificate_is_verified_and_a_private_authority_can_be_named(tmp_path, redis_with_tls):
    trusting = f":{redis_with_tls}/0?ssl_ca_certs={tmp_path}/own.pem"
    assert not reaches(f"rediss://localhost:{redis_with_tls}/0", tmp_path)
    assert not reaches(f"rediss://127.0.0.1{trusting}", tmp_path)
    with start_service(tmp_path, broker_url=f"rediss://localhost{trusting}", lease_seconds=600) as service:
        assert service.ended(service.submit(onnx_models.doubling()))["status"] == "succeeded"


# Python as it is on Windows, as far as our own code can tell: other signals, and no module or library of Linux's.
AS_ON_WINDOWS = """
import os, platform, signal, sys
import asyncio, httpx, typer, uuid
platform.system = lambda: "Windows"
for module, names in ((signal, "SIGKILL SIGHUP SIGALRM"), (os, "fork killpg setsid geteuid sysconf sched_getaffinity")):
    for name in names.split():
        delattr(module, name)
absent = "fcntl resource pwd termios py_landlock pyseccomp pynvml numpy onnx onnxruntime tensorflow h5py PIL"
sys.modules.update(dict.fromkeys(absent.split()))
from modelkiln.cli.main import app
app()
"""


def on_windows(*arguments, cwd):
    command, environment = [sys.executable, "-c", AS_ON_WINDOWS, *arguments], {"PYTHONIOENCODING": "cp1252"}
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, timeout=120)


def test_on_another_system_the_command_uses_a_service(service, tmp_path):
    (tmp_path / "m.onnx").write_bytes(onnx_models.doubling())
    for command in (["convert", "-o", "模型"], ["inspect"]):
        result = on_windows(*command, "m.onnx", "--server", str(service.http.base_url), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "模型" / "model.onnx").exists()


@pytest.mark.parametrize("command", ["convert m.onnx", "inspect m.onnx", "compare m.onnx n.onnx", "serve", "doctor"])
def test_on_another_system_what_needs_linux_says_so(tmp_path, command):
    for name in ("m.onnx", "n.onnx"):
        (tmp_path / name).write_bytes(onnx_models.doubling())
    result = on_windows(*command.split(), cwd=tmp_path)
    assert (result.returncode, b"needs Linux" in result.stderr, b"Traceback" in result.stderr) == (1, True, False)
