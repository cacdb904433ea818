import os
import shutil

import pytest

from tests.simulated_gpu import SimulatedGpu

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


@pytest.fixture
def simulated_gpu(tmp_path_factory, find_program, monkeypatch):
    """The processes that a test starts find TensorRT and one L4. See `tests.simulated_gpu` for what is real."""
    gpu = SimulatedGpu.install(tmp_path_factory.mktemp("gpu"), find_program("cc"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(gpu.folder), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return gpu
