"""The Compose file and the images' commands, run as plain processes. `tests/images` builds the images."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from importlib.metadata import packages_distributions
from pathlib import Path

import httpx
import pytest

from tests import onnx_models
from tests.service import harness
from tests.service.harness import MODELKILN, eventually, running

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "p@ss/word", "MODELKILN_API_KEYS": "the-key"}


@pytest.fixture
def compose(find_program):
    def config(secrets):
        command = [
            find_program("docker-compose"),
            "--env-file",
            os.devnull,
            "--profile",
            "gpu",
            "config",
            "--format",
            "json",
        ]
        return subprocess.run(command, cwd=ROOT, env={"HOME": os.devnull, **secrets}, capture_output=True, text=True)

    return config


@pytest.mark.parametrize("secret", SECRETS)
def test_there_is_no_default_secret(compose, secret):
    result = compose(SECRETS | {secret: ""})
    assert (result.returncode != 0, secret in result.stderr) == (True, True)


def test_images_are_pinned_checked_and_do_not_run_as_root(compose):
    services = json.loads(compose(SECRETS).stdout)["services"]
    assert all(
        re.search(r":\d+\.\d+", each["image"]) and each["healthcheck"] for each in services.values() if "image" in each
    )
    assert services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    for text in ((ROOT / name).read_text() for name in ("Dockerfile", "Dockerfile.gpu")):
        assert re.search(r"^FROM python:\d+\.\d+\.\d+", text, re.MULTILINE)
        assert text.count("\nCMD ") == text.count("\nUSER 10001") == text.count("\nHEALTHCHECK ") > 0


def test_its_commands_and_settings_work_as_plain_processes(compose, postgres, find_program, tmp_path):
    services, port = json.loads(compose(SECRETS).stdout)["services"], harness.free_port()
    with contextlib.ExitStack() as stack:
        here = {
            "redis://redis:6379": stack.enter_context(
                harness.redis(find_program("redis-server"), tmp_path, harness.free_port())
            ),
            "postgresql://modelkiln@postgres:5432/modelkiln": postgres.new_database(),
            "file:///files": (tmp_path / "files").as_uri(),
            "modelkiln": MODELKILN,
            "0.0.0.0": "127.0.0.1",
            "8000": str(port),
        }

        def moved_here(text):
            return re.sub(f"^({'|'.join(map(re.escape, here))})", lambda match: here[match[0]], text)

        for name in ("api", "worker"):
            given = services[name]["environment"].items()
            settings = {
                key.removeprefix("MODELKILN_"): moved_here(value)
                for key, value in given
                if key.startswith("MODELKILN_")
            }
            command = map(moved_here, services[name]["command"])
            stack.enter_context(running(*command, cwd=tmp_path, data_dir=name, heartbeat_file="heartbeat", **settings))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False))
        service = harness.Service(http, None, tmp_path)
        eventually(lambda: service.answers("/readyz") and (tmp_path / "heartbeat").exists())

        assert service.post("/v1/convert", onnx_models.doubling()).status_code == 401
        assert (
            service.post("/v1/convert", onnx_models.doubling(), headers={"Authorization": "Bearer the-key"}).status_code
            == 200
        )


def test_the_api_needs_only_what_its_image_installs(tmp_path):
    locked = set(re.findall(r"^([\w-]+)==", (ROOT / "requirements/api.txt").read_text(), re.MULTILINE))
    absent = [
        module
        for module, names in packages_distributions().items()
        if locked.isdisjoint(re.sub("[_.]", "-", name.lower()) for name in names)
    ]
    absent = [module for module in absent if module not in ("app", "modelkiln", "worker", *sys.stdlib_module_names)]
    assert {"numpy", "onnx", "tensorflow"} <= set(absent)
    starting = f"""
        import sys
        sys.modules.update(dict.fromkeys({absent}))
        import app.main, fastapi.testclient, modelkiln.cli.diagnosis
        with fastapi.testclient.TestClient(app.main.app) as http:  # It opens no socket.
            assert http.get("/v1/capabilities").status_code == 200
            assert http.get("http://192.0.2.1/v1/capabilities").status_code == 401, "keys are needed beyond loopback"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(starting)], cwd=tmp_path, check=True)


def test_doctor_passes_a_good_machine_and_names_what_is_wrong_with_another(tmp_path):
    environment = os.environ | {"MODELKILN_BROKER_URL": f"redis://:hidden@127.0.0.1:{harness.free_port()}"}

    result = subprocess.run(
        [MODELKILN, "doctor"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )

    verdicts = {line[5:18].strip(): line[:4].strip() for line in result.stdout.splitlines()}
    assert (result.returncode, verdicts.pop("broker"), "hidden" in result.stdout) == (1, "FAIL", False)
    assert [verdicts[name] for name in ("database", "storage", "conversion", "trial build")] == ["ok"] * 4
