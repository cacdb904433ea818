import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.service.harness", "tests.service.manual")

from tests.service import harness, servers  # noqa: E402
from tests.service.browser import chromium  # noqa: E402


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """`modelkiln serve` as a newcomer starts it, but for an upload limit that tests can reach."""
    with harness.start_service(
        tmp_path_factory.mktemp("service"), max_upload_bytes=30 * 2**20, max_files=20, preload_tensorflow=True
    ) as started:
        yield started


@pytest.fixture(scope="session", params=["embedded", "redis"])
def any_service(request, tmp_path_factory, find_program):
    if request.param == "embedded":
        yield request.getfixturevalue("service")
        return
    folder = tmp_path_factory.mktemp("deployed")
    with (
        harness.redis(find_program("redis-server"), folder, harness.free_port()) as url,
        harness.start_service(folder, broker_url=url) as started,
    ):
        yield started


@pytest.fixture(scope="session")
def postgres(find_program):
    with servers.postgres(Path(find_program("initdb")).resolve().parent) as server:
        yield server


@pytest.fixture(scope="module")
def browser(find_program):
    with chromium(find_program) as browser:
        yield browser


@pytest.fixture
def mount_disk(tmp_path, request):
    def mount(megabytes):
        (disk := tmp_path / "disk").mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", disk]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("mounting a small disk takes root")
        request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", disk], check=True))
        return disk

    return mount
