"""The hand-over to a builder, with TensorRT-RTX standing where TensorRT would."""

import io
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from modelkiln.examples import EXAMPLE
from tests import onnx_models
from tests.conversion.graphs import new_graph, placeholder, v1
from tests.service.harness import (
    assert_problem,
    conversion_process_of,
    eventually,
    is_alive,
    start_service,
    start_worker,
)
from tests.support import noise


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uploads")
    with new_graph() as session:
        image = placeholder(None, 28, 28, 1, name="image")
        features = tf.nn.relu(tf.nn.conv2d(image, v1.Variable(noise(3, 3, 1, 4)), 2, "SAME"))
        tf.nn.softmax(tf.reshape(features, [-1, 784]) @ v1.Variable(noise(784, 3) / 30))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "checkpoint/model"))
    tf_keras.utils.set_random_seed(0)
    layers = [tf_keras.layers.Conv2D(4, 3, activation="gelu"), tf_keras.layers.Flatten(), tf_keras.layers.Dense(3)]
    tf_keras.Sequential([tf_keras.Input((28, 28, 1)), *layers]).save(folder / "model.h5")
    files = {"checkpoint": list((folder / "checkpoint").iterdir()), "pb": [EXAMPLE], "h5": [folder / "model.h5"]}
    return {kind: [("files", (path.name, path.read_bytes())) for path in paths] for kind, paths in files.items()}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("kind", ["checkpoint", "pb", "h5"])
def test_a_trial_build_succeeds_with_a_dynamic_profile_and_offers_no_engine(service, uploads, kind, precision):
    np.savez(samples := io.BytesIO(), image=np.abs(noise(16, 28, 28, 1)))
    options = {"options": json.dumps({"tensorrt": "check", "precision": precision})}
    answer = service.http.post(
        "/v1/jobs", files=[*uploads[kind], ("samples", ("s.npz", samples.getvalue()))], data=options
    )

    job = service.ended(answer.json())

    assert job["status"] == "succeeded", job["error"]
    engine, names = job["report"]["engine"], [file["name"] for file in job["artifacts"]]
    assert (engine["built"], engine["builder"].split()[0], "model.plan" in names) == (True, "TensorRT-RTX", False)
    assert engine["built_from"] == ("model.onnx" if precision == "fp32" else f"model.{precision}.onnx") in names
    assert [(span["min"][0], span["max"][0]) for span in engine["profiles"][0].values()] == [(1, 8)]
    assert json.loads(service.download(job, "report.json")) == job["report"]


def test_a_refusal_names_the_node_and_keeps_the_onnx_model(service):
    model = onnx_models.parse("g (float[N, 3, 3] x) => (float[N] y) { [volume] y = Det(x) }").SerializeToString()
    job = service.ended(service.submit(model, {"tensorrt": "check"}))
    assert (job["error"]["code"], "Det at volume" in job["error"]["message"]) == ("engine_build_failed", True)
    assert (job["report"]["validation"]["verdict"], job["artifacts"][0]["name"]) == ("passed", "model.onnx")
    assert b"Stage: validate" in service.download(job, "job.log")


def test_a_build_can_be_cancelled(service):
    steps = " ".join(f"t{n} = MatMul(v{n}, w) v{n + 1} = Softmax(t{n})" for n in range(400))
    model = onnx_models.parse(
        f"g (float[N, 2] v0) => (float[N, 2] v400) <float[2, 2] w = {{9, 1, 1, 9}}> {{ {steps} }}"
    )
    job = service.submit(model.SerializeToString(), {"tensorrt": "check"})
    service.reaches(job, "build")
    builder = conversion_process_of(service.process)
    assert service.job(job)["progress"] is not None

    assert service.http.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "cancelled"

    eventually(lambda: not is_alive(builder))
    assert [file["name"] for file in service.job(job)["artifacts"]][:1] == ["model.onnx"]


def test_with_no_such_gpu_the_job_fails_and_keeps_its_model(service):
    answer = service.post("/v1/convert", onnx_models.doubling(), {"tensorrt": {"gpu": "No Such Card"}})
    assert_problem(answer, 422, "tensorrt_unavailable", "ONNX")
    job = service.http.get(answer.headers["Location"]).json()
    assert (job["artifacts"][0]["name"], job["report"]["engine"]["trtexec"].split()[0]) == ("model.onnx", "trtexec")


def test_a_job_can_wait_for_a_builder_to_start_but_not_for_ever(tmp_path):
    with start_service(tmp_path, queues="cpu", gpu_wait_seconds=600) as service:
        job = service.submit(onnx_models.doubling(), {"tensorrt": "check"})
        never = service.submit(onnx_models.doubling(), {"tensorrt": {"gpu": "No Such Card"}})
        eventually(lambda: service.job(never)["artifacts"])
        assert service.job(job)["status"] == "queued"

        with start_worker(tmp_path, service.data, queues="check", gpu_wait_seconds=1, lease_seconds=2):
            assert service.ended(job)["report"]["engine"]["built"]
            assert service.ended(never)["error"]["code"] == "tensorrt_unavailable"
