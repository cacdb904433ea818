"""Save one architecture as its library does, convert the folder, and compare the result with the library's model."""

import numpy as np
import timm
import torch
import transformers

from tests.support import convert
from tests.sweep_huggingface.architectures import PICTURES, TIMM, TRANSFORMERS
from tests.sweep_huggingface.generation import generated_by, generated_by_the_library
from tests.sweep_huggingface.tiny import library_outputs, tiny_model, token_ids, with_lively_weights

RIGHT, WARNED, REFUSED, FAILED, WRONG = OUTCOMES = ("right", "warned", "refused", "failed the check", "silently wrong")
_EXTRACTORS = {
    "Wav2Vec2BertModel": transformers.SeamlessM4TFeatureExtractor,
    "WhisperForAudioClassification": lambda: transformers.WhisperFeatureExtractor(chunk_length=1),
}
# Each is a round of sizes that the trials do not have.
_SIZES = (
    {"batch": 1, "sequence": 4, "height": 57, "width": 102, "size": 96, "samples": 2777, "frames": 19, "choices": 5},
    {"batch": 5, "sequence": 43, "height": 160, "width": 96, "size": 128, "samples": 9001, "frames": 77, "choices": 2},
    {"batch": 2, "sequence": 70, "height": 33, "width": 33, "size": 64, "samples": 20000, "frames": 150, "choices": 3},
)


def save(name, folder):
    """Write the folder, and return a function that loads it afresh and gives the library's outputs for a feed."""
    if name in TIMM:
        torch.manual_seed(0)
        model = with_lively_weights(timm.create_model(name, num_classes=7))
        timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
        return lambda feed: {"logits": model(torch.from_numpy(feed["pixel_values"])).detach().numpy()}
    model = tiny_model(name, **TRANSFORMERS[name])
    if name in PICTURES:
        _adapt_batch_norms(model)
    model.save_pretrained(folder)
    if name in _EXTRACTORS:
        _EXTRACTORS[name]().save_pretrained(folder)
    elif "Detr" in name:
        transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(folder)
    return lambda feed: library_outputs(type(model).from_pretrained(folder, attn_implementation="eager"), feed)


def _adapt_batch_norms(model):
    """Give them the statistics of some pictures. With their first ones, a deep network's signal dies out."""
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.train().momentum = 1
    if any(each.training for each in model.modules()):
        with torch.no_grad():
            model(pixel_values=torch.randn(8, 3, 96, 96))
    model.eval()


def judge(name, folder):
    """The outcome, and what there is to say about it."""
    expected_for = save(name, folder)
    result = convert(folder)
    if result.error:
        return FAILED if result.error.code in ("validation_failed", "internal_error") else REFUSED, result.error.message
    warnings, compared = " ".join(result.report.warnings), 0
    if result.report.state:
        fault = _difference_in_generation(result, name, folder)
        return WARNED if warnings else WRONG if fault else RIGHT, f"{fault or result.report.triton} {warnings}"
    for number, sizes in enumerate(_SIZES):
        feed = _feed(result.report.inputs, sizes, number)
        try:
            expected = expected_for(feed)
        except (RuntimeError, ValueError, IndexError, AssertionError):  # The library takes no such sizes.
            continue
        compared += 1
        if fault := _difference(result, feed, expected):
            return WARNED if warnings else WRONG, f"{fault} at {sizes}. {warnings}"
    assert compared, "The library ran at none of the sizes."
    shapes = ", ".join(f"{spec.name}{spec.shape}" for spec in result.report.inputs).replace("'", "")
    return WARNED if warnings else RIGHT, f"{shapes} {warnings}"


def _difference_in_generation(result, name, folder):
    model = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")
    for prompt in (token_ids(1, 1), token_ids(1, 4), token_ids(3, 17, "left")):
        wanted, ours = (
            generated_by_the_library(model, prompt, 32),
            generated_by(result.output / "model.onnx", result.report.state, prompt, 32),
        )
        if not (np.array_equal(ours[0], wanted[0]) and np.allclose(ours[1], wanted[1], 1e-3, 1e-4)):
            return f"It generates otherwise from a prompt of {prompt['input_ids'].shape}"
    return None


def _feed(inputs, sizes, seed):
    random, feed = np.random.default_rng(seed), {}
    for spec in inputs:
        shape = [size if isinstance(size, int) else sizes.get(size, 3) for size in spec.shape]
        rows = token_ids(
            int(np.prod(shape[:-1])), shape[-1], "left" if seed == 2 and spec.shape[-1] == "sequence" else "right"
        )
        if spec.name in rows:
            array = rows[spec.name].reshape(shape)
        elif spec.name == "pixel_mask":
            array = np.ones(shape)
            array[1:, shape[1] * 2 // 3 :] = 0
        else:
            array = random.integers(0, 2, shape) if spec.name == "token_type_ids" else random.standard_normal(shape)
        feed[spec.name] = array.astype(spec.dtype)
    return feed


def _difference(result, feed, expected):
    try:
        actual = result.run(**feed)
    except Exception as error:
        return f"ONNX Runtime fails: {str(error)[:200]}"
    if actual.keys() != expected.keys():
        return f"The outputs are {list(actual)}, and not {list(expected)}"
    for name, wanted in expected.items():
        scale = np.abs(wanted[np.isfinite(wanted) & (np.abs(wanted) < 1e30)]).max(initial=0)
        if actual[name].shape != wanted.shape or not np.allclose(
            actual[name], wanted, 1e-3, 1e-4 * scale, equal_nan=True
        ):
            return f"{name} differs"
    return None
