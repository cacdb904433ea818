"""The Python client and `--server`, also through a proxy that loses or damages answers."""

import contextlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import modelkiln
from tests import onnx_models
from tests.service.harness import MODELKILN, free_port


@pytest.fixture
def client(service):
    with modelkiln.Client(str(service.http.base_url)) as client:
        yield client


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(onnx_models.doubling(31))
    return tmp_path / "m.onnx"


@contextlib.contextmanager
def unreliable(service, faults):
    """Passes each request on, and spoils the answers as `faults` says in turn."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = service.http.request(self.command, self.path, content=body, headers=dict(self.headers))
            fault = faults.pop(0) if faults else None
            if fault != "lost":
                self.send_response(502 if fault == "gateway" else answer.status_code)
                self.end_headers()
                self.wfile.write(answer.content[:-1] if fault else answer.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_lost_answer_makes_no_second_job_and_a_damaged_download_is_never_kept(service, model, tmp_path):
    faults = ["lost", "gateway"]
    with unreliable(service, faults) as url, modelkiln.Client(url, retries=2) as client:
        job = client.wait(client.submit(model, {"labels": {"proxy": "yes"}}))
        assert [each["id"] for each in service.http.get("/v1/jobs?label=proxy=yes").json()["items"]] == [job.id]

        faults += ["damaged"] * 4
        with pytest.raises(modelkiln.ServiceUnreachable, match="damaged"):
            client.download(job, to=tmp_path)
        assert list(tmp_path.iterdir()) == [model]
        assert client.download(job, to=tmp_path).read_bytes() == service.download({"id": job.id}, "model.onnx")


def test_refusals_and_timeouts_are_told_apart(client, model):
    with pytest.raises(modelkiln.ModelkilnError) as refusal:
        client.get("nosuchjob")
    assert refusal.value.failure.code == "not_found"
    assert client.inspect(model).format == "onnx"
    model.write_bytes(onnx_models.endless())
    job = client.submit(model)
    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0.1)
    assert client.cancel(job).status == "cancelled"


def test_a_failed_conversion_raises_with_its_hint(client, model, tmp_path):
    with pytest.raises(modelkiln.ConversionFailed) as failure:
        modelkiln.convert(model, tmp_path / "out", {"outputs": "z"}, client=client)
    assert (failure.value.failure.code, "y" in failure.value.failure.hint) == ("invalid_options", True)


def test_the_exit_status_separates_a_bad_model_from_an_absent_service(service, model, tmp_path):
    def run(url, *flags):
        result = subprocess.run(
            [MODELKILN, "convert", model, "--json", "--server", url, *flags], cwd=tmp_path, capture_output=True
        )
        return result.returncode, json.loads(result.stdout)["status"]

    url = str(service.http.base_url)
    assert [run(url), run(url, "--outputs", "z")] == [(0, "succeeded"), (1, "failed")]
    assert run(f"http://127.0.0.1:{free_port()}") == (3, "failed")
    assert ((tmp_path / "model.onnx").exists(), (tmp_path / "previous/model.onnx").exists()) == (False, True)


def test_importing_loads_no_framework():
    code = "import sys, modelkiln; [getattr(modelkiln, name) for name in modelkiln.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "onnx", "tensorflow", "celery", "sqlalchemy"}.isdisjoint(loaded)
