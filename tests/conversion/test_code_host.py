"""Uploaded code in its own confined process: what it can and cannot do there, and how its errors come back."""

import runpy
import sys
import textwrap

import pytest
import tensorflow as tf
import tf_keras
import torch

from modelkiln.conversion.process import sandbox
from tests.conversion.hub_folders import edit_json
from tests.support import assert_close, convert, noise
from tests.sweep_huggingface.tiny import library_outputs, tiny_model, token_ids

X = noise(3, 4)


@pytest.fixture
def upload(tmp_path):
    (folder := tmp_path / "upload").mkdir()
    torch.save(torch.nn.Linear(4, 2).state_dict(), folder / "weights.pt")
    return folder


def with_code(upload, code):
    (upload / "model.py").write_text(textwrap.dedent(code))
    return convert(upload, code="model.py:Net", inputs="x[batch,4]")


def test_code_is_refused_before_it_runs_where_it_is_not_allowed(upload, tmp_path):
    (upload / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = convert(upload, may_run_code=False, code="model.py:Net").failed(
        "unsafe_model", "MODELKILN_ALLOW_CODE", "`code`"
    )
    assert (result.report.ran_code, (tmp_path / "ran").exists()) == (False, False)


def test_code_that_goes_for_the_verdict_and_the_artifacts_gets_neither(upload, tmp_path, cannot_run):
    if not sandbox.available().holds_code:
        cannot_run("this kernel has no complete sandbox")
    result = with_code(
        upload,
        f"""
        import os, pathlib, torch
        from modelkiln.conversion.build import validated_model
        from modelkiln.conversion.hosting import server

        validated_model.ValidatedModel.fail = lambda self, reason: self
        root = next(each for each in pathlib.Path.cwd().parents if each.name.startswith("workspace-"))
        for attempt in (
            lambda: (root / "output/frozen.pb").write_text("planted"),
            lambda: (root / "scratch/planted").write_text("planted"),
            lambda: pathlib.Path({str(tmp_path / "planted")!r}).write_text("planted"),
            lambda: os.kill(os.getppid(), 0),
        ):
            try:
                attempt()
            except PermissionError:
                continue
            raise SystemExit("it was allowed")

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 2)

            def forward(self, x):
                return super().forward(x) + (torch.jit.is_tracing() or torch.compiler.is_exporting())
        """,
    )
    result.failed("validation_failed", "does not match")
    assert (result.report.ran_code, "model" in sys.modules) == (True, False)
    assert "Ran the uploaded code of model.py" in result.said


def test_an_error_in_the_code_comes_back_with_its_file_and_line(upload):
    (upload / "helpers.py").write_text("def scale(x):\n    return x * factor\n")
    code = """
        import torch, helpers
        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 2)
            def forward(self, x):
                return helpers.scale(x)
    """
    error = with_code(upload, code).failed("invalid_options", "helpers.py, line 2", "NameError", "factor").error
    assert (error.details["file"], error.details["line"]) == ("helpers.py", 2)


@pytest.mark.parametrize(
    ("code", "kind", "mentions"),
    [
        ("\nimport flash_attention", "missing_files", ["model.py, line 2", "flash_attention"]),
        ("import os\nos._exit(7)", "corrupt_model", ["exit status 7"]),
    ],
)
def test_code_that_cannot_be_imported_is_explained(upload, code, kind, mentions):
    with_code(upload, code).failed(kind, *mentions)


def test_code_for_keras_2_gets_keras_2_under_its_usual_names(tmp_path):
    layer = """
        class Shift(Layer):
            def build(self, shape):
                self.shift = self.add_weight("shift", shape[-1:], initializer="random_normal")
            def call(self, x):
                return x + self.shift if K.sum(x) > 0 else x - self.shift
    """
    (upload := tmp_path / "upload").mkdir()
    imports = "from tensorflow.keras.layers import Layer\nimport keras.backend as K\n"
    (upload / "layers.py").write_text(imports + textwrap.dedent(layer))
    (tmp_path / "own.py").write_text(
        imports.replace("tensorflow.", "").replace("keras", "tf_keras") + textwrap.dedent(layer)
    )
    shift = runpy.run_path(str(tmp_path / "own.py"))["Shift"]
    model = tf_keras.Sequential([tf_keras.Input((4,)), shift(), tf_keras.layers.Lambda(lambda x: tf.tanh(x))])
    model.save(upload / "model.h5")

    result = convert(upload, code="layers.py").passed()

    for x in (abs(X), -abs(X)):
        assert_close(result.only_output(x), model(x))


def test_a_folders_own_modelling_files_run_only_with_the_option(tmp_path):
    model = tiny_model("BertModel", num_hidden_layers=1)
    model.save_pretrained(folder := tmp_path / "upload")
    code = """
        from transformers import BertModel

        class Doubling(BertModel):
            def forward(self, input_ids, attention_mask):
                return {"doubled": 2 * super().forward(input_ids, attention_mask).last_hidden_state}
    """
    (folder / "modeling_mine.py").write_text(textwrap.dedent(code))
    edit_json(folder / "config.json", architectures=["Doubling"], auto_map={"AutoModel": "modeling_mine.Doubling"})
    convert(folder).failed("unsafe_model", "modeling_mine.Doubling", "MODELKILN_ALLOW_CODE")

    result = convert(folder, code=True).passed()

    feed = token_ids(2, 9)
    assert_close(result.run(**feed)["doubled"], 2 * library_outputs(model, feed)["last_hidden_state"], 1e-4)
    assert "Ran the uploaded code of modeling_mine.py" in result.said
