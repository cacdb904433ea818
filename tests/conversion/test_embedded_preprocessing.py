"""`preprocess.embed`. The expected results come from the library's own processor and model, on real photographs."""

import zipfile
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms import functional

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.steps import MODEL, TRIALS, TRITON
from modelkiln.conversion.embed import graph
from tests.conversion.sample_files import photographs, picture_folder
from tests.onnx_models import saved
from tests.support import assert_close, convert, noise
from tests.sweep_huggingface.tiny import tiny_model, with_lively_weights

EMBED = {"embed": True}
DOUBLING = "g (float[{0}] x) => (float[{0}] y) {{ y = Add(x, x) }}"
PIXELS = "g (float[N,3,H,W] pixel_values) => (float[N,3,H,W] y) { y = Identity(pixel_values) }"


def as_decoded(picture):
    return np.atleast_3d(np.asarray(picture))[None]


def test_a_timm_model_takes_photographs_of_any_size_and_so_does_its_int8_form(tmp_path):
    model = with_lively_weights(timm.create_model("test_resnet", num_classes=8).eval())
    timm.models._hub.save_for_hf(model, tmp_path / "upload", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    picture_folder(tmp_path / "samples", 8)
    result = convert(
        tmp_path / "upload", tmp_path / "samples", preprocess=EMBED, precision="int8", target="cpu"
    ).passed()

    (spec,) = result.report.inputs
    assert (spec.name, spec.dtype, spec.shape) == (
        "pixel_values",
        "uint8",
        ["batch", "picture_height", "picture_width", 3],
    )
    reduced = onnxruntime.InferenceSession(result.output / "model.int8.onnx")
    for picture in photographs(4, seed=5):
        expected = model(transform(picture)[None]).detach().numpy()
        assert_close(result.only_output(as_decoded(picture)), expected, 1e-2 * expected.std())
        assert np.abs(reduced.run(None, {spec.name: as_decoded(picture)})[0] - expected).max() < 0.5 * expected.std()
    with zipfile.ZipFile(result.output / TRITON) as archive:
        assert "TYPE_UINT8" in archive.read("model/config.pbtxt").decode()
    with np.load(result.output / TRIALS) as trials:
        assert_close(result.only_output(trials["s0/in/pixel_values"]), trials["s0/out/logits"], 1e-4)


def test_a_transformers_model_agrees_with_its_processor_and_keeps_a_free_batch(tmp_path):
    model = tiny_model("ViTForImageClassification", num_hidden_layers=1, image_size=32, patch_size=16)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for each in (model, processor):
        each.save_pretrained(tmp_path / "upload")
    result = convert(tmp_path / "upload", preprocess=EMBED, precision="bf16").passed()
    pictures = [picture.resize((90, 70)) for picture in photographs(3)]
    expected = model(**processor(images=pictures, return_tensors="pt")).logits.detach().numpy()
    assert_close(result.only_output(np.stack(pictures)), expected, 1e-2 * expected.std())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CLIP", {"size": {"shortest_edge": 48}, "crop_size": {"height": 40, "width": 40}}),
        ("ConvNext", {"size": {"shortest_edge": 48}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", {"size": {"shortest_edge": 48}, "crop_size": {"height": 41, "width": 41}}),
        ("Bit", {"size": {"shortest_edge": 48}, "do_center_crop": False}),
    ],
)
def test_the_embedded_steps_give_a_processors_pixels(tmp_path, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path / "upload")
    saved(tmp_path / "upload", PIXELS)
    result = convert(tmp_path / "upload", preprocess=EMBED).passed()
    step = 1 / 255 / min(processor.image_std if processor.do_normalize else [1])
    for picture in photographs(5, seed=3):
        expected = processor(images=[picture], return_tensors="pt")["pixel_values"].numpy()
        actual = result.only_output(as_decoded(picture))
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < 2.01 * step
        assert abs((actual - expected).mean()) < 0.05 * step


def test_the_option_alone_may_say_the_steps_for_a_model_whose_batch_was_fixed(tmp_path):
    steps = {"resize": [12, 20], "crop": 8, "scale": "1/255", "mean": [0.1, 0.2, 0.3], "std": 0.5, "channels": "bgr"}
    result = convert(saved(tmp_path, DOUBLING.format("2,8,8,3"), opset=11), preprocess=steps | EMBED).passed()
    (picture,) = photographs(1)
    tensor = functional.to_tensor(functional.center_crop(functional.resize(picture, [12, 20]), 8)).flip(0)
    expected = 2 * functional.normalize(tensor, steps["mean"], [0.5]).permute(1, 2, 0)
    assert_close(result.only_output(as_decoded(picture))[0], expected, 4.1 / 255)


def test_a_grey_picture_that_is_smaller_than_the_crop_gets_a_border(tmp_path):
    result = convert(saved(tmp_path, DOUBLING.format("N,8,8")), preprocess={"crop": 8, "scale": 1} | EMBED).passed()
    picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 12))
    expected = 2 * functional.center_crop(functional.pil_to_tensor(picture), 8).to(torch.float32)
    assert_close(result.only_output(as_decoded(picture)), expected)


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("_resized", {"interpolation": "bicubic"}),
        ("_cropped", {"rounds_to_even": True}),
        ("_scaled", {"channels": "bgr"}),
        ("_scaled", {"mean": (0.501,)}),
        ("_scaled", {"scale": 1 / 256}),
    ],
)
def test_a_fault_in_the_embedded_steps_is_caught_and_leaves_the_plain_model(tmp_path, monkeypatch, step, fault):
    right = getattr(graph, step)
    monkeypatch.setattr(graph, step, lambda values, recipe, *rest: right(values, replace(recipe, **fault), *rest))
    steps = {"resize": 40, "crop": 32, "scale": "1/255", "mean": 0.5}
    result = convert(saved(tmp_path, DOUBLING.format("N,3,32,32")), preprocess=steps | EMBED)
    result.failed("validation_failed", "steps of 255")
    assert_close(result.only_output(noise(1, 3, 32, 32)), 2 * noise(1, 3, 32, 32))


def test_a_fault_in_joining_the_steps_to_the_model_is_caught(tmp_path, monkeypatch):
    right = graph.EmbedRecipePass.call

    def spoilt(self, model):
        result = right(self, model)
        if not self._alone:
            result.model.graph[-1].op_type = "Mul"
        return result

    monkeypatch.setattr(graph.EmbedRecipePass, "call", spoilt)
    result = convert(saved(tmp_path, DOUBLING.format("N,3,8,8")), preprocess={"scale": 1} | EMBED)
    result.failed("validation_failed", f"{MODEL} gives other results")


def test_a_processor_that_does_more_than_can_be_embedded_is_refused(tmp_path):
    transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 20}).save_pretrained(tmp_path / "upload")
    saved(tmp_path / "upload", PIXELS)
    convert(tmp_path / "upload", preprocess=EMBED).failed("needs_options", "DetrImageProcessor does more")
    text = "g (float[N,3,H,W] x, float[N,1,H,W] pixel_values) => (float[N,3,H,W] y) { y = Mul(x, pixel_values) }"
    convert(saved(tmp_path, text), preprocess={"scale": 1} | EMBED).failed("invalid_options", "x must have the size")


@pytest.mark.parametrize("other", ['"tensorrt": true', '"opset": 17'])
def test_options_that_rule_it_out_are_refused_at_once(other):
    with pytest.raises(ModelkilnError, match=r"preprocess\.embed"):
        Options.parse(f'{{"preprocess": {{"embed": true}}, {other}}}')
