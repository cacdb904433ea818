"""Finding GPUs, testing them and blaming the right party, on the simulated GPU."""

import json
import subprocess
import sys

import pytest

from tests import onnx_models
from tests.service.harness import MODELKILN
from tests.support import noise

SURVEY = """
import json
from modelkiln.isolation import hardware
found = hardware.gpu_inventory()
print(json.dumps([[gpu.uuid[:12] for gpu in found.gpus], found.faults, hardware.has_tensorrt()]))
"""
L4, T4, SMALL_MIG, LARGE_MIG = "GPU-a0a0a0a0", "GPU-a0a0e4e4", "MIG-d0d0d0d0", "MIG-d2d2d2d2"
CONVERT = """
import sys, modelkiln
try:
    print(modelkiln.convert(sys.argv[1], sys.argv[2], {"tensorrt": True}).report.engine.model_dump_json())
except modelkiln.ModelkilnError as error:
    print(error.failure.model_dump_json())
"""


def printed_by(script, *arguments):
    """It runs in a process of its own, since libraries are looked for only once."""
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))


def test_old_and_lost_cards_are_named_and_do_not_hide_the_others(simulated_gpu, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    gpus, faults, _ = printed_by(SURVEY)
    assert gpus == [L4, SMALL_MIG, LARGE_MIG, T4]
    assert faults == [
        "Tesla V100-SXM2-16GB has compute capability 7.0, and TensorRT needs 7.5 (Turing) or later.",
        "GPU 3 does not answer: GPU is lost.",
    ]


def test_cuda_visible_devices_is_read_as_cuda_reads_it(simulated_gpu, monkeypatch):
    expected = {
        "4, 0": [T4, L4],
        "GPU-a0a0e": [T4],
        "GPU-a0a0": [],  # Two cards start so.
        "MIG-d2d2d2d2-2222": [LARGE_MIG],
        "MIG-GPU-c2c2c2c2-2222/7/0": [SMALL_MIG],
        "2": [SMALL_MIG, LARGE_MIG],
        "0,-1,4": [L4],
        "": [],
    }
    found = {}
    for listing in expected:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listing)
        found[listing] = printed_by(SURVEY)[0]
    assert found == expected


def test_the_driver_must_suit_the_tensorrt_that_is_installed(simulated_gpu):
    simulated_gpu.set(driver=12040)
    fault = "Driver 550.54.15 offers CUDA 12.4, and this TensorRT needs CUDA 13, which comes with driver 580."
    assert printed_by(SURVEY) == [[], [fault], True]

    simulated_gpu.name_the_wheel("tensorrt")  # As NVIDIA's tar file has it.
    assert printed_by(SURVEY) == [[L4], [], True]


@pytest.fixture
def engine_job(tmp_path, simulated_gpu):
    path = onnx_models.saved(tmp_path, "g (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=noise(3, 2))
    return lambda: printed_by(CONVERT, path, tmp_path / "out")


def test_an_engine_is_checked_and_timed_on_both_clocks(engine_job, tmp_path):
    engine = engine_job()
    assert (engine["gpu"], engine["validation"]["verdict"], engine["validation"]["trials"]) == (
        "NVIDIA L4",
        "passed",
        5,
    )
    assert engine["latency_ms"] > 0 and engine["gpu_latency_ms"] > 0
    assert (tmp_path / "out/model.plan").stat().st_size


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"cudaFree": 803}, "tensorrt_unavailable", "cudaErrorSystemDriverMismatch"),
        ({"cudaMalloc": 2}, "tensorrt_unavailable", "out of memory"),
        ({"cudaStreamSynchronize": 214}, "tensorrt_unavailable", "uncorrectable ECC error"),
        ({"complaint": "Error Code 2: OutOfMemory (no further information)"}, "tensorrt_unavailable", "out of memory"),
        ({"complaint": "Error Code 1: Cuda Runtime (unknown error)"}, "tensorrt_unavailable", "cudaErrorUnknown"),
        ({"complaint": "Could not find any implementation for node y"}, "engine_build_failed", "node y"),
        ({"cudaStreamSynchronize": 700}, "validation_failed", "illegal memory access"),
        ({"gain": 1.01}, "validation_failed", "where the original has"),
    ],
    ids=str,
)
def test_a_failure_is_laid_to_the_machine_or_to_the_model(engine_job, simulated_gpu, tmp_path, settings, code, words):
    simulated_gpu.set(**settings)
    failure = engine_job()
    assert (failure["code"], words in failure["message"]) == (code, True), failure
    assert failure["details"].get("machine_fault", False) == (code == "tensorrt_unavailable")
    assert not (tmp_path / "out/model.plan").exists()


def test_doctor_says_in_cudas_own_words_why_it_does_not_start(simulated_gpu, tmp_path):
    (simulated_gpu.folder / "libcudart.so").unlink()  # That leaves the real one, in its wheel, with no such card.

    result = subprocess.run([MODELKILN, "doctor"], cwd=tmp_path, capture_output=True, text=True, timeout=300)

    line = result.stdout.splitlines()[-1]
    assert (result.returncode, line.split()[:2]) == (1, ["FAIL", "engine"])
    assert "NVIDIA L4 failed its self-test. CUDA does not start: " in line and "(cudaError" in line
