import socket

import pytest

from tests import onnx_models
from tests.service.harness import assert_problem, eventually

FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="files"; filename="%s"\r\n\r\n'


@pytest.fixture(autouse=True)
def before(service):
    return service.stored_files()


@pytest.mark.parametrize("name", ["export/v1/model.onnx", "人脸 模型(1).ONNX", "/absolute/m.onnx", "m#1", ".onnx"])
def test_any_ordinary_file_name_works(service, name):
    job = service.ended(service.submit({name: onnx_models.doubling()}))
    assert list(job["report"]["provenance"]["sources"]) == [name.lstrip("/")]


def test_an_empty_file_is_stored_and_explained(service):
    assert_problem(service.post("/v1/convert", {"model.h5": b""}), 422, "unrecognized_model", "empty")


def test_options_can_be_a_file_as_notepad_saves_it(service):
    text = '\ufeff{\r\n  "opset": "18",\r\n  "precision": "FP32"\r\n}\r\n'.encode()
    parts = {"options": ("options.json", text), "files": ("m.onnx", onnx_models.doubling())}
    assert service.ended(service.http.post("/v1/jobs", files=parts).json())["report"]["opset"] == 18


@pytest.mark.parametrize(
    ("request_", "status", "code", "mention"),
    [
        ({"json": {"files": "m.h5"}}, 400, "invalid_request", "multipart"),
        ({"files": {"file": ("m.h5", b"x")}}, 400, "invalid_request", "'files'"),
        ({"files": {"files": (None, "model.h5")}}, 400, "invalid_request", "@"),
        ({"files": {"options": (None, "{}")}}, 400, "invalid_request", "no model file"),
        ({"files": {"files": ("../m.h5", b"x")}}, 400, "invalid_request", "../m.h5"),
        ({"files": [("files", ("a", b"x")), ("files", ("a", b"y"))]}, 400, "invalid_request", "claim"),
        ({"files": [("files", ("a", b"x")), ("files", ("a/b", b"y"))]}, 400, "invalid_request", "claim"),
        ({"files": [("files", (str(number), b"x")) for number in range(21)]}, 413, "limit_exceeded", "20 files"),
        ({"files": {"files": ("m", b"x"), "options": (None, '{"output": "y"}')}}, 422, "invalid_options", "'outputs'"),
        ({"files": {"files": ("m", b"x"), "options": (None, "{opset: 13}")}}, 422, "invalid_options", "JSON"),
        ({"files": {"files": ("m", b"x"), "options": (None, " " * 2**21)}}, 413, "limit_exceeded", "options"),
        ({"content": PART % b"m" + b"cut short", "headers": FORM}, 400, "invalid_request", "ends before"),
        ({"content": b"--b\r\nnot a header\r\n\r\n", "headers": FORM}, 400, "invalid_request", "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained_and_stores_nothing(service, before, request_, status, code, mention):
    assert_problem(service.http.post("/v1/jobs", **request_), status, code, mention)
    assert service.stored_files() == before


def start_upload(service, length):
    connection = socket.create_connection((service.http.base_url.host, service.http.base_url.port), timeout=60)
    head = (
        f"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nContent-Type: {FORM['content-type']}\r\nContent-Length: {length}\r\n\r\n"
    )
    connection.sendall(head.encode())
    return connection


def test_an_upload_that_is_too_large_is_refused_before_it_is_sent(service):
    with start_upload(service, 2**40) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_upload_of_unstated_length_is_refused_at_the_limit(service, before):
    chunks = iter([PART % b"m", *[bytes(2**20)] * 31])
    assert_problem(service.http.post("/v1/jobs", content=chunks, headers=FORM), 413, "limit_exceeded")
    eventually(lambda: service.stored_files() == before)


def test_an_upload_reaches_storage_as_it_arrives_and_a_hang_up_leaves_nothing(service, before):
    with start_upload(service, 25 * 2**20) as connection:
        connection.sendall(PART % b"whole" + b"x\r\n" + PART % b"half" + bytes(12 * 2**20))
        eventually(lambda: len(service.stored_files() - before) == 2)
        assert service.answers("/healthz")

    eventually(lambda: service.stored_files() == before)
