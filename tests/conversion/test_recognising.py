import io
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.recognise.unpack import unpack
from tests import onnx_models
from tests.conversion.graphs import new_graph, placeholder, save_frozen
from tests.support import assert_close, convert, noise

X = noise(2, 3)
CLUTTER = {"README.md": b"# My model", "labels.txt": b"cat\n", ".DS_Store": b"\0\0\0\1Bud1", "config.json": b'{"a": 1}'}


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files, mode="w:gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def upload(tmp_path):
    def write(files, **settings):
        shutil.rmtree(tmp_path / "upload", ignore_errors=True)
        for name, data in files.items():
            (tmp_path / "upload" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "upload" / name).write_bytes(data)
        return convert(tmp_path / "upload", **settings)

    return write


@pytest.mark.parametrize(
    "pack",
    [zipped, tarred, lambda files: tarred(files, "w"), lambda files: zipped({"inner.tgz": tarred(files)})],
    ids=["zip", "tar.gz", "tar", "tarball in a zip"],
)
def test_an_archive_gives_the_same_bytes_as_its_files(upload, pack):
    files = {"my model/net.pb": onnx_models.doubling(), "__MACOSX/my model/._net.pb": b"\0\5\x16\7", **CLUTTER}
    assert upload({"download": pack(files)}).passed().model == upload(files).passed().model


@pytest.mark.parametrize(
    ("content", "code", "mention"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "unrecognized_model", "git lfs pull"),
        (b"\n<!doctype html><title>Sign in</title>", "unrecognized_model", "web page"),
        (b"", "unrecognized_model", "empty"),
        (noise(999).tobytes(), "unrecognized_model", "not a model"),
        (pickle.dumps({"weights": 1}), "unrecognized_model", "pickle"),
        (b"\x1c\0\0\0TFL3" + bytes(99), "corrupt_model", "model.h5"),
        (zipped({"archive/data.pkl": b"", "archive/version": b"3"}), "missing_files", "state_dict"),
        ('node { name: "x" }'.encode("utf-16"), "unrecognized_model", "UTF-8"),
        (zipped({"m": noise(999).tobytes()})[:999], "corrupt_model", "model.h5"),
        (tarred({"m": noise(9999).tobytes()})[:9999], "corrupt_model", "model.h5"),
        (onnx_models.doubling()[:40], "corrupt_model", "model.h5"),
        (zipped({"../outside": b"x"}), "unsafe_model", "../outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_gets_its_own_error(upload, content, code, mention):
    upload({"model.h5": content}).failed(code, mention)


@pytest.mark.parametrize("limits", [StepLimits(max_unpacked_bytes=999), StepLimits(max_files=2)])
def test_an_archive_past_a_limit_is_refused(upload, limits):
    upload({"a.zip": zipped({name: bytes(500) for name in "abc"})}, limits=limits).failed("limit_exceeded")


def test_several_models_need_a_choice(upload):
    files = {"a/m.onnx": onnx_models.doubling(2.0), "b/m.onnx": onnx_models.doubling(3.0)}

    _, second = upload(files).failed("needs_options").error.details["suggested_options"]

    assert_close(upload(files, **second).passed().only_output(X), X * 3)


@pytest.fixture
def text_graph(tmp_path):
    with new_graph() as session:
        return save_frozen(session, tmp_path, tf.tanh(placeholder(None, 3)), text=True).read_bytes()


def test_a_text_graph_may_have_been_through_notepad(upload, text_graph):
    result = upload({"GRAPH.TXT": b"\xef\xbb\xbf# exported\r\n" + text_graph.replace(b"\n", b"\r\n")}).passed()
    assert result.report.format == "tf_graph"
    assert_close(result.only_output(X), np.tanh(X))


def test_a_text_graph_that_is_cut_short_is_corrupt(upload, text_graph):
    upload({"graph.pbtxt": text_graph[:99]}).failed("corrupt_model", "graph.pbtxt")


def test_the_original_wins_over_an_earlier_conversion_beside_it(upload, text_graph):
    result = upload({"graph.pbtxt": text_graph, "old.onnx": onnx_models.doubling()}).passed()
    assert (result.report.format, "not old.onnx" in result.said) == ("tf_graph", True)


def test_members_keep_their_names_on_disk_even_when_archives_repeat_them(tmp_path):
    (folder := tmp_path / "upload").mkdir()
    inner = tarred({"pkg/__init__.py": b"1", "/pkg/layers.py": b"2"})
    (folder / "a.zip").write_bytes(zipped({"net/config.json": b"3", "net\\code.tgz": inner, "twice": b"4"}))
    (folder / "b.zip").write_bytes(zipped({"net/vocab.txt": b"5", "twice": b"6", "twice/below": b"7", "net": b"8"}))

    files = unpack(folder, tmp_path / "unpacked", StepLimits())

    assert [file.path.read_text() for file in files] == list("31245678")
    assert all(file.path.match(file.name) and file.path.is_relative_to(tmp_path / "unpacked") for file in files)
    net = files[0].path.parent
    assert {"config.json", "pkg/layers.py", "vocab.txt"} <= {str(path.relative_to(net)) for path in net.rglob("*")}
