"""Follow each guide of the manual, and compare what it delivers with the model's own framework.

The guides to Hugging Face folders, samples, own code and state are followed in test_folders_and_code.py and
test_state.py, and the commands for scaling out in test_many_machines.py.
"""

import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch

from modelkiln.isolation import hardware
from tests.conversion import graphs
from tests.conversion.hub_folders import bert_folder, encoded
from tests.conversion.tfjs_files import sixteenths, write_graph
from tests.onnx_models import saved
from tests.service.manual import ROOT, examples_in, follow, run_example
from tests.service.uploads_with_code import X, first_output
from tests.support import assert_close, convert, noise
from tests.sweep_huggingface.tiny import library_outputs

PICTURES = noise(3, 28, 28, 1)
SAVE_WITH_PADDLE = """
import numpy as np, paddle
model = paddle.nn.Sequential(paddle.nn.Linear(4, 2), paddle.nn.Tanh())
paddle.jit.save(model, "inference/model", [paddle.static.InputSpec([-1, 4], "float32", "x")])
np.save("expected.npy", model(paddle.ones([3, 4])).numpy())
"""


@pytest.fixture
def read(service, find_program, tmp_path):
    """Follows a page in the test's folder."""
    find_program("curl"), find_program("jq")
    return lambda page: follow(page, service, tmp_path)


@pytest.fixture
def classifier(tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = layers.Conv2D(8, 3, strides=2, activation="relu")(image := keras.Input((28, 28, 1), name="image"))
    scores = layers.Dense(10, activation="softmax", name="scores")(layers.Dropout(0.2)(layers.Flatten()(hidden)))
    model = keras.Model(image, scores)
    for name in ("classifier.keras", "model.h5"):
        model.save(tmp_path / name)
    return model


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("keras", "converted/model.onnx"),
        ("clients", "model.onnx"),
        ("tensorrt", "converted/model.onnx"),
        ("triton", "model_repository/ranker/1/model.onnx"),
        ("ci", "model.onnx"),
        ("precision", "half/model.fp16.onnx"),
        ("platforms", "model_repository/model/1/model.onnx"),
    ],
)
def test_a_guide_that_begins_with_a_keras_file(read, classifier, tmp_path, page, result):
    read(page)
    tolerance = 1e-3 if page in ("precision", "platforms") else 1e-5
    assert_close(first_output(tmp_path / result, PICTURES), classifier(PICTURES), tolerance)


def test_the_readmes_command_without_a_service(service, classifier, tmp_path):
    command = re.search(r"`\S+/(modelkiln convert [^`]+)`", (ROOT / "README.md").read_text())[1]
    run_example("sh", command, "", service, tmp_path)
    assert_close(first_output(tmp_path / "out/model.onnx", PICTURES), classifier(PICTURES))


def test_the_guide_to_comparing(read, classifier, tmp_path):
    shutil.copy(convert(tmp_path / "model.h5").passed().output / "model.onnx", tmp_path / "candidate.onnx")
    assert read("compare")[-1].startswith("True")


def test_the_guide_to_tensorflow(read, tmp_path):
    with graphs.new_graph() as session:
        x, keep = graphs.placeholder(None, 4, name="features"), graphs.placeholder(name="keep_prob")
        logits = graphs.network(x, between=lambda hidden: tf.nn.dropout(hidden, 1 - keep))
        scores = tf.nn.softmax(logits, name="scores")
        graphs.train_on(graphs.cross_entropy(logits))
        graphs.save_checkpoint(session, tmp_path).rename(tmp_path / "run")
        expected = session.run([scores, "Relu:0"], {x: X, keep: 1})
    read("tensorflow")
    for folder, own in zip(("converted", "features"), expected, strict=True):
        assert_close(first_output(tmp_path / folder / "model.onnx", X), own)


def test_the_guide_to_tflite(read, classifier, tmp_path):
    function = tf.function(lambda image: classifier(image), input_signature=[tf.TensorSpec((1, 28, 28, 1))])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([picture[None]] for picture in PICTURES)
    (tmp_path / "detector.tflite").write_bytes(converter.convert())
    read("tflite")
    assert_close(first_output(tmp_path / "converted/model.onnx", PICTURES), classifier(PICTURES), 0.02)


def test_the_guide_to_tensorflow_js(read, tmp_path):
    with tf.Graph().as_default() as graph:
        tf.tanh(graphs.placeholder(None, 4, name="x") @ sixteenths(4, 2), "y")
    write_graph(tmp_path / "web_model", graph.as_graph_def())
    read("tfjs")
    assert_close(first_output(tmp_path / "converted/model.onnx", X), np.tanh(X @ sixteenths(4, 2)))


def test_the_guide_to_pytorch(read, tmp_path):
    read("pytorch")
    module = torch.export.load(tmp_path / "model.pt2").module()
    expected = torch.cat([module(row[None]) for row in torch.tensor(X)]).detach()
    assert_close(first_output(tmp_path / "converted/model.onnx", X), expected)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="paddle2onnx 2.0.1 has no wheel for this Python")
def test_the_guide_to_paddle(read, tmp_path):
    subprocess.run([sys.executable, "-c", SAVE_WITH_PADDLE], cwd=tmp_path, check=True, capture_output=True)
    read("paddle")
    actual = first_output(tmp_path / "converted/model.onnx", np.ones((3, 4), np.float32))
    assert_close(actual, np.load(tmp_path / "expected.npy"))


def test_the_guide_to_onnx(read, tmp_path):
    graph = "g (float[1, 4] x) => (float[1, 2] y) { y = MatMul(x, w) }"
    saved(tmp_path, graph, w=noise(4, 2)).rename(tmp_path / "exported.onnx")
    read("onnx")
    assert_close(first_output(tmp_path / "converted/model.onnx", X), X @ noise(4, 2))


def test_the_guide_to_a_cpu(read, tmp_path):
    expected = library_outputs(bert_folder(tmp_path / "classifier"), encoded())["logits"]
    read("cpu")
    actual = first_output(tmp_path / "small/model.int8.onnx", **encoded())
    assert abs(actual - expected).max() < 0.1 * abs(expected).max()


def test_the_examples_of_options(read, service, tmp_path):
    with graphs.new_graph() as session:
        scores = tf.nn.softmax(graphs.network(graphs.placeholder(None, 4, name="x")), name="scores")
        graphs.save_frozen(session, tmp_path, scores).rename(tmp_path / "frozen.pb")
    (tmp_path / "options.json").write_text('{"opset": 18}')
    np.savez(tmp_path / "samples.npz", x=X)
    read("options")
    jobs = service.http.get("/v1/jobs", params={"search": "frozen.pb"}).json()["items"]
    models = [onnx.load_from_string(service.download(service.ended(job), "model.onnx")) for job in jobs]
    assert [model.opset_import[0].version for model in models] == [18, 13]


def test_the_cures_for_errors(service, find_program, classifier, tmp_path, monkeypatch):
    find_program("curl"), find_program("jq")
    functions = {"encode": tf.function(lambda x: x * 2), "decode": tf.function(lambda x: x / 2)}
    signatures = {name: own.get_concrete_function(tf.TensorSpec((None, 4))) for name, own in functions.items()}
    tf.saved_model.save(tf.Module(), str(tmp_path / "two"), signatures)
    shutil.make_archive(tmp_path / "saved", "zip", tmp_path / "two")
    rerun, (_, for_pytorch, _), (_, for_keras, _) = examples_in("errors")
    run_example(*rerun, service, tmp_path)

    monkeypatch.chdir(tmp_path)
    exec(for_pytorch, {"torch": torch, "model": (linear := torch.nn.Linear(4, 2)), "example_input": torch.tensor(X)})
    assert_close(convert(tmp_path / "model.pt2").passed().only_output(X), linear(torch.tensor(X)).detach())
    exec(for_keras, {"model": classifier})
    assert_close(convert(tmp_path / "saved").passed().only_output(PICTURES), classifier(PICTURES))


def test_the_guide_to_the_page(read):
    assert "ok" in read("page")[0]


def test_the_guide_to_running_the_service(service, cannot_run, tmp_path):
    if hardware.gpu_inventory().gpus:
        pytest.skip("the guide shows a machine without a GPU")
    if not all(service.http.get("/v1/capabilities").json()["sandbox"].values()):
        cannot_run("this kernel has no complete sandbox")
    assert "FAIL" not in run_example(*examples_in("operations")[0], service, tmp_path)


def test_no_page_has_examples_that_no_test_runs():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/service/test_*.py"))
    pages = [path.stem for path in ROOT.glob("docs/*.md") if examples_in(path.stem)]
    assert [page for page in pages if f'("{page}"' not in tests] == []
