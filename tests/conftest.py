import os
import shutil

import pytest

from tests.simulated_gpu import SimulatedGpu

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow otherwise chooses its kernels by the processor, and they differ on some edge cases.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
pytest.register_assert_rewrite("tests.support")


def skip_or_fail(reason):
    """Skip a test that this machine cannot run. CI sets MODELKILN_TESTS_NEED_PROGRAMS, which fails it instead."""
    (pytest.fail if os.environ.get("MODELKILN_TESTS_NEED_PROGRAMS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def find_program():
    """Gives a program's path. The test cannot run without the program."""
    return lambda name: shutil.which(name) or skip_or_fail(f"{name} is not installed")


@pytest.fixture(scope="session")
def cannot_run():
    """Ends a test that needs something else which this machine lacks."""
    return skip_or_fail


@pytest.fixture
def simulated_gpu(tmp_path_factory, find_program, monkeypatch):
    """The processes that a test starts find TensorRT and one L4. See `tests.simulated_gpu` for what is real."""
    gpu = SimulatedGpu.install(tmp_path_factory.mktemp("gpu"), find_program("cc"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(gpu.folder), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return gpu
