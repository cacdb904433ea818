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


def converted(model, tmp_path, samples=None):
    """The file that `convert` would upload, converted in this process."""
    file = samples is not None and live.save_samples(samples, model, tmp_path / "samples.npz")
    path, _ = live.save_model(model, file or None, isinstance(samples, dict), modelkiln.Options(), tmp_path / "model")
    return convert(path, dict(np.load(file)) if file else None).passed()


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
