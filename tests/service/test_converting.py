import contextlib
import hashlib
import io
import json
import sqlite3

import numpy as np
import onnxruntime
import tf_keras

import modelkiln
from tests import onnx_models
from tests.service.harness import assert_problem, eventually, start_service
from tests.support import assert_close, noise


def test_a_keras_file_comes_back_as_a_model_that_computes_the_same(any_service, tmp_path):
    layers = [tf_keras.Input((6, 6, 3), name="image"), tf_keras.layers.Conv2D(2, 3), tf_keras.layers.Softmax()]
    model = tf_keras.Sequential(layers)
    model.save(tmp_path / "model.h5")

    answer = any_service.post("/v1/convert", {"model.h5": (tmp_path / "model.h5").read_bytes()})

    images = noise(5, 6, 6, 3)
    assert_close(onnxruntime.InferenceSession(answer.content).run(None, {"image": images})[0], model(images))
    job = any_service.http.get(answer.headers["location"]).json()
    assert (job["report"]["format"], job["report"]["validation"]["verdict"]) == ("keras", "passed")


def test_a_job_is_accepted_then_ends_with_whole_artifacts(any_service):
    answer = any_service.post("/v1/jobs", onnx_models.doubling(), {"opset": "18"})
    assert (answer.status_code, answer.json()["status"]) == (202, "queued")
    assert answer.headers["location"] == f"/v1/jobs/{answer.json()['id']}"

    job = any_service.ended(answer.json())

    assert (job["status"], job["stage"], job["error"], job["options"]) == ("succeeded", None, None, {"opset": 18})
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    files = {entry["name"]: any_service.http.get(entry["url"]).content for entry in job["artifacts"]}
    assert files.keys() == {"model.onnx", "report.json", "job.log", "validation.npz", "triton.zip"}
    for entry in job["artifacts"]:
        content = files[entry["name"]]
        assert (len(content), hashlib.sha256(content).hexdigest()) == (entry["size"], entry["sha256"])
    assert json.loads(files["report.json"]) == job["report"]
    trials = np.load(io.BytesIO(files["validation.npz"]))
    assert_close(trials["s1/out/y"], 2 * trials["s1/in/x"])


def test_a_failure_is_a_problem_with_a_hint_and_the_traceback_is_in_the_log(any_service):
    answer = any_service.post("/v1/convert", {"model.h5": b"<!DOCTYPE html><html>Sign in</html>"})

    assert_problem(answer, 422, "unrecognized_model", "web page")
    assert "Traceback" not in answer.text
    assert "Traceback" in any_service.http.get(f"{answer.headers['location']}/artifacts/job.log").text


def test_another_artifact_can_be_asked_for(service):
    answer = service.post("/v1/convert?artifact=report.json", onnx_models.doubling())
    assert answer.json()["validation"]["verdict"] == "passed"

    assert_problem(
        service.post("/v1/convert?artifact=frozen.pb", onnx_models.doubling()), 404, "not_found", "model.onnx"
    )
    assert_problem(service.post("/v1/convert?artifact=nonsense", onnx_models.doubling()), 400, "invalid_request")


def test_samples_replace_the_generated_inputs(service):
    samples, examples = io.BytesIO(), noise(4, 3)
    np.savez(samples, x=examples)
    parts = {"files": ("m.onnx", onnx_models.doubling()), "samples": ("s.npz", samples.getvalue())}

    answer = service.http.post("/v1/convert?artifact=validation.npz", files=parts)

    assert_close(np.load(io.BytesIO(answer.content))["s0/in/x"], examples[:1])


def test_samples_may_be_several_parts_even_of_one_name_and_a_rerun_keeps_them(service):
    tables = [("samples", ("rows.csv", f"a,b,c\n{number},2,3\n".encode())) for number in (5, 7)]

    job = service.http.post("/v1/jobs", files=[("files", ("m.onnx", onnx_models.doubling())), *tables]).json()
    again = service.http.post(f"/v1/jobs/{job['id']}/rerun", json={"preprocess": {"columns": "c,b,a"}}).json()

    assert service.http.get(f"/v1/jobs/{again['id']}?wait=60").json()["has_samples"]
    trials = np.load(io.BytesIO(service.http.get(f"/v1/jobs/{again['id']}/artifacts/validation.npz").content))
    assert {tuple(row) for key in trials if key.endswith("/in/x") for row in trials[key]} >= {(3, 2, 5), (3, 2, 7)}


def test_inspecting_converts_nothing_and_a_rerun_needs_no_second_upload(service):
    answer = service.post("/v1/inspect", onnx_models.doubling())
    assert {key: answer.json()[key] for key in ("format", "candidate_outputs", "operators", "obstacle")} == {
        "format": "onnx",
        "candidate_outputs": ["y"],
        "operators": {"Mul": 1},
        "obstacle": None,
    }
    inspection = service.http.get(answer.headers["location"]).json()
    assert [entry["name"] for entry in inspection["artifacts"]] == ["job.log"]

    rerun = service.http.post(f"/v1/jobs/{inspection['id']}/rerun", json={"inputs": "x[2,3]"})
    assert rerun.status_code == 202
    service.http.delete(f"/v1/jobs/{inspection['id']}")

    assert service.ended(rerun.json())["report"]["inputs"][0]["shape"] == [2, 3]
    assert_problem(
        service.http.post(f"/v1/jobs/{rerun.json()['id']}/rerun", json={"opsett": 1}), 422, "invalid_options"
    )


def test_a_wait_past_the_limit_names_the_job_and_the_job_has_a_limit_of_its_own(tmp_path):
    with start_service(tmp_path, wait_seconds=0.5, job_seconds=3) as impatient:
        answer = impatient.post("/v1/convert", onnx_models.endless())
        assert_problem(answer, 504, "busy")

        error = eventually(lambda: impatient.http.get(answer.headers["location"]).json()["error"])
        assert error["code"] == "limit_exceeded"


def test_the_same_request_gives_the_same_bytes_from_a_worker_and_from_the_command_line(service, tmp_path):
    layers = tf_keras.layers
    image = tf_keras.Input((8, 8, 3))
    branches = [layers.Conv2D(4, size, padding="same", activation="relu")(image) for size in (1, 3, 5)]
    rows = layers.Reshape((8, 96))(layers.BatchNormalization()(layers.Concatenate()(branches)))
    tf_keras.Model(image, layers.Bidirectional(layers.SimpleRNN(3))(rows)).save(tmp_path / "model.h5")

    local = modelkiln.convert(
        tmp_path / "model.h5", tmp_path / "out"
    )  # Meanwhile the worker's spare process rehearses.

    answer = service.post("/v1/convert", {"model.h5": (tmp_path / "model.h5").read_bytes()}, {"labels": {"run": 2}})
    assert answer.content == local.path.read_bytes()


def test_the_answer_is_the_reduced_model_if_one_was_asked_for(service):
    answer = service.post("/v1/convert", onnx_models.doubling(), {"precision": "fp16"})
    assert 'filename="model.fp16.onnx"' in answer.headers["content-disposition"]


def test_a_model_in_two_files_is_never_answered_with_one(service):
    job = service.ended(service.submit(onnx_models.doubling(41), headers={"Idempotency-Key": "large"}))
    with (
        contextlib.closing(sqlite3.connect(service.data / "jobs.db")) as database,
        database,
    ):  # As if it were past 2 GB.
        database.execute(
            "UPDATE jobs SET artifacts = replace(artifacts, '\"triton.zip', '\"model.onnx.data') WHERE id = ?",
            [job["id"]],
        )
    answer = service.post("/v1/convert", onnx_models.doubling(41), headers={"Idempotency-Key": "large"})
    assert_problem(answer, 409, "conflict", "model.onnx.data")
