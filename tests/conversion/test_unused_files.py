"""Every uploaded file that could hold a model or weights is either used or named."""

import numpy as np
import pytest
import tf_keras

from tests.onnx_models import doubling
from tests.support import assert_close, convert, noise


@pytest.fixture
def upload(tmp_path):
    (folder := tmp_path / "upload").mkdir()
    return folder


def test_weights_that_cannot_be_compared_are_a_warning_until_the_model_is_named(upload):
    (upload / "model.onnx").write_bytes(doubling())
    (upload / "best.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")
    (upload / "labels.txt").write_text("cat")
    np.save(upload / "mean.npy", noise(3))

    report = convert(upload).passed().report

    assert report.unused_files == ["best.safetensors", "mean.npy"]
    assert ["best.safetensors" in each and "`model`" in each for each in report.warnings] == [True]
    assert "Did not use mean.npy." in report.decisions
    settled = convert(upload, model="model.onnx", validation={"strict": True}).passed()
    assert "best.safetensors" in settled.said


def test_several_weights_for_one_architecture_are_the_callers_choice(upload):
    model, expected = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(3,))]), {}
    (upload / "model.json").write_text(model.to_json())
    for seed, name in enumerate(("model.h5", "best.h5")):
        model.set_weights([noise(3, 2, seed=seed), noise(2, seed=seed)])
        model.save_weights(upload / name)
        expected[name] = model(noise(4, 3)).numpy()

    suggestions = convert(upload).failed("needs_options", "best.h5").error.details["suggested_options"]

    assert len(suggestions) == 2
    for options in suggestions:
        result = convert(upload, **options).passed()
        assert_close(result.only_output(noise(4, 3)), expected[options["weights"]])
        assert result.report.unused_files == [name for name in expected if name != options["weights"]]
    convert(upload, weights="bets.h5").failed("invalid_options", "best.h5")
