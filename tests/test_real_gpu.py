"""All that only an NVIDIA GPU with TensorRT can show. `make test-gpu` runs these, each in the real sandbox."""

import io
import subprocess
import zipfile

import numpy as np
import pytest

import modelkiln
from modelkiln.examples import EXAMPLE
from modelkiln.isolation import hardware
from tests import onnx_models
from tests.service.harness import MODELKILN, eventually, start_service
from tests.support import noise

pytestmark = pytest.mark.gpu


def engine_of(path, folder, options, samples=None):
    if samples:
        np.savez(folder / "samples.npz", **samples)
    result = modelkiln.convert(path, folder / "out", options, samples=samples and folder / "samples.npz")
    assert (result.path.name, result.report.engine.validation.verdict) == ("model.plan", "passed")
    return result.report.engine


def test_nvml_names_the_gpus_that_nvidia_smi_lists():
    listing, found = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True), hardware.gpu_inventory()
    assert found.gpus, found.faults
    assert all(gpu.uuid in listing for gpu in found.gpus)


def test_doctor_builds_runs_and_checks_an_engine(tmp_path):
    result = subprocess.run([MODELKILN, "doctor"], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert (result.returncode, result.stdout.splitlines()[-1].split()[:2]) == (0, ["ok", "engine"]), result.stdout


@pytest.mark.parametrize(
    "options",
    [
        *({"tensorrt": True, "precision": precision} for precision in ("fp32", "fp16", "bf16", "int8")),
        {"tensorrt": {"version_compatible": True, "tf32": True}},
        {"tensorrt": {"hardware_compatibility": "same_compute_capability", "workspace_bytes": 2**28}},
    ],
    ids=str,
)
def test_an_engine_is_built_checked_and_timed(tmp_path, options):
    engine = engine_of(EXAMPLE, tmp_path, options, {"image": np.abs(noise(16, 28, 28, 1))})
    assert (engine.validation.batch_sizes, bool(engine.gpu)) == ([1, 4, 8], True)
    assert engine.latency_ms > 0 and engine.gpu_latency_ms > 0


def test_each_of_several_profiles_runs(tmp_path):
    path = onnx_models.saved(tmp_path, "g (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=noise(3, 2))
    profiles = [{"x": {"min": [low, 3], "opt": [high, 3], "max": [high, 3]}} for low, high in ((1, 2), (3, 40))]
    assert engine_of(path, tmp_path, {"tensorrt": {"profiles": profiles}}).validation.batch_sizes == [1, 2, 3, 40]


@pytest.mark.parametrize(
    ("graph", "shape_inputs"),
    [
        ("(float[1, 1] x, int64[2] size) => (float[?, ?] y) { y = Expand(x, size) }", ["size"]),
        ("(float[3, 4] x) => (int64[2, ?] y) { r = Relu(x) y = NonZero(r) }", []),
        ("(float[2, 3] x, float gain) => (float y) { a = Mul(x, gain) y = ReduceSum<keepdims = 0>(a) }", []),
        ("(uint8[2, 3] x) => (bool[2, 3] y) <float k = {99}> { a = Cast<to = 1>(x) y = Less(a, k) }", []),
        ("(double[2, 3] x) => (double[2, 3] y) { y = Tanh(x) }", []),
    ],
    ids=["shape input", "size decided by the data", "scalars", "bytes and booleans", "float64"],
)
def test_unusual_inputs_and_outputs_reach_the_engine_and_come_back(tmp_path, graph, shape_inputs):
    path = onnx_models.saved(tmp_path, f"g {graph}")
    assert engine_of(path, tmp_path, {"tensorrt": True, "dynamic_batch": False}).shape_inputs == shape_inputs


def test_a_worker_proves_itself_then_builds_with_and_without_a_timing_cache(tmp_path):
    with start_service(tmp_path) as service:
        eventually(lambda: "build" in service.http.get("/v1/capabilities").json()["tensorrt"], seconds=600)
        for factor in (2, 3):
            job = service.ended(service.submit(onnx_models.doubling(factor), {"tensorrt": True}))
            assert (job["error"], job["report"]["engine"]["validation"]["verdict"]) == (None, "passed")
        assert "model/1/model.plan" in zipfile.ZipFile(io.BytesIO(service.download(job, "triton.zip"))).namelist()
        assert list(service.data.rglob("*timing*"))
