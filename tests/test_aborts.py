"""A library that aborts on a model is named, and does not count as our own fault."""

import os
import subprocess
import sys

import pytest

import modelkiln
from modelkiln.isolation.aborts import abort_failure
from tests import onnx_models

# x86 processors trap when the least integer is divided by -1.
OVERFLOWING = """
    g (int32[N, 3] x) => (int32[N, 3] y) <int32 least = {-2147483648}, int32 minus_one = {-1}> {
        dividend = Min(x, least)
        divisor = Clip(x, minus_one, minus_one)
        y = Div(dividend, divisor)
    }"""


on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="Other processors do not trap.")


@on_x86
def test_a_crash_while_a_suggestion_is_tried_leaves_the_question_as_it_stood(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    (upload / "a.onnx").write_bytes(onnx_models.doubling())
    onnx_models.saved(upload, OVERFLOWING)

    with pytest.raises(modelkiln.ModelkilnError) as raised:
        modelkiln.convert(upload, output=tmp_path / "out")

    details = raised.value.failure.details
    assert details["suggested_options"] == [{"model": "upload/a.onnx"}]
    assert details["untried_options"] == [{"model": "upload/model.onnx"}]


@on_x86
def test_a_model_that_kills_its_runtime(tmp_path):
    with pytest.raises(modelkiln.ModelkilnError) as raised:
        modelkiln.convert(onnx_models.saved(tmp_path, OVERFLOWING), output=tmp_path / "out")

    failure = raised.value.failure
    assert (failure.code, "`samples`" in failure.hint) == ("needs_options", True)
    assert failure.message.startswith("ONNX Runtime crashed on this model in the validate stage")


@pytest.mark.parametrize(("stage", "code"), [("load", "corrupt_model"), ("export", "unsupported_op")])
def test_a_failed_assertion_is_quoted(tmp_path, stage, code):
    (library := tmp_path / "site-packages/tensorflow").mkdir(parents=True)
    (library / "kernel.py").write_text(
        "import os, sys\n"
        "print('F0000 00:00:1.0 7 tensor_shape.cc:45] Check failed: 4 == dims()', file=sys.stderr)\n"
        "os.abort()"
    )
    command = [sys.executable, "-X", "faulthandler", library / "kernel.py"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    failure = abort_failure(stage, "Aborted", log, has_samples=False)

    assert failure.code == code
    assert failure.message == (
        f"TensorFlow crashed on this model in the {stage} stage (Aborted). It said: Check failed: 4 == dims()"
    )
