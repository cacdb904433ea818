"""A worker takes engine jobs only while its GPU passes the self-test. The GPU is the simulated one."""

import io
import os
import zipfile

import pytest

from tests import onnx_models
from tests.service import harness
from tests.service.harness import eventually, start_service, start_worker
from tests.simulated_gpu import SimulatedGpu

ENGINE = {"tensorrt": True}


def capabilities(service):
    return service.http.get("/v1/capabilities").json()


@pytest.fixture
def redis(tmp_path, find_program):
    """A broker's address. The other tests have the embedded broker."""
    with harness.redis(find_program("redis-server"), tmp_path, harness.free_port()) as address:
        yield address


def test_a_gpu_that_fails_leaves_service_and_returns_when_it_is_well(simulated_gpu, redis, tmp_path):
    with start_service(tmp_path, lease_seconds=3, broker_url=redis) as service:
        eventually(lambda: len(capabilities(service)["workers"]) == 2)
        job = service.ended(service.submit(onnx_models.doubling(), ENGINE))  # It waits for the first self-test.
        assert (job["error"], job["report"]["engine"]["gpu"]) == (None, "NVIDIA L4")
        assert "model/1/model.plan" in zipfile.ZipFile(io.BytesIO(service.download(job, "triton.zip"))).namelist()

        simulated_gpu.set(cudaFree=999)
        job = service.ended(service.submit(onnx_models.doubling(3), ENGINE))
        assert (job["error"]["code"], job["artifacts"][0]["name"]) == ("tensorrt_unavailable", "model.onnx")
        fault = "NVIDIA L4 failed its self-test. CUDA does not start: unknown error (cudaErrorUnknown)."
        assert fault in job["error"]["message"]
        assert (capabilities(service)["tensorrt"], capabilities(service)["gpu_faults"]) == (["check"], [fault])

        simulated_gpu.set(cudaFree=0)
        eventually(lambda: "build" in capabilities(service)["tensorrt"], seconds=120)
        assert service.ended(service.submit(onnx_models.doubling(3), ENGINE))["status"] == "succeeded"
        assert capabilities(service)["gpu_faults"] == []


def test_a_job_moves_from_a_failing_machine_to_a_sound_one(simulated_gpu, tmp_path, monkeypatch, find_program):
    with start_service(tmp_path, lease_seconds=3, gpu_wait_seconds=600) as service:
        eventually(lambda: "build" in capabilities(service)["tensorrt"], seconds=120)
        simulated_gpu.set(cudaMalloc=2)
        job = service.submit(onnx_models.doubling(), ENGINE)
        eventually(lambda: capabilities(service)["gpu_faults"], seconds=120)
        assert service.job(job)["status"] == "queued"

        (folder := tmp_path / "another machine").mkdir()
        SimulatedGpu.install(folder, find_program("cc"))
        for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
            monkeypatch.setenv(name, str(folder), prepend=os.pathsep)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
        with start_worker(tmp_path, service.data, queues="gpu", lease_seconds=3, gpu_wait_seconds=600):
            job = service.ended(job)

    assert (job["error"], job["report"]["engine"]["gpu"]) == (None, "Tesla T4")


def test_a_worker_with_only_an_old_card_stays_up_to_say_so(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with start_service(tmp_path, "api") as service, start_worker(tmp_path, service.data, queues="gpu"):
        (fault,) = eventually(lambda: capabilities(service)["gpu_faults"])
        assert ("V100" in fault, capabilities(service)["tensorrt"]) == (True, [])
