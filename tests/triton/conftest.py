"""A real Triton server, from NVIDIA's PyTriton wheel, which `make install-dev` unpacks."""

import contextlib
import os
import shutil
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.service.harness import eventually, free_port, running

SERVER = Path(sys.prefix, "triton/pytriton/tritonserver")
PACKAGES = [str(SERVER.parents[1]), sysconfig.get_path("purelib")]


@dataclass
class Triton:
    client: grpc.InferenceServerClient
    repository: Path

    def is_live(self):
        with contextlib.suppress(InferenceServerException):
            return self.client.is_server_live()

    def load(self, archive, name="model"):
        """Unpack a triton.zip into the repository, as a user would. Returns the configuration as Triton holds it."""
        zipfile.ZipFile(archive).extractall(self.repository)
        self.client.load_model(name)
        return self.client.get_model_config(name).config

    def infer(self, feed, name="model", **request):
        inputs = [grpc.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)) for key, array in feed.items()]
        for each in inputs:
            each.set_data_from_numpy(feed[each.name()])
        return self.client.infer(name, inputs, **request)


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    """A folder of stand-ins for the backends, and the environment variables that they need."""
    folder = tmp_path_factory.mktemp("backends")
    for name in ("onnxruntime", "python", "tensorrt"):
        (folder / name).mkdir()
    stub = SERVER / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub"
    for file in (*(SERVER / "backends/python").glob("*triton*"), stub):
        shutil.copy(file, folder / "python")
    # Triton's own Python takes no notice of PYTHONPATH.
    packages = f"import sys; sys.path[:0] = {PACKAGES}\n"
    for name in ("onnxruntime", "tensorrt"):
        (folder / name / "model.py").write_text(packages + Path(__file__).with_name("backend.py").read_text())
    return folder, []


@pytest.fixture(scope="module")
def program(find_program):
    return find_program(str(SERVER / "bin/tritonserver"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, program, backends):
    folder, port = tmp_path_factory.mktemp("triton"), free_port()
    (repository := folder / "repository").mkdir()
    libraries = [sysconfig.get_config_var("LIBDIR"), str(SERVER.parents[1] / "nvidia_pytriton.libs")]
    variables = [f"PYTHONHOME={sys.base_prefix}", f"LD_LIBRARY_PATH={os.pathsep.join(libraries)}"]
    command = [
        *("env", *variables, *backends[1], "CUDA_VISIBLE_DEVICES=-1", program),
        *(f"--model-repository={repository}", f"--backend-directory={backends[0]}", "--model-control-mode=explicit"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"),
        "--disable-auto-complete-config",
    ]
    with running(*command, cwd=folder) as process, grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
        started = Triton(client, repository)
        eventually(started.is_live)
        yield started
        process.terminate()  # So that it frees its shared memory.
        process.wait(60)


@pytest.fixture
def triton(server):
    yield server
    for model in server.repository.iterdir():
        server.client.unload_model(model.name)
        shutil.rmtree(model)
