"""The code in the hints on how to save a model gives an upload that converts."""

import re

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch

from tests.conversion.keras_files import both
from tests.support import assert_close, convert, noise

X = noise(2, 3)


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_saving_a_module_for_which_there_is_a_state_dict(tmp_path):
    model = torch.nn.Linear(3, 2)
    torch.save(model.state_dict(), "weights.pt")
    hint = convert(tmp_path / "weights.pt").failed("missing_files").error.hint

    exec(hint.partition("writes: ")[2], {"torch": torch, "model": model, "example_input": torch.tensor(X)})

    assert_close(convert(tmp_path / "model.pt").passed().only_output(X), model(torch.tensor(X)).detach())
    assert convert(tmp_path / "model.pt2", step="inspect").outcome.inspection.obstacle is None


@both
def test_exporting_a_model_with_code_of_its_own(keras, tmp_path):
    def own_loss(labels, predictions):
        return predictions

    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: tf.abs(x))])
    model.compile(loss=own_loss)
    model.save("model.keras")
    hint = convert(tmp_path / "model.keras").failed("unsafe_model").error.hint
    code, older = re.fullmatch(r".*folder: (.*) \(before .*: (.*)\)\.", hint).groups()

    names = {"tf": tf, "model": model}
    exec(code, names)

    assert_close(convert(tmp_path / "saved").passed().only_output(X), abs(X))
    if keras is tf_keras:
        exec(older, names)
        assert_close(convert(tmp_path / "saved").passed().only_output(X), abs(X))


def test_adding_the_architecture_to_weights(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    (upload := tmp_path / "upload").mkdir()
    model.save_weights(upload / "model.weights.h5")
    hint = convert(upload).failed("missing_files").error.hint

    (upload / "model.json").write_text(eval(re.search(r"model\.to_json\(\)", hint)[0], {"model": model}))

    assert_close(convert(upload).passed().only_output(X), model(X))


def test_saving_a_model_for_which_there_is_a_tensorflow_2_checkpoint(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(3,))])
    tf.train.Checkpoint(model=model).write("upload/ckpt")
    hint = convert(tmp_path / "upload").failed("missing_files").error.hint

    exec(re.search(r"tf\.saved_model\.save\(.*\)", hint)[0], {"tf": tf, "model": model})

    assert_close(convert(tmp_path / "saved").passed().only_output(X), model(X))
