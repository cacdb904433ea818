import os
import shutil

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def find_program():
    """Skips the test if the program is absent; with MODELKILN_TESTS_NEED_PROGRAMS set, fails it."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("MODELKILN_TESTS_NEED_PROGRAMS") else pytest.skip)(
                f"{name} is not installed"
            )
        return path

    return find
