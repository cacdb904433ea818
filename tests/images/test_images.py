"""The images, built from their Dockerfiles and run as their own user. `make test-images` runs these."""

import contextlib
import os
import shutil

import httpx
import numpy as np
import onnxruntime
import pytest
import tf_keras

from tests.images.buildah import Buildah
from tests.service.harness import Service, descendants, eventually, free_port, running
from tests.support import assert_close, noise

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


def test_the_api_image_answers_and_the_worker_image_converts_for_it(build, data, tmp_path):
    api, worker, port = build("api", "--target=api"), build("worker", "--target=worker"), free_port()
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(3, activation="softmax")])
    model.save(tmp_path / "model.h5")
    with contextlib.ExitStack() as stack:
        # The containers share this machine's network, so the API is kept to loopback.
        serving = api.command(*api.config["Cmd"], "--host=127.0.0.1", f"--port={port}", data=data)
        stack.enter_context(running(*serving, cwd=tmp_path))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False))
        service = Service(http, None, data)
        eventually(lambda: service.answers("/healthz"))
        working = stack.enter_context(running(*worker.command(*worker.config["Cmd"], data=data), cwd=tmp_path))
        eventually(lambda: service.answers("/readyz"), seconds=180)

        answer = service.post("/v1/convert", {"model.h5": (tmp_path / "model.h5").read_bytes()}).raise_for_status()

        users = {os.stat(f"/proc/{pid}").st_uid for pid, line in descendants(working.pid).items() if "-P" in line}  # noqa: PTH116
        sandbox = http.get("/v1/capabilities").json()["sandbox"]
        assert worker.run("sh", "-c", *worker.config["Healthcheck"]["Test"][1:]).returncode == 0

    session, examples = onnxruntime.InferenceSession(answer.content), noise(5, 4)
    assert_close(session.run(None, {session.get_inputs()[0].name: examples})[0], np.asarray(model(examples)))
    assert (users, sandbox["seccomp"]) == ({USER}, True)
    assert "No module named 'onnx'" in api.run("python", "-c", "import onnx").stderr


def test_the_gpu_image_has_all_but_tensorrt_and_says_so(build, data):
    image = build("gpu", "--file=Dockerfile.gpu", "--build-arg=TENSORRT_VERSION=")
    naming = "from modelkiln.conversion.engine import cuda; print(cuda.describe(2))"

    worker = image.run(*image.config["Cmd"], data=data)

    assert (worker.returncode != 0, "modelkiln[tensorrt]" in worker.stderr) == (True, True)
    assert "cudaErrorMemoryAllocation" in image.run("python", "-c", naming).stdout
