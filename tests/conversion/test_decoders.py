"""Language models, with their key-value cache as state."""

import numpy as np
import pytest
import torch

from modelkiln.conversion.sources.pytorch.huggingface import cache
from tests.support import assert_close, build, convert
from tests.sweep_huggingface.architectures import DECODERS
from tests.sweep_huggingface.generation import generated_by, generated_by_the_library
from tests.sweep_huggingface.tiny import tiny_model, token_ids


def saved(tmp_path, name, **settings):
    model = tiny_model(name, **DECODERS[name] | settings, attn_implementation="eager")
    model.save_pretrained(tmp_path / "folder")
    return model, tmp_path / "folder"


def assert_generates_alike(converted, model, prompt, artifact="model.onnx", tolerance=1e-5):
    tokens, scores = generated_by(converted.output / artifact, converted.report.state, prompt, 32)
    wanted = generated_by_the_library(model, prompt, 32)
    np.testing.assert_array_equal(tokens, wanted[0])
    assert_close(scores, wanted[1], tolerance)


def test_one_graph_with_one_copy_of_the_weights_generates_from_an_empty_cache_and_builds(tmp_path):
    model, folder = saved(tmp_path, "GPT2LMHeadModel", vocab_size=4000)
    options = {"tensorrt": {"check": True}, "precision": "fp16"}
    converted = convert(folder, **options).passed()

    assert_generates_alike(converted, model, token_ids(3, 9, "left"))
    assert converted.names("inputs")[:3] == ["input_ids", "attention_mask", "past_key_values.0.key"]
    assert np.load(converted.output / "initial_state.npz")["past_key_values.1.value"].shape == (1, 2, 0, 8)
    weights = sum(weight.numel() for weight in model.parameters())
    assert sum(np.prod(each.dims) for each in converted.model.graph.initializer) < 1.05 * weights
    assert converted.report.reduction.validation.longest_sequence > 1

    report = build(converted, **options).passed().report
    profile = report.engine.profiles[0]
    assert (report.engine.built, report.readiness.ready, report.warnings) == (True, True, [])
    assert (profile["past_key_values.0.key"].min, profile["input_ids"].opt) == ([1, 2, 0, 8], [4, 1])
    assert profile["past_key_values.0.key"].max == [8, 2, model.config.n_positions, 8]


def test_grouped_heads_and_a_sliding_window_keep_a_small_cache_and_a_profile_sets_the_context(tmp_path):
    model, folder = saved(tmp_path, "MistralForCausalLM")
    lengths = {"input_ids": [1, 1, 16], "attention_mask": [1, 20, 50]}
    profile = {
        name: dict(zip(("min", "opt", "max"), ([1, at] for at in own), strict=True)) for name, own in lengths.items()
    }
    converted = convert(folder, tensorrt={"profiles": [profile]}).passed()

    assert_generates_alike(converted, model, token_ids(2, 4, "left"))
    first = dict(np.load(converted.output / "initial_state.npz"))
    assert converted.run(**token_ids(1, 30), **first)["present.0.key"].shape == (1, 2, 5, 8)
    assert "cache holds up to 50 tokens" in converted.said


@pytest.mark.parametrize("fault", ["swapped", "short window"])
def test_a_fault_in_the_cache_fails_the_check(tmp_path, monkeypatch, fault):
    update = cache._TensorLayer.update

    def faulty(layer, *given, **named):
        results = update(layer, *given, **named)
        is_swapped = fault == "swapped"
        layer.keys, layer.values = (layer.values, layer.keys) if is_swapped else (each[:, :, -4:] for each in results)
        return results

    monkeypatch.setattr(cache._TensorLayer, "update", faulty)
    _, folder = saved(tmp_path, "MistralForCausalLM", num_hidden_layers=1)
    convert(folder, optimize=False).failed("validation_failed", "on call 2 of")


def test_another_kind_of_cache_is_refused_by_name_and_the_model_converts_without_it(tmp_path):
    model, folder = saved(tmp_path, "Lfm2ForCausalLM")
    error = convert(folder).failed("unsupported_op", "LinearAttentionLayer").error
    assert error.details["suggested_options"] == [{"use_cache": False}]

    converted, feed = convert(folder, use_cache=False).passed(), token_ids(2, 7)
    assert (converted.report.state, converted.names("inputs")) == ([], ["input_ids", "attention_mask"])
    expected = model(**{name: torch.from_numpy(array) for name, array in feed.items()}).logits
    assert_close(converted.only_output(**feed), expected.detach())


def test_a_recurrent_language_model_is_refused_by_name(tmp_path):
    error = convert(saved(tmp_path, "MambaForCausalLM")[1]).failed("unsupported_op", "MambaForCausalLM keeps").error
    assert "suggested_options" not in error.details
