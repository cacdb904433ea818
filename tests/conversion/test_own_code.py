"""Models with code of their own. These run it in this process, to save time; test_code_host.py has the real host."""

import argparse
import contextlib
import runpy
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras.src.utils import python_utils
from safetensors.torch import save_model

from modelkiln.conversion import pipeline
from modelkiln.conversion.sources import load_source
from tests.support import assert_close, convert, noise

X = noise(3, 4)
NET = """
class Net(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.5))

    def forward(self, x, scale=2.0):
        return self.body(x) if self.training else self.body(x).sigmoid() * scale
"""


@pytest.fixture(autouse=True)
def unhosted(monkeypatch, tmp_path):
    """Load in this process, and undo what uploaded code and its loader do to a process."""
    monkeypatch.setattr(
        pipeline, "hosted_source", lambda found, context, _: contextlib.nullcontext(load_source(found, context))
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(python_utils, "func_load", python_utils.func_load)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name, module in sys.modules.items() if str(tmp_path) in str(vars(module).get("__file__"))]:
        del sys.modules[name]
    sys.modules.pop("nets", None)  # A package without __init__.py has no file.


@pytest.fixture
def upload(tmp_path):
    (folder := tmp_path / "upload").mkdir()
    return folder


def defined(upload, code, name="model.py", module="__main__"):
    """Write a file of code, and return what it defines."""
    (upload / name).parent.mkdir(exist_ok=True)
    (upload / name).write_text(f"import keras\nimport torch\nfrom torch import nn\n{textwrap.dedent(code)}")
    return argparse.Namespace(**runpy.run_path(str(upload / name), run_name=module))


def trained(model):
    model(torch.from_numpy(noise(8, 4, seed=1)))
    return model.eval()


def with_forward(upload, body, setup="pass", arguments="x"):
    """A saved module of a few lines, and a function that gives its results."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    code = (
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        self.w = nn.Parameter(torch.rand(4))\n        {setup}\n    def forward(self, {arguments}):\n{lines}\n"
    )
    model = defined(upload, code).Net().eval()
    torch.save(model.state_dict(), upload / "weights.pt")
    return lambda *arrays: model(*map(torch.from_numpy, arrays)).detach()


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


SAVED = {
    "state_dict": lambda model, path: torch.save(model.state_dict(), path),
    "old format": lambda model, path: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "safetensors": lambda model, path: save_model(model, path),
    "compiled and parallel": lambda model, path: torch.save(prefixed("module._orig_mod.", model), path),
    "list": lambda model, path: torch.save([model.state_dict(), {"rate": 0.1}, 3], path),
    "training checkpoint": lambda model, path: torch.save(
        {
            "args": argparse.Namespace(rate=0.1),
            "best": np.float64(0.9),
            "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
            "model_state_dict": model.state_dict(),
        },
        path,
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_class_converts_with_its_weights_as_people_save_them(upload, way):
    model = trained(defined(upload, NET).Net())
    SAVED[way](model, upload / "weights.pth")
    result = convert(upload, code="model.py:Net", inputs="x[batch,4]", validation={"strict": True}).passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())
    assert "Left scale=2.0" in result.said


def test_a_checkpoints_hyperparameters_build_the_one_class_that_fits(upload):
    model = trained(defined(upload, f"{NET}\nclass Block(nn.Linear):\n    def forward(self, x): ...").Net(7))
    torch.save(
        {"state_dict": prefixed("net.", model), "hyper_parameters": {"width": 7, "rate": 1}}, upload / "last.ckpt"
    )
    result = convert(upload, {"x": X.astype(np.float64)}, code=True).passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())
    assert "given to the module that holds it as net" in result.report.warnings[0]


def test_a_class_that_fits_only_some_of_the_weights_is_not_taken_for_the_model(upload):
    whole = """
class Whole(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.net, self.head = Net(), nn.Linear(5, classes)

    def forward(self, x):
        return self.head(self.net(x))
"""
    torch.save(defined(upload, NET + whole).Whole(3).state_dict(), upload / "weights.pt")
    convert(upload, code=True, inputs="x[2,4]").failed("needs_options", "Without arguments, model.py:Whole")
    (warning,) = convert(upload, code="model.py:Net", inputs="x[2,4]").passed().report.warnings
    assert "no place for head.weight" in warning


SLOPED = """
class Base(nn.Module):
    def __init__(self, slope=0.01):
        super().__init__()
        self.slope = slope

class Net(Base):
    def __init__(self, settings=None, **others):
        super().__init__(**(settings or others))
        self.dense = nn.Linear(4, 8)

    def forward(self, x):
        return nn.functional.leaky_relu(self.dense(x), self.slope)
"""


@pytest.mark.parametrize(
    "saved",
    [
        {"hyper_parameters": {"slope": 0.5}},
        {"hyper_parameters": argparse.Namespace(slope=0.5)},
        {"hyper_parameters": {"slope": 0.5}, "hparams_name": "settings"},
    ],
)
def test_hyperparameters_reach_the_class_in_each_form_that_lightning_saves(upload, saved):
    model = defined(upload, SLOPED).Net(slope=0.5)
    torch.save({"state_dict": model.state_dict(), **saved}, upload / "last.ckpt")
    result = convert(upload, code="model.py:Net", inputs="x[batch,4]", validation={"strict": True}).passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())


@pytest.mark.parametrize(
    "saved", [{"args": argparse.Namespace(slope=0.5, rate=1)}, {"slope": 0.5}, {"config": {"model": {"slope": 0.5}}}]
)
def test_another_setting_under_an_arguments_name_gets_a_warning_until_code_gives_it(upload, saved):
    torch.save({"model": defined(upload, SLOPED).Net(slope=0.5).state_dict(), **saved}, upload / "last.pt")
    (warning,) = convert(upload, code="model.py:Net", inputs="x[2,4]").passed().report.warnings
    assert "records slope=0.5," in warning
    assert convert(upload, code="model.py:Net(slope=0.5)", inputs="x[2,4]").passed().report.warnings == []


def test_so_does_a_whole_configuration(upload):
    torch.save({"model": defined(upload, SLOPED).Net().state_dict(), "settings": {"slope": 0.5}}, upload / "last.pt")
    (warning,) = convert(upload, code="model.py:Net", inputs="x[2,4]").passed().report.warnings
    assert "records settings={'slope': 0.5}," in warning


def test_extra_state_is_loaded_and_may_not_be_missing(upload):
    extra = """
    def get_extra_state(self):
        return {"slope": self.slope}

    def set_extra_state(self, state):
        self.slope = state["slope"]
"""
    model = defined(upload, SLOPED + extra).Net(slope=0.5)
    torch.save(prefixed("module.", model), upload / "weights.pt")
    result = convert(upload, code="model.py:Net", inputs="x[batch,4]").passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())
    torch.save(dict(model.named_parameters()), upload / "weights.pt")
    convert(upload, code="model.py:Net", inputs="x[batch,4]").failed("missing_files", "_extra_state")


@pytest.mark.parametrize(
    ("saved", "built"),
    [
        ("nn.Linear(4, 3)", "nn.LazyLinear(3)"),
        ("nn.utils.weight_norm(nn.Linear(4, 3))", "nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))"),
    ],
)
def test_weights_load_wherever_pytorch_would_load_them(upload, saved, built):
    expected = with_forward(upload, "return self.dense(x)", f"self.dense = {saved}")
    (upload / "model.py").write_text((upload / "model.py").read_text().replace(saved, built))
    assert_close(convert(upload, code=True, inputs="x[batch,4]").passed().only_output(X), expected(X))


@pytest.mark.parametrize(
    ("ending", "is_lost"),
    [("MIX = torch.randn(4, 4)", True), ("unused = torch.randn(4)\nMIX = torch.eye(4)", False)],
)
def test_values_that_the_code_draws_as_it_is_imported_are_refused_if_they_matter(upload, ending, is_lost):
    with_forward(upload, "return x @ MIX * self.w")
    with (upload / "model.py").open("a") as file:
        file.write(ending)
    result = convert(upload, code="model.py:Net", inputs="x[batch,4]", validation={"strict": True})
    result.failed("missing_files", "is imported") if is_lost else result.passed()


def test_weights_that_do_not_fit_are_named_and_arguments_cure_it(upload):
    model = trained(defined(upload, NET).Net(7))
    torch.save(model.state_dict(), upload / "weights.pt")
    convert(upload, code="model.py:Net", inputs="x[2,4]").failed("invalid_options", "body.0.weight is [7, 4]")
    convert(upload, code="model.py:Net(width=7)", inputs="x[2,4]").passed()
    torch.save(dict(model.named_parameters()), upload / "weights.pt")
    convert(upload, code="model.py:Net(7)", inputs="x[2,4]").failed("missing_files", "running_mean")


def test_a_second_set_of_weights_and_weights_without_a_place_get_warnings(upload):
    net = defined(upload, NET).Net
    torch.save(
        {"model": net().state_dict() | {"head.bias": torch.ones(1)}, "ema": net().state_dict()}, upload / "last.pt"
    )
    warnings = " ".join(convert(upload, code="model.py:Net", inputs="x[2,4]").passed().report.warnings)
    assert ("['ema']" in warnings, "head.bias" in warnings) == (True, True)


def test_a_pickled_module_finds_its_class_in_the_uploaded_script(upload, monkeypatch):
    net = defined(upload, NET).Net
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Net", net, raising=False)
        torch.save({"epoch": 3, "model": torch.nn.DataParallel(model := trained(net()).train())}, upload / "whole.pt")
    convert(upload).failed("unsafe_model", "MODELKILN_ALLOW_CODE", "code")
    result = convert(upload, code=True, inputs="x[batch,4]").passed()
    assert_close(result.only_output(X), model.eval()(torch.from_numpy(X)).detach())
    (upload / "model.py").unlink()
    convert(upload, code=True, inputs="x[batch,4]").failed("missing_files", "Net")


def test_code_in_a_package_imports_its_neighbours_and_opens_its_own_files(upload):
    model = trained(defined(upload, NET, "nets/parts.py").Net(3))
    (upload / "nets/__init__.py").write_text("")
    (upload / "nets/width.txt").write_text("3")
    builder = (
        "from pathlib import Path\nfrom .parts import Net\n"
        "def make(): return Net(int(Path(__file__).with_name('width.txt').read_text()))"
    )
    (upload / "nets/types.py").write_text(builder)
    torch.save(model.state_dict(), upload / "weights.pt")
    result = convert(upload, code="nets/types.py:make", inputs="x[batch,4]").passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())
    assert "nets/parts.py" in result.report.provenance.sources


def test_a_package_needs_no_init_file_and_runs_from_the_folder_above(upload):
    model = trained(defined(upload, NET, "nets/parts.py").Net(3))
    (upload / "width.txt").write_text("3")
    (upload / "nets/make.py").write_text(
        "from .parts import Net\ndef make(): return Net(int(open('width.txt').read()))"
    )
    torch.save(model.state_dict(), upload / "weights.pt")
    result = convert(upload, code="nets/make.py:make", inputs="x[batch,4]").passed()
    assert_close(result.only_output(X), model(torch.from_numpy(X)).detach())


@pytest.mark.parametrize(
    ("options", "code", "mention"),
    [
        ({"code": "model.py:Net"}, "needs_options", "`samples`"),
        ({"code": "model.py:Nett"}, "invalid_options", "Net"),
        ({"code": "modle.py:Net"}, "invalid_options", "model.py"),
        ({"code": "model.py:Net(os.sep)"}, "invalid_options", "plain values"),
        ({"code": "model.py:Net(depth=1)"}, "invalid_options", "depth"),
        ({"code": "model.py:Net", "inputs": "x[2,9]"}, "invalid_options", "does not run"),
    ],
)
def test_options_that_do_not_fit_the_code_say_what_would(upload, options, code, mention):
    torch.save(defined(upload, NET).Net().state_dict(), upload / "weights.pt")
    convert(upload, **options).failed(code, mention)


def test_inputs_get_their_types_by_running_and_optional_ones_by_name(upload):
    expected = with_forward(
        upload,
        "return self.table(ids).sum(1) * (1 if gain is None else gain)",
        "self.table = nn.Embedding(9, 4)",
        "ids, unused=None, gain=None",
    )
    result = convert(upload, code=True, inputs="gain[batch,4],ids[batch,length]").passed()
    ids = np.array([[8, 0, 3]] * 3)
    assert_close(result.only_output(ids=ids, gain=X), expected(ids) * torch.from_numpy(X))


def test_a_branch_on_the_values_is_compiled_with_both_of_its_sides(upload):
    expected = with_forward(upload, "if x.max() > 5000:\n    return x * 0\nreturn x * self.w")
    result = convert(upload, code=True, inputs="x[batch,4]", validation={"strict": True}).passed()
    for x in (X, X * 1e4):
        assert_close(result.only_output(x), expected(x))


@pytest.mark.parametrize(
    "condition",
    ["x.sum().item() == 123.25", "len(x[x == 123.25])", "x.numpy().max() == 123.25", "torch.equal(x, x * 0 + 123.25)"],
)
def test_a_branch_on_the_values_that_cannot_be_compiled_is_named_with_its_line(upload, condition):
    with_forward(upload, f"scale = (lambda: 2)()\nif {condition}:\n    return -x\nreturn x * self.w * scale")
    result = convert(upload, code=True, inputs="x[batch,4]")
    assert "model.py at line 11" in " ".join(result.report.warnings)


@pytest.mark.parametrize(
    "body",
    [
        "if x.max() == 123.25: print('rare'); x = -x",
        "if x.max() == 123.25:\n    if self.w is not None:\n        return -x\n    raise ValueError",
        "try:\n    assert x.max() != 123.25\nexcept AssertionError:\n    x = -x",
        "try:\n    x = x + torch.ones(300, 1)[: x.shape[0]]\nexcept RuntimeError:\n    pass",
    ],
)
def test_a_branch_that_looks_like_a_check_is_named(upload, body):
    with_forward(upload, f"{body}\nreturn x * self.w * (lambda: 2)()")
    assert "model.py at line 1" in " ".join(convert(upload, code=True, inputs="x[batch,4]").report.warnings)


def test_assertions_and_fixed_sizes_in_python_get_no_warning(upload):
    body = """
        assert x.min() > -1e30 and x.shape[1] < 5000
        if torch.isnan(x).any():
            raise ValueError(f"NaN in {x.tolist()}")
        return x * self.w / float(x.shape[-1]) ** 0.5 if x.shape[-1] < 64 else x
    """
    with_forward(upload, body)
    assert convert(upload, code=True, inputs="x[batch,length,4]").passed().report.warnings == []


@pytest.mark.parametrize(
    ("condition", "mention"),
    [
        ("x.shape[1] > 700", "length at 701"),
        ("x[:, ::8].shape[1] >= 100", "length at 8"),
        ("torch.zeros(900).size(0) < x.shape[1]", "length at 901"),
        ("x.shape[0] > 100", "batch at 101"),
        ("x.shape[1] > 50000", "about 50147"),
        ("int(x.shape[1]) // 3000", "model.py at line 10"),
        ("x.shape[1] % 300 == 0", "length at 300"),
        ("x.shape[1] // 300", "length at 300"),
        ("x.shape[1] - 300 > 0", "length at 301"),
        ("x.view(-1, 32, 4).shape[0] and x.shape[1] > 700", "length at 7"),
        ("(torch.arange(x.shape[1]) > 300).any()", "model.py at line 10"),
        ("len(x.split(300, dim=1)) > 1", "length at 301"),
        ("x.shape[1] in {277, 299}", "model.py at line 10"),
        ("f'{x.shape[1]}' == '277'", "model.py at line 10"),
    ],
)
def test_a_branch_at_a_size_beyond_the_ordinary_trials_gets_a_warning(upload, condition, mention):
    with_forward(upload, f"return -x if {condition} else x * self.w")
    result = convert(upload, code=True, inputs="x[batch,length,4]")
    assert mention in " ".join(result.report.warnings), result.said


@pytest.mark.parametrize(
    ("condition", "channels", "mention"),
    [
        ("x.shape[2] * x.shape[3] > 300 * 300", 3, "differs on"),
        ("(small := x[:, :, ::2, ::2]).shape[2] * small.shape[3] > 300 * 300", 3, "differs on"),
        ("x.numel() > 300_000", 3, "model.py at line 10"),
        ("x.shape[2] > 2000", 128, "too large for validation to try"),
    ],
)
def test_so_does_one_on_several_sizes_or_on_a_size_that_is_too_large_to_try(upload, condition, channels, mention):
    with_forward(upload, f"return -x if {condition} else x * self.w[0]")
    result = convert(upload, code=True, inputs=f"x[batch,{channels},height,width]")
    assert mention in " ".join(result.report.warnings), result.said


def test_a_size_that_python_computes_with_is_captured_as_a_symbol(upload):
    expected = with_forward(
        upload, "return (x * self.w).reshape(len(x), -1)[:, : math.ceil(x.shape[1] / 3)]", "global math; import math"
    )
    result = convert(upload, code=True, inputs="x[batch,length,4]")
    assert result.error or result.report.warnings or np.allclose(result.only_output(x := noise(5, 100, 4)), expected(x))


def test_a_model_that_remembers_its_last_call_has_state(upload):
    body = "y = x - self.last\nself.last.data[:] = x[0]\nreturn y"
    expected = with_forward(upload, body, "self.register_buffer('last', torch.zeros(4))")
    result, feeds = convert(upload, code=True, inputs="x[batch,4]").passed(), [X, X * 2, X * 3]
    for x, outputs in zip(feeds, result.stream([{"x": x} for x in feeds]), strict=True):
        assert_close(outputs["output"], expected(x))


def test_a_counter_gets_a_warning_and_a_cache_does_not(upload):
    body = "self.calls += 1\nself.seen = x\nself.table = torch.arange(4.0)\nreturn x * self.table * (self.calls != 500)"
    with_forward(upload, body, "self.calls = 0")
    (warning,) = convert(upload, code=True, inputs="x[batch,4]").passed().report.warnings
    assert warning.startswith("Every call changes calls,")


def test_random_values_that_no_state_dict_holds_are_refused(upload):
    with_forward(upload, "return x @ self.projection", "self.projection = torch.randn(4, 2)")
    convert(upload, code=True, inputs="x[batch,4]").failed("missing_files", "register_buffer")


LAYERS = """
@keras.saving.register_keras_serializable("Mine")
class Gate(keras.layers.Layer):
    def __init__(self, limit, **settings):
        super().__init__(**settings)
        self.limit, self.dense = limit, keras.layers.Dense(4)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return keras.ops.minimum(self.dense(x), self.limit)

    def get_config(self):
        return super().get_config() | {"limit": self.limit}

class LayerNormalization(keras.layers.Layer):
    def call(self, x):
        return x / (1 + keras.ops.abs(x))

def bent(x):
    return keras.ops.sin(x) + x

class Whole(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.dense = keras.layers.Dense(2)

    def call(self, x):
        return {"scores": bent(self.dense(x))}

SCALE = 3
"""


@pytest.fixture
def own(upload):
    yield defined(upload, LAYERS, "layers.py")
    keras.saving.get_custom_objects().clear()


@pytest.mark.parametrize(("name", "code"), [("model.keras", True), ("model.h5", "layers.py")])
def test_keras_layers_activations_and_namesakes_of_the_authors_own(upload, own, name, code):
    parts = [own.Gate(0.5), own.LayerNormalization(), keras.layers.Dense(3, activation=own.bent)]
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.save(upload / name)
    keras.saving.get_custom_objects().clear()
    convert(upload).failed("unsupported_op", "MODELKILN_ALLOW_CODE")
    assert_close(convert(upload, code=code).passed().only_output(X), model(X))
    (upload / "layers.py").write_text("")
    keras.saving.get_custom_objects().clear()
    convert(upload, code=code).failed("unsupported_op", "Gate", "Upload the Python file")


UNSAVED = """
import numpy as np

class Mix(keras.layers.Layer):
    def __init__(self, seed=None, **settings):
        super().__init__(**settings)
        self.seed, self.table = seed, np.random.default_rng(seed).random((4, 4), np.float32)

    def call(self, x):
        return keras.ops.matmul(x, self.table)

class Unmixed(Mix):
    def call(self, x):
        return 2 * x

class Scale(keras.layers.Layer):
    def __init__(self, factor=1, **settings):
        super().__init__(**settings)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return super().get_config()
"""


def test_what_a_keras_layer_has_not_saved_is_never_replaced_in_silence(upload):
    def converted(layer):
        keras.Sequential([keras.Input((4,)), layer]).save(upload / "model.keras")
        return convert(upload, code="layers.py")

    own = defined(upload, UNSAVED, "layers.py")
    converted(own.Mix()).failed("missing_files", "Mix.table")
    converted(own.Unmixed()).passed()
    result = converted(seeded := own.Mix(seed=1)).passed()
    assert_close(result.only_output(X), seeded(X))
    assert result.report.warnings == []
    (warning,) = converted(own.Scale(3)).passed().report.warnings
    assert "Scale(factor=1)" in warning


def test_a_subclassed_keras_model_takes_its_inputs_from_the_option(upload, own):
    (model := own.Whole())(X)
    model.save(upload / "model.keras")
    result = convert(upload, code="layers.py", inputs="x[batch,4]").passed()
    assert_close(result.run(x=X)["scores"], model(X)["scores"])


def test_a_lambda_gets_the_names_that_keras_does_not_save(upload, own):
    function = eval("lambda x: tf.math.l2_normalize(x, -1) * SCALE", {"tf": tf, "SCALE": own.SCALE})
    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(function), keras.layers.Dense(2)])
    model.save(upload / "model.keras")
    assert_close(convert(upload, code="layers.py").passed().only_output(X), model(X))
    convert(upload, code=True).failed("missing_files", "SCALE")
