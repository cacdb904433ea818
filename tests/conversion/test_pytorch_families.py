"""Packed sequences, fused attention and quantised models. The sweep has many more settings of each."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

from modelkiln.conversion.sources.pytorch import quantised_kernels
from modelkiln.conversion.sources.pytorch.edits import quantised_layers
from tests.support import convert, noise
from tests.sweep_pytorch import packed, quantised
from tests.sweep_pytorch.cases import CASES

X = torch.from_numpy(noise(3, 4))
QUICK = "packed-time-major-sorted fused-nested dynamic-grucell static-fused nms-detector deform-uneven"


@pytest.mark.parametrize("name", QUICK.split())
def test_the_setting_is_right(name):
    assert CASES[name].judge("torchscript") == ("right", "")


def traced(module, folder, *examples):
    torch.jit.trace(module, examples or X, check_trace=False).save(folder / "model.pt")
    return folder / "model.pt"


def trained(config, converts=False):
    """A layer after quantisation-aware training, whose observers still run."""
    torch.manual_seed(0)
    module = quantization.QuantWrapper(nn.Linear(4, 3))
    module.qconfig = config
    quantization.prepare_qat(module, inplace=True)(X)
    return quantization.convert(module.eval()) if converts else module.eval()


def test_packing_leaves_the_batch_free_and_nothing_that_tensorrt_lacks(tmp_path):
    path = traced(packed.LastState("GRU"), tmp_path, torch.ones(2, 6, 4), torch.tensor([3, 6]))
    report = convert(path).passed().report
    assert [spec.shape for spec in report.inputs] == [["batch", 6, 4], ["batch"]]
    assert report.readiness.obstacles == []


def test_a_dynamic_layer_says_what_it_leaves_out_and_a_wrong_weight_fails_the_check(tmp_path, monkeypatch):
    path = traced(quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3))), tmp_path)
    report = convert(path).passed().report
    assert "rounds activations" in " ".join(report.validation.reference_changes)
    assert "rounds activations" in " ".join(report.validation.explained)

    right = quantised_layers.quantisation_of
    monkeypatch.setattr(quantised_layers, "quantisation_of", lambda w: (right(w)[0] * 1.002, *right(w)[1:]))
    convert(path, optimize=False, dynamic_batch=False).failed("validation_failed")


def test_a_stand_in_that_disagrees_with_the_kernel_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(quantised_kernels, "_products_saturate", lambda: True)
    monkeypatch.setattr(quantised_kernels.functional, "linear", lambda x, weight, bias: x @ -weight.T + bias)
    path = traced(trained(quantization.get_default_qat_qconfig(), converts=True), tmp_path)
    convert(path).failed("unsupported_op", "quantized::linear", "do not follow")


def test_observers_that_still_run_are_stopped_with_a_warning(tmp_path):
    path = traced(trained(quantization.get_default_qat_qconfig()), tmp_path)
    (warning,) = convert(path).passed().report.warnings
    assert "observers" in warning
    assert convert(path, inference_mode=True).passed().report.warnings == []


def test_observers_that_cannot_be_stopped_are_refused_until_the_model_is_converted(tmp_path):
    convert(traced(trained(quantised.SYMMETRIC), tmp_path)).failed("unsupported_op", "quantization.convert")
    convert(traced(trained(quantization.get_default_qat_qconfig(version=0), converts=True), tmp_path)).passed()


def test_symmetric_fake_quantisation_stays_int8_where_tensorrt_is_asked_for(tmp_path):
    path = traced(trained(quantised.SYMMETRIC).apply(quantization.disable_observer), tmp_path)
    assert "set `tensorrt`" in convert(path).passed().said

    result = convert(path, tensorrt="check").passed()
    assert "QuantizeLinear" in result.operators
    assert result.report.readiness.obstacles == []


def test_a_quantised_input_asks_for_a_wrapper_and_a_quantised_result_is_given_in_real_numbers(tmp_path):
    wrapper = trained(quantization.get_default_qat_qconfig(), converts=True)
    convert(traced(wrapper.module, tmp_path, wrapper.quant(X))).failed("unsupported_op", "QuantWrapper")

    result = convert(traced(nn.Sequential(wrapper.quant, wrapper.module), tmp_path)).passed()
    assert "returns output quantised" in result.said
    assert abs(result.only_output(X.numpy()) - wrapper(X).numpy()).max() <= 1.01 * wrapper.module.scale
