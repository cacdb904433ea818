"""Fourier transforms and complex tensors. The sweeps have the rest of their settings."""

import pytest
import tensorflow as tf
import torch

from tests.support import assert_close, checked, convert, noise
from tests.sweep.cases import CASES
from tests.sweep.tflite_case import LiteCase
from tests.sweep_pytorch.case import Setting
from tests.sweep_pytorch.cases import CASES as PYTORCH_CASES


def saved_model(folder, function, *shape):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=[tf.TensorSpec(shape, name="x")], autograph=False)
    tf.saved_model.save(module, str(folder / "model"), module.serve.get_concrete_function())
    return folder / "model"


def traced(folder, function, *shape):
    torch.jit.trace(Setting(function, None), torch.from_numpy(noise(*shape))).save(folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("name", ["irfft-to-1125", "complex-in-a-loop", "complex-norm", "audio-mfcc-fixed"])
def test_the_tensorflow_setting_is_right(name):
    assert CASES[name].judge() == ("right", "")


def test_tflite_takes_the_parts_of_a_transform():
    assert LiteCase.of(CASES["rfft-to-16"]).judge() == ("right", "")


@pytest.mark.parametrize(
    ("route", "name"),
    [("torchscript", "transform-of-weights"), ("torchscript", "denoiser-scripted-free"), ("pt2", "complex-linear")],
)
def test_the_pytorch_setting_is_right(route, name):
    assert PYTORCH_CASES[name].judge(route) == ("right", "")


def test_tensorrt_builds_transforms_whose_lengths_are_read_from_a_fixed_size(tmp_path):
    def filtered(x):
        spectra = torch.stft(torch.fft.irfft(torch.fft.rfft(x) * 1j, x.size(1)), 16, return_complex=True)
        return torch.istft(spectra * spectra.abs(), 16)

    report = checked(traced(tmp_path, filtered, 2, 40)).passed().report
    assert (report.inputs[0].shape, report.readiness.ready, report.engine.built) == (["batch", 40], True, True)


def test_a_free_length_needs_the_opset_that_has_dft(tmp_path):
    def restored(x):  # TensorFlow itself aborts on a single sample, which an edge trial has.
        return tf.signal.irfft(tf.signal.rfft(x) * 1j)

    path = saved_model(tmp_path, restored, None, None)
    (options,) = convert(path, opset=15).failed("invalid_options", "Fourier").error.details["suggested_options"]
    assert_close(convert(path, **options).passed().only_output(noise(2, 50)), restored(noise(2, 50)))


def test_a_complex_output_is_refused_by_name(tmp_path):
    convert(traced(tmp_path, torch.fft.rfft, 2, 8)).failed("unsupported_op", "output is complex64", "imaginary part")


def test_an_operator_without_a_complex_form_is_refused_by_name(tmp_path):
    path = traced(tmp_path, lambda x: torch.fft.rfft(x).tanh().abs(), 2, 8)
    convert(path).failed("unsupported_op", "Tanh of complex numbers")
