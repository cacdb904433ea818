import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import assert_close, convert, noise

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 12), reason="paddle2onnx 2.0.1 has no wheel for this Python")

# Paddle chooses its program format as it starts, so each is saved by a process of its own.
SAVE = """
import os, sys, numpy as np, paddle
from paddle import nn
from paddle.static import InputSpec

class Determinant(nn.Layer):
    def forward(self, x):
        return paddle.linalg.slogdet(x + x * x) - 1

paddle.seed(0)
model = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
model.eval()
os.mkdir("upload"), os.chdir("upload")
paddle.jit.save(model, 'inference', input_spec=[InputSpec([int(sys.argv[1]), 3, 8, 8], "float32", "image")])
os.chdir("..")
np.save("expected.npy", model(paddle.to_tensor(np.load("x.npy"))).numpy())
pooling = nn.Sequential(nn.AdaptiveAvgPool2D((3, 5)), nn.AdaptiveMaxPool2D(2, return_mask=True))
paddle.jit.save(pooling, "pooling/inference", [InputSpec([-1, 3, -1, -1], "float32", "x")])
np.savez("pooled.npz", *(each.numpy() for each in pooling(paddle.to_tensor(np.load("x.npy")[:, :, :7, :4]))))
paddle.jit.save(Determinant(), "lacking/inference", [InputSpec([-1, 3, 3], "float32", "x")])
"""


def saved(folder, batch, new_format):
    np.save(folder / "x.npy", noise(5, 3, 8, 8))
    (folder / "save.py").write_text(SAVE)
    environment = os.environ | {"FLAGS_enable_pir_api": str(int(new_format))}
    subprocess.run(
        [sys.executable, "save.py", str(batch)], cwd=folder, env=environment, check=True, capture_output=True
    )
    return folder


@pytest.fixture(scope="module")
def json_model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("paddle"), -1, new_format=True)


def test_a_json_program_converts_with_one_batch_symbol(json_model):
    result = convert(json_model / "upload").passed()
    assert (result.report.format, result.names("inputs"), result.report.outputs[0].shape) == (
        "paddle",
        ["image"],
        ["batch", 5],
    )
    assert_close(result.only_output(noise(5, 3, 8, 8)), np.load(json_model / "expected.npy"))


def test_a_pdmodel_saved_at_batch_one_comes_back_free(tmp_path):
    assert (saved(tmp_path, 1, new_format=False) / "upload/inference.pdmodel").exists()
    assert_close(
        convert(tmp_path / "upload").passed().only_output(noise(5, 3, 8, 8)), np.load(tmp_path / "expected.npy")
    )


def test_adaptive_pooling_takes_any_size(json_model):
    result = convert(json_model / "pooling").passed()
    assert result.report.readiness.ready
    expected = np.load(json_model / "pooled.npz").values()
    for actual, wanted in zip(result.run(noise(5, 3, 8, 8)[:, :, :7, :4]).values(), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(("given", "lacking"), [("inference.json", ".pdiparams"), ("inference.pdiparams", ".pdmodel")])
def test_half_a_model_names_the_other_half(json_model, tmp_path, given, lacking):
    shutil.copy(json_model / "upload" / given, tmp_path)
    convert(tmp_path / given).failed("missing_files", lacking)


def test_the_hint_for_weights_alone_is_how_these_models_were_saved(json_model):
    hint = convert(json_model / "upload/inference.pdiparams").failed("missing_files").error.hint
    before, after = re.search(r"(paddle\.jit\.save\(.*)…(.*\))", hint).groups()
    assert re.search(f"{re.escape(before)}.*{re.escape(after)}", SAVE)


def test_weights_that_are_cut_short_are_corrupt(json_model, tmp_path):
    upload = shutil.copytree(json_model / "upload", tmp_path / "upload")
    os.truncate(upload / "inference.pdiparams", 300)
    convert(upload).failed("corrupt_model", "inference.pdiparams")


def test_an_operator_that_paddle2onnx_lacks_is_named(json_model):
    error = convert(json_model / "lacking").failed("unsupported_op", "slogdet").error
    assert list(error.details["operators"]) == ["slogdet"]
