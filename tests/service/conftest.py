from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.service.harness")

from tests.service import harness, servers  # noqa: E402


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
