"""Each hint about a PyTorch upload that holds options or code is followed here, unless its own subject's test does."""

import json
import re

import pytest
import torch
from torch import nn
from torch.ao import quantization

from tests.support import assert_close, convert, noise
from tests.sweep_pytorch import fast_path
from tests.sweep_pytorch.case import registry_built_once

X = torch.from_numpy(noise(2, 3))
QUICKLY = {"optimize": False, "dynamic_batch": False}


@pytest.fixture(autouse=True)
def _one_registry():
    with registry_built_once():
        yield


def saved(module, folder):
    module.save(folder / "model.pt")
    return folder / "model.pt"


def test_both_ways_to_save_a_model_work_as_they_are_written(tmp_path, monkeypatch):
    model = nn.Linear(3, 2)
    monkeypatch.chdir(tmp_path)
    torch.save(model.state_dict(), "weights.pth")
    code = convert(tmp_path / "weights.pth").failed("missing_files").error.hint.partition("writes: ")[2]

    for statements, name in zip(code.split(" or "), ("model.pt2", "model.pt"), strict=True):
        exec(statements, {"torch": torch, "model": model, "example_input": X})
        assert_close(convert(tmp_path / name, **QUICKLY).passed().only_output(X.numpy()), model(X).detach())


def test_the_example_of_a_scripts_shape_is_a_valid_option(tmp_path):
    path = saved(torch.jit.script(nn.AvgPool2d(224)), tmp_path)
    options = json.loads(re.search(r"\{.*\}", convert(path).failed("needs_options").error.hint)[0])
    convert(path, **options).passed()


class Hashing(nn.Module):
    def forward(self, ids):
        return ids % 7


def test_a_type_that_was_in_doubt_is_settled_by_giving_it(tmp_path):
    path = saved(torch.jit.script(Hashing()), tmp_path)
    assert "`dtype`" in convert(path, inputs="ids[2]").passed().report.warnings[0]
    assert not convert(path, inputs=[{"name": "ids", "shape": [2], "dtype": "int64"}]).passed().report.warnings


def test_the_opset_that_a_refusal_asks_for_is_enough(tmp_path):
    module = quantization.quantize_dynamic(
        nn.Sequential(nn.Linear(3, 2)), {"": quantization.per_channel_dynamic_qconfig}
    )
    path = saved(torch.jit.trace(module, X), tmp_path)
    hint = convert(path, opset=12).failed("unsupported_op").error.hint
    convert(path, opset=int(re.search(r"`opset` to (\d+)", hint)[1])).passed()


def test_an_encoder_whose_nested_tensors_are_refused_converts_without_them(tmp_path):
    def attempt(is_nested):
        module = fast_path.Padded(fast_path.encoder, is_nested=is_nested).eval().requires_grad_(False)
        module.inner.layers[0].register_forward_hook(lambda _layer, _inputs, result: result.abs())
        examples = torch.ones(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]])
        return convert(saved(torch.jit.trace(module, examples, check_trace=False), tmp_path), **QUICKLY)

    attempt(True).failed("unsupported_op", "aten::abs", "enable_nested_tensor=False")
    attempt(False).passed()


class Coder:
    def __init__(self, weight: float):
        self.weight = weight

    def decode(self, x):
        return x * self.weight


class Decoding(nn.Module):
    """As torchvision's detectors are written: with a list for an argument, a plain class, and a cache."""

    def __init__(self):
        super().__init__()
        self.coder, self.anchors = Coder(2.0), [torch.ones(3)]

    def forward(self, images: list[torch.Tensor]):
        self.anchors = [each.to(images[0].dtype) for each in self.anchors]
        return self.coder.decode(images[0]) + self.anchors[0]


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Decoding()

    def forward(self, x):
        return self.inner([x])


def test_a_scripted_detector_is_led_to_a_wrapper_and_then_to_a_trace(tmp_path):
    convert(saved(torch.jit.script(Decoding()), tmp_path)).failed("unsupported_op", "images", "Wrap it")
    convert(saved(torch.jit.script(Wrapping()), tmp_path), inputs="x[2,3]").failed("unsupported_op", "Coder", "trace")
    convert(saved(torch.jit.trace(Wrapping(), X), tmp_path)).passed()
