"""Searching for jobs, their titles, and reruns that add files."""

import numpy as np
import onnx
import pytest

from modelkiln import Client
from modelkiln.service.titles import title_of
from tests import onnx_models
from tests.service.harness import assert_problem


def found(service, **query):
    return [job["title"] for job in service.http.get("/v1/jobs", params=query).raise_for_status().json()["items"]]


def test_each_word_is_looked_for_as_plain_text_in_names_and_labels(service):
    service.ended(service.submit({"Größe_100%.onnx": onnx_models.doubling(51)}, {"labels": {"site": "quay"}}))
    service.ended(service.submit({"größex100x.onnx": b"no model"}, {"labels": {"site": "quay"}}))

    assert found(service, search="SITE=QUAY") == ["größex100x.onnx", "Größe_100%.onnx"]
    for words in ("GRÖSSE_", "100%", "quay e_1"):
        assert found(service, search=words) == ["Größe_100%.onnx"]
    assert found(service, search="quay", status="failed") == ["größex100x.onnx"]
    assert found(service, search="quay ' OR 1=1 --") == []
    first = service.http.get("/v1/jobs", params={"search": "quay", "limit": 1}).json()
    rest = service.http.get("/v1/jobs", params={"search": "quay", "cursor": first["next_cursor"], "brief": True}).json()
    assert [(job["title"], job["report"]) for job in rest["items"]] == [("Größe_100%.onnx", None)]


@pytest.mark.parametrize(
    ("files", "labels", "findings", "title"),
    [
        (["detector/1/saved_model.pb", "detector/1/variables/variables.index"], {}, None, "detector"),
        (["export.zip"], {}, {"main_file": "ranker/saved_model.pb"}, "ranker"),
        (["model.onnx"], {"name": "Spam filter"}, None, "Spam filter"),
        (
            ["saved_model.pb"],
            {},
            {"main_file": "saved_model.pb", "inputs": [{"name": "image"}], "outputs": [{"name": "boxes"}]},
            "saved_model.pb: image → boxes",
        ),
    ],
)
def test_a_title_tells_jobs_apart(files, labels, findings, title):
    assert title_of(files, labels, findings) == title


def test_a_rerun_adds_a_missing_file_beside_the_others_and_outlives_the_first_job(service, tmp_path):
    model = onnx.load_from_string(onnx_models.doubling(52))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, "float32"), "offset"))
    model.graph.node[-1].output[0] = "scaled"
    model.graph.node.append(onnx.helper.make_node("Add", ["scaled", "offset"], [model.graph.output[0].name]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    options = {"labels": {"run": "7"}}
    first = service.ended(service.submit({"folder/m.onnx": (tmp_path / "m.onnx").read_bytes()}, options))
    assert first["error"]["code"] == "missing_files"

    with Client(str(service.http.base_url)) as client:
        second = client.rerun(first["id"], files=[tmp_path / "m.data"])
        relabelled = client.rerun(first["id"], {"labels": {"run": "8"}}, files=[tmp_path / "m.data"])
        client.delete(first["id"])
        second = client.wait(second)

    assert service.ended({"id": relabelled.id})["options"] == {"labels": {"run": "8"}}
    assert (second.status, second.files) == ("succeeded", ["folder/m.onnx", "folder/m.data"])
    route = f"/v1/jobs/{second.id}/rerun"
    third = service.http.post(route, files={"files": ("folder/notes.txt", b"kept")}).json()
    assert (third["options"], third["file_count"]) == (options, 3)
    assert_problem(service.http.post(route, files={"files": ("folder/m.data/x", b"")}), 400, "invalid_request", "claim")
