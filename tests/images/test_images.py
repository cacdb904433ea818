"""The images, built from their Dockerfiles and run as their own user. `make test-images` runs these."""

import contextlib
import os
import runpy
import shutil

import httpx
import keras
import numpy as np
import pytest
import tf_keras

from tests.conversion.hub_folders import bert_folder, encoded
from tests.images.buildah import Buildah
from tests.service.harness import Service, descendants, eventually, free_port, running
from tests.service.uploads_with_code import LAYERS, X, contents, first_output, net_in
from tests.support import assert_close
from tests.sweep_huggingface.tiny import library_outputs

pytestmark = pytest.mark.images

USER = 10001


@pytest.fixture(scope="module")
def buildah(tmp_path_factory, find_program):
    store = Buildah(find_program("buildah"), tmp_path_factory.mktemp("images"))
    try:
        store.make_base(find_program("debootstrap"))
        yield store
    finally:
        store.call("rm", "--all")
        shutil.rmtree(store.folder)  # It holds several gigabytes, and pytest keeps its last runs' folders.


@pytest.fixture
def build(buildah):
    yield buildah.build
    buildah.call("rm", "--all")


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    os.chown(folder, USER, USER)
    return folder


@contextlib.contextmanager
def deployed(api, worker, data, tmp_path):
    """Both images at work, with code allowed. Gives the service, whose process is the worker's."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        # The containers share this machine's network, so the API is kept to loopback.
        serving = api.command(*api.config["Cmd"], "--host=127.0.0.1", f"--port={port}", data=data)
        stack.enter_context(running(*serving, cwd=tmp_path))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False))
        service = Service(http, None, data)
        eventually(lambda: service.answers("/healthz"))
        working = worker.command("env", "MODELKILN_ALLOW_CODE=true", *worker.config["Cmd"], data=data)
        service.process = stack.enter_context(running(*working, cwd=tmp_path))
        eventually(lambda: service.answers("/readyz"), seconds=180)
        yield service


def test_the_api_image_answers_and_the_worker_image_converts_for_it(build, data, tmp_path):
    api, worker = build("api", "--target=api"), build("worker", "--target=worker")
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(3, activation="softmax")])
    model.save(tmp_path / "model.h5")
    (tmp_path / "layers.py").write_text(LAYERS)
    own = runpy.run_path(tmp_path / "layers.py")["Cubed"]()
    keras.Sequential([keras.Input((4,)), own]).save(tmp_path / "own.keras")
    with deployed(api, worker, data, tmp_path) as service:
        answer = service.post("/v1/convert", contents(tmp_path / "model.h5")).raise_for_status()
        with_code = service.post(
            "/v1/convert", contents(tmp_path / "own.keras", tmp_path / "layers.py"), {"code": True}
        )

        processes = descendants(service.process.pid)
        users = {os.stat(f"/proc/{pid}").st_uid for pid, line in processes.items() if "-P" in line}  # noqa: PTH116
        sandbox = service.http.get("/v1/capabilities").json()["sandbox"]
        assert worker.run("sh", "-c", *worker.config["Healthcheck"]["Test"][1:]).returncode == 0

    assert_close(first_output(answer.content, X), np.asarray(model(X)))
    assert_close(first_output(with_code.raise_for_status().content, X), X**3)
    assert (users, sandbox["seccomp"]) == ({USER}, True)
    assert "No module named 'onnx'" in api.run("python", "-c", "import onnx").stderr


@pytest.mark.skipif(not os.environ.get("MODELKILN_TESTS_ALL_IMAGES"), reason="it installs 6 GB more")
def test_the_worker_image_with_its_extra_converts_a_folder_and_a_class(build, data, tmp_path):
    api, worker = build("api", "--target=api"), build("extras", "--target=worker", "--build-arg=EXTRAS=huggingface")
    classifier, expected = bert_folder(tmp_path / "classifier"), net_in(tmp_path)
    with deployed(api, worker, data, tmp_path) as service:
        folder = service.post("/v1/convert", contents(*(tmp_path / "classifier").iterdir()))
        options = {"code": "model.py:Net", "inputs": "x[batch,4]"}
        own = service.post("/v1/convert", contents(tmp_path / "model.py", tmp_path / "checkpoint.pt"), options)

    assert (folder.status_code, own.status_code) == (200, 200), (folder.text[:2000], own.text[:2000])
    assert_close(first_output(folder.content, **encoded()), library_outputs(classifier, encoded())["logits"])
    assert_close(first_output(own.content, X), expected)


def test_the_gpu_image_has_all_but_tensorrt_and_says_so(build, data):
    image = build("gpu", "--file=Dockerfile.gpu", "--build-arg=TENSORRT_VERSION=")
    naming = "from modelkiln.conversion.engine import cuda; print(cuda.describe(2))"

    worker = image.run(*image.config["Cmd"], data=data)

    assert (worker.returncode != 0, "modelkiln[tensorrt]" in worker.stderr) == (True, True)
    assert "cudaErrorMemoryAllocation" in image.run("python", "-c", naming).stdout
