"""`modelkiln.convert` on a model in memory, as in a notebook."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf_keras
import torch

import modelkiln
from modelkiln.contract.steps import Outcome
from modelkiln.public import conversion, hub, live
from tests.support import assert_close, convert, noise

X = noise(3, 4)


def test_a_module_of_a_class_that_is_not_installed_converts_and_stays_in_training(tmp_path):
    offset = 0.5

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())

        def forward(self, x, mask):
            return {"scores": self.body(x) * mask + offset}

    model, mask = Net(), X > 0
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    result = modelkiln.convert(model, tmp_path, samples=(torch.tensor(X, requires_grad=True), mask))

    assert model.training and all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    actual = onnxruntime.InferenceSession(result.path).run(["scores"], {"x": X[:2], "mask": mask[:2]})[0]
    assert_close(actual, model.eval()(torch.tensor(X), torch.tensor(mask))["scores"][:2].detach())


def test_a_module_with_a_weight_norm_takes_samples_that_skip_an_argument(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))

        def forward(self, x, mask=None, offset=0):
            return self.dense(x) + offset

    model, x = Net(), torch.tensor(X)
    result = modelkiln.convert(model, tmp_path, samples=(x.bfloat16(), None, x))
    (actual,) = onnxruntime.InferenceSession(result.path).run(None, {"x": X, "offset": 2 * X})
    assert_close(actual, model(x, offset=2 * x).detach())


def test_what_a_copy_of_a_module_would_lose_is_refused(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.GELU())
    monkeypatch.setattr(torch.nn.Module, "summary", lambda module: "", raising=False)
    with pytest.raises(modelkiln.ModelkilnError, match="holds several tensors"):
        modelkiln.convert(model, tmp_path, samples=((X, X),))
    monkeypatch.setattr(torch.nn.GELU, "forward", lambda module, x: x * x.sigmoid())
    with pytest.raises(modelkiln.ModelkilnError, match=r"replaced GELU\.forward,"):
        modelkiln.convert(model, tmp_path, samples=X)


def converted(model, tmp_path, samples=None, **options):
    """The file that `convert` would upload, converted in this process."""
    file = samples is not None and live.save_samples(samples, model, tmp_path / "samples.npz")
    asked = modelkiln.Options.model_validate(options)
    path, _ = live.save_model(model, file or None, isinstance(samples, dict), asked, tmp_path / "model")
    return convert(path, dict(np.load(file)) if file else None, **options).passed()


def test_a_scripted_module_needs_no_code(tmp_path):
    model = torch.jit.script(torch.nn.Linear(4, 2))
    result = converted(model, tmp_path, inputs="input[batch,4]")
    assert_close(result.only_output(X), model(torch.tensor(X)).detach())


@pytest.mark.parametrize("keras", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("has_code", [False, True])
def test_a_keras_model_keeps_its_names_and_whatever_its_code_closes_over(tmp_path, keras, has_code):
    table = noise(4, 4)
    given = keras.Input((4,), name="features")
    inner = keras.layers.Lambda(lambda x: tf.matmul(x, table))(given) if has_code else given
    model = keras.Model(given, keras.layers.Dense(2, name="scores")(keras.layers.Dropout(0.5)(inner)))
    result = converted(model, tmp_path)
    assert_close(result.run(features=X)["scores"], model(X))
    assert result.report.format == ("tf_saved_model" if has_code else "keras")


def test_a_subclassed_keras_model_takes_its_inputs_from_the_samples(tmp_path):
    class Sum(keras.Model):
        def call(self, inputs):
            return inputs["one"] - 2 * inputs["other"]

    (model := Sum())({"one": X, "other": X})
    result = converted(model, tmp_path, {"one": X, "other": X.astype(np.float64)})
    assert_close(result.only_output(one=X, other=X + 1), -X - 2)


def test_a_subclassed_keras_model_may_have_several_arguments_nested_results_and_no_samples(tmp_path):
    class Pair(keras.Model):
        def call(self, x, y):
            return {"both": (x - y, x * y)}

    (model := Pair())(X, X)
    results = converted(model, tmp_path, inputs="y[batch,4],x[batch,4]").run(x=X, y=X + 1)
    assert_close(results["both_0"], model(X, X + 1)["both"][0])


@pytest.mark.parametrize(
    ("call", "given", "samples"),
    [
        (lambda self, x, *rest, **settings: x[0] - x[1], [X, X * X], (X, X * X)),
        (lambda self, x, training: x[0] - x[1], [X, X * X], (X, X * X)),
        (lambda self, x: 2 * x["x"], {"x": X}, {"x": X}),
        (lambda self, x: 2 * x, X, {"x": X}),
    ],
)
def test_a_subclassed_keras_model_gets_its_samples_in_the_form_that_it_takes(tmp_path, call, given, samples):
    model = type("Own", (keras.Model,), {"call": call})()
    expected = model(given, training=False)
    assert_close(converted(model, tmp_path, samples).only_output(*tf.nest.flatten(given)), expected)


@pytest.mark.parametrize("keras", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_functional_keras_model_may_take_a_dictionary(tmp_path, keras):
    inputs = {"second": keras.Input((4,), name="a"), "first": keras.Input((4,), name="z")}
    model = keras.Model(inputs, keras.layers.Lambda(lambda pair: pair[0] - 2 * pair[1])(list(inputs.values())))
    assert_close(converted(model, tmp_path).only_output(a=X, z=X * X), model({"second": X, "first": X * X}))


@pytest.mark.parametrize("keras", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("samples", [None, noise(2, 5, 4)], ids=["alone", "with samples"])
def test_keras_code_that_computes_otherwise_in_a_graph_is_refused(tmp_path, keras, samples):
    mean = keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1) / (x.shape[1] or 1))
    with pytest.raises(modelkiln.ModelkilnError, match="As a graph"):
        converted(keras.Sequential([keras.Input((None, 4)), mean]), tmp_path, samples)


@pytest.mark.parametrize("keras", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_keras_model_keeps_its_attributes_and_its_state(tmp_path, keras):
    class Attention(keras.layers.Layer):
        def call(self, x):
            self.scores = tf.nn.softmax(x)
            return self.scores * x

    recurrent, attention = keras.layers.GRU(2, stateful=True), Attention()
    (model := keras.Sequential([keras.Input((3, 4), batch_size=1), recurrent, attention]))(X[None])
    scores, state = attention.scores, recurrent.states[0].numpy()
    live.save_model(model, None, False, modelkiln.Options(), tmp_path / "model")
    assert attention.scores is scores
    assert state.any() and np.array_equal(recurrent.states[0].numpy(), state)


def test_a_config_json_that_is_not_ours_is_not_overwritten(tmp_path):
    (made := tmp_path / "made").mkdir()
    (tmp_path / "config.json").write_text("theirs")
    (made / "config.json").write_text("ours")
    conversion._write_artifacts(
        {"config.json": made / "config.json"}, Outcome(), tmp_path, {}, replaces_configuration=False
    )
    assert [(tmp_path / name).read_text() for name in ("config.json", "model.config.json")] == ["theirs", "ours"]


def test_the_hub_is_asked_for_one_set_of_weights_and_no_other_format():
    settings = ["config.json", "vocab.txt", "1_Pooling/config.json", "2_Dense/pytorch_model.bin"]
    shards = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    others = ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "onnx/model.onnx", "onnx/config.json"]
    assert sorted(hub._needed([*others, *settings, *shards])) == sorted([*settings, *shards])
