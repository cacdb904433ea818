"""Hugging Face folders. The expected results come from the model that was saved, in its own library."""

import codecs
import os
import shutil
import zipfile
from collections import Counter

import pytest
import safetensors.torch
import sentence_transformers
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer import modules

from modelkiln.conversion.sources.pytorch.eager import exporter, recording
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from tests import onnx_models
from tests.conversion.hub_folders import LABELS, TEXTS, bert_folder, edit_json, encoded
from tests.support import assert_close, convert, noise
from tests.sweep_huggingface.tiny import library_outputs, tiny_model, token_ids, with_lively_weights


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "upload"


def assert_same(result, model, feed):
    actual, expected = result.run(**feed), library_outputs(model, feed)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_close(actual[name], array, 1e-4)


def inspected(folder, **options):
    outcome = convert(folder, step="inspect", **options).outcome
    assert not outcome.failure, outcome.failure
    return outcome.inspection


def shapes(report):
    return {spec.name: spec.shape for spec in report.inputs}


def triton_labels(result):
    with zipfile.ZipFile(result.output / "triton.zip") as archive:
        return archive.read("model/labels.txt").decode().splitlines()


def test_a_classifier_in_a_zip_needs_no_options_and_comes_with_its_tokenizer_and_labels(folder, tmp_path):
    model = bert_folder(folder)
    torch.save({"epochs": 3}, folder / "training_args.bin")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + (folder / "config.json").read_bytes())
    shutil.make_archive(tmp_path / "model", "zip", tmp_path, "upload")

    result = convert(tmp_path / "model.zip", validation={"strict": True}).passed()

    assert (result.report.format, result.report.library, result.report.warnings) == ("pytorch", "transformers", [])
    assert shapes(result.report) == {name: ["batch", "sequence"] for name in encoded()}
    for side in ("left", "right"):
        assert_same(result, model, encoded(padding_side=side, text_pair=["a", "b c"]))
    assert (result.output / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert triton_labels(result) == list(LABELS.values())


def test_sharded_weights_other_names_and_a_fixed_length(folder):
    model = bert_folder(folder, "BertForTokenClassification", saving={"max_shard_size": "5KB"})
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    inputs = "input_ids[batch,16],attention_mask[batch,16],token_type_ids[batch,16]"

    result = convert(folder, inputs=inputs, rename_outputs={"logits": "tags"}).passed()

    feed = token_ids(3, 16) | {"token_type_ids": token_ids(3, 16)["attention_mask"]}
    assert_close(result.only_output(**feed), library_outputs(model, feed)["logits"], 1e-4)
    assert result.report.class_labels == {"tags": list(LABELS.values())}
    next(folder.glob("model-00002-*")).unlink()
    convert(folder).failed("missing_files", "model-00002-")


def test_pickled_weights_are_read_only_if_they_are_plain_tensors(folder, tmp_path):
    class Spy:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = bert_folder(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert inspected(folder).library == "transformers"

    torch.save(model.state_dict() | {"spy": Spy()}, folder / "pytorch_model.bin")
    convert(folder).failed("unsafe_model", "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


def test_a_head_without_weights_is_refused_and_never_filled_in(folder):
    bert_folder(folder, "BertForMaskedLM")
    convert(folder, task="text-classification").failed("missing_files", "classifier.weight", "logits")


def test_a_task_takes_another_head_and_leaves_out_a_pooler_that_has_no_weights(folder):
    model = bert_folder(folder, "BertForMaskedLM")
    result = convert(folder, task="feature-extraction").passed()
    assert (result.report.warnings, "pooler_output is left out" in result.said) == ([], True)
    assert_same(result, model.bert, encoded())


@pytest.mark.parametrize(
    ("change", "mention"),
    [({"architectures": ["BertModel"]}, "classifier.bias"), ({"num_hidden_layers": 1}, "encoder.layer.1")],
)
def test_weights_that_are_left_over_get_a_warning(folder, change, mention):
    bert_folder(folder, num_hidden_layers=2)
    edit_json(folder / "config.json", **change)
    assert mention in " ".join(inspected(folder).warnings)


def test_a_batch_norms_count_of_training_steps_is_no_weight(folder):
    weights = bert_folder(folder).state_dict() | {"bert.embeddings.norm.num_batches_tracked": torch.tensor(9)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert convert(folder).passed().report.warnings == []


def test_other_weights_beside_the_folders_own_get_a_warning_and_can_be_chosen(folder):
    model = bert_folder(folder)
    with torch.no_grad():
        model.classifier.bias += 1
    save_file(model.state_dict(), folder / "best.safetensors")
    assert "best.safetensors" in " ".join(inspected(folder).warnings)
    assert_same(convert(folder, weights="best.safetensors").passed(), model, encoded())


def without(name):
    return lambda folder: (folder / name).unlink()


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content(folder) if callable(content) else content)


@pytest.mark.parametrize(
    ("spoil", "code", "mention"),
    [
        (without("model.safetensors"), "missing_files", "model.safetensors"),
        (without("config.json"), "missing_files", "config.json"),
        (
            written("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
            "unrecognized_model",
            "git lfs",
        ),
        (
            written("model.safetensors", lambda at: (at / "model.safetensors").read_bytes()[:-99]),
            "corrupt_model",
            "model.safetensors",
        ),
        (written("config.json", b'{"model_type": "bert", '), "corrupt_model", "config.json"),
        (configured(intermediate_size=8), "corrupt_model", "intermediate.dense"),
        (configured(model_type="bert-of-tomorrow"), "unsupported_op", "bert-of-tomorrow"),
        (configured(architectures=["MyBert"]), "unsupported_op", "MyBert"),
        (configured(quantization_config={"quant_method": "gptq"}), "unsupported_op", "gptq"),
        (configured(model_type="mine", auto_map={"AutoModel": "mine.Mine"}), "unsafe_model", "MODELKILN_ALLOW_CODE"),
    ],
)
def test_a_folder_that_cannot_be_converted_is_refused_by_its_cause(folder, spoil, code, mention):
    bert_folder(folder)
    spoil(folder)
    convert(folder).failed(code, mention)


@pytest.mark.parametrize(
    ("task", "mention"), [("text-clasification", "text-classification"), ("object-detection", "fill-mask")]
)
def test_a_task_that_does_not_fit_names_those_that_do(folder, task, mention):
    bert_folder(folder)
    convert(folder, task=task).failed("invalid_options", mention)


def test_generation_with_an_encoder_is_refused_by_name_and_its_encoder_is_offered(folder):
    tiny_model("T5ForConditionalGeneration", num_heads=2, num_layers=1).save_pretrained(folder)
    error = convert(folder).failed("unsupported_op", "T5ForConditionalGeneration", "encoder-decoder").error
    assert error.details["suggested_options"] == [{"task": "feature-extraction"}]


def test_a_folder_wins_over_its_checkpoints_and_over_several_exports_but_not_over_one(folder):
    bert_folder(folder), bert_folder(folder / "checkpoint-500")
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(onnx_models.doubling())
    assert inspected(folder).format == "onnx"
    assert inspected(folder, model="config.json").library == "transformers"
    (folder / "onnx/model_O2.onnx").write_bytes(onnx_models.doubling())
    assert "Converted config.json" in inspected(folder).warnings[0]


@pytest.fixture
def embedder(folder, tmp_path):
    bert_folder(tmp_path / "body", "BertModel")
    parts = [modules.Transformer(str(tmp_path / "body")), modules.Pooling(16, "mean"), modules.Dense(16, 6)]
    model = sentence_transformers.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def test_a_sentence_transformer_includes_its_pooling_dense_layer_and_normalisation(folder, embedder):
    result = convert(folder).passed()
    assert (result.report.library, result.report.warnings) == ("sentence-transformers", [])
    assert_close(result.run(**encoded())["sentence_embedding"], embedder.encode(TEXTS))


def test_a_sentence_transformer_gets_no_default_for_what_it_lacks(folder, embedder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "query.bias" not in name}, folder / "model.safetensors")
    convert(folder).failed("missing_files", "query.bias")
    edit_json(folder / "2_Dense/config.json", activation_function="mine.Swish")
    convert(folder).failed("unsafe_model", "mine.Swish")
    shutil.rmtree(folder / "1_Pooling")
    convert(folder).failed("missing_files", "1_Pooling/config.json")


def test_a_sparse_encoder_keeps_as_many_values_as_its_folder_says(folder, tmp_path):
    bert_folder(tmp_path / "body", "BertForMaskedLM")
    model = sentence_transformers.SparseEncoder(str(tmp_path / "body"), device="cpu", max_active_dims=4)
    model.save(str(folder), create_model_card=False)
    assert_close(convert(folder).passed().only_output(**encoded()), model.encode(TEXTS).to_dense(), 1e-4)


def test_a_sentence_transformers_routes_and_prompts_are_named(folder, tmp_path):
    bert_folder(tmp_path / "body", "BertModel")
    router = modules.Router.for_query_document([modules.Dense(16, 6)], [modules.Dense(16, 6)])
    parts = [modules.Transformer(str(tmp_path / "body")), modules.Pooling(16), router]
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu", prompts={"query": "find: "})
    model.save(str(folder), create_model_card=False, safe_serialization=False)
    result = convert(folder).passed()
    (warning,) = result.report.warnings
    assert ("the routes query, document" in warning, "'find: ' for query" in result.said) == (True, True)
    assert_close(result.run(**encoded())["sentence_embedding"], model.encode(TEXTS), 1e-4)


def test_a_cross_encoder_brings_its_labels(folder, tmp_path):
    bert_folder(tmp_path / "body")
    sentence_transformers.CrossEncoder(str(tmp_path / "body"), device="cpu").save(str(folder), create_model_card=False)
    assert triton_labels(convert(folder).passed()) == list(LABELS.values())


@pytest.mark.parametrize(
    ("head", "settings", "mention"),
    [
        ("LlamaForSequenceClassification", {"pad_token_id": None}, "padded on the right"),
        ("BertForSequenceClassification", {"vocab_size": 20}, "and the model only 20"),
    ],
)
def test_text_that_the_model_would_mistreat_gets_a_warning(folder, head, settings, mention):
    bert_folder(folder, head, **settings)
    report = convert(folder).passed().report
    (warning,) = report.warnings
    assert (mention in warning, shapes(report)["input_ids"]) == (True, ["batch", "sequence"])


def test_weights_that_were_saved_from_inside_a_wrapper_are_refused_by_that_cause(folder):
    weights = bert_folder(folder).state_dict()
    save_file({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, folder / "model.safetensors")
    convert(folder).failed("corrupt_model", "torch.compile")


def test_a_processor_is_not_used_for_channels_that_no_picture_has(folder):
    tiny_model("ViTForImageClassification", num_hidden_layers=1, num_channels=4).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    assert shapes(inspected(folder)) == {"pixel_values": ["batch", 4, 32, 32]}


@pytest.mark.parametrize(
    ("name", "trained", "loaded", "mention"),
    [
        ("test_resnet", {"num_classes": 3}, {"num_classes": 5}, "fc.weight is [3,"),
        ("test_vit", {"img_size": 64}, {}, "pos_embed is [1, 17,"),
    ],
)
def test_weights_that_timm_would_redraw_or_resample_are_refused(folder, name, trained, loaded, mention):
    timm.models._hub.save_for_hf(timm.create_model(name, **trained), folder, safe_serialization=True)
    edit_json(folder / "config.json", model_args=loaded)
    convert(folder).failed("corrupt_model", mention)


def test_a_pooling_that_timms_loader_ignores_gets_a_warning(folder):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", global_pool="max"), folder, safe_serialization=True)
    assert inspected(folder).warnings == []
    edit_json(folder / "config.json", model_args={})
    (warning,) = inspected(folder).warnings
    assert "has 'max' as `global_pool`" in warning


def test_a_timm_folder_takes_any_picture_size_and_brings_its_labels(folder):
    model = with_lively_weights(timm.create_model("test_resnet", num_classes=3))
    timm.models._hub.save_for_hf(
        model, folder, model_config={"label_names": list(LABELS.values())}, safe_serialization=True
    )

    result = convert(folder).passed()

    assert (result.report.library, shapes(result.report)) == ("timm", {"pixel_values": ["batch", 3, "height", "width"]})
    assert_close(result.only_output(pixels := noise(2, 3, 50, 71)), model(torch.from_numpy(pixels)).detach(), 1e-4)
    assert triton_labels(result) == list(LABELS.values())


def test_a_picture_size_that_the_model_insists_on_stays_fixed(folder):
    tiny_model("ViTForImageClassification", num_hidden_layers=1).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    assert shapes(inspected(folder)) == {"pixel_values": ["batch", 3, 32, 32]}
    assert "cannot become" in convert(folder, inputs="pixel_values[1,3,64,64]").failed("invalid_options").error.message


def test_the_runs_that_find_the_inputs_are_not_made_again_but_for_the_test_of_randomness(folder, monkeypatch):
    tiny_model("ViTForImageClassification", num_hidden_layers=1).save_pretrained(folder)
    usual, feeds = EagerModel.run, []
    monkeypatch.setattr(EagerModel, "run", lambda model, feed: feeds.append(feed["pixel_values"]) or usual(model, feed))
    convert(folder).passed()
    counts = Counter((len(pixels), pixels.tobytes()) for pixels in feeds if pixels.shape[2:] == (32, 32))
    assert [(rows, count) for (rows, _), count in counts.items() if count > 1] == [(3, 2)]


def test_a_model_that_masks_patches_at_random_is_not_passed(folder):
    tiny_model("ViTMAEModel", num_hidden_layers=1).save_pretrained(folder)
    validation = convert(folder).report.validation
    assert (validation.verdict, "each time it runs" in validation.reason) == ("not_run", True)


def test_an_export_that_is_wrong_at_an_odd_number_of_frames_is_not_passed(folder):
    frames = {"conv_stride": (10, 8), "conv_kernel": (10, 8), "conv_dim": (8, 8), "num_hidden_layers": 1}
    tiny_model("SEWForCTC", **frames).save_pretrained(folder)
    convert(folder).failed("validation_failed", "another number of frames")


def test_two_towers_have_a_batch_each(folder):
    tiny_model("CLIPModel").save_pretrained(folder)
    assert {name: shape[0] for name, shape in shapes(inspected(folder)).items()} == {
        "input_ids": "batch",
        "attention_mask": "batch",
        "pixel_values": "image_batch",
    }


def _ignoring(name):
    return lambda tensors: tensors | {name: tensors[name] * 0 + (name == "attention_mask")}


def _padding_on_the_right(tensors):
    return tensors | {"attention_mask": tensors["attention_mask"].sort(descending=True).values}


@pytest.mark.parametrize("fault", [_ignoring("attention_mask"), _ignoring("token_type_ids"), _padding_on_the_right])
def test_an_export_that_mistreats_an_input_fails_the_check(folder, monkeypatch, fault):
    bert_folder(folder)
    usual = recording._Flat.forward

    def forward(flat, *tensors):
        return usual(flat, *fault(dict(zip(flat._inputs, tensors, strict=True))).values())

    monkeypatch.setattr(recording._Flat, "forward", forward)
    monkeypatch.setattr(exporter.EagerExporter, "fusions", ())
    monkeypatch.setattr(exporter, "_TORCHSCRIPT", "constant folding")
    monkeypatch.setattr(recording, "Captured", None)
    convert(folder).failed("validation_failed")


def test_an_export_that_lacks_a_long_attention_window_is_kept_to_a_length_within_it(folder, monkeypatch):
    tiny_model("MistralModel", sliding_window=300, max_position_embeddings=2000, num_hidden_layers=1).save_pretrained(
        folder
    )
    usual = recording.trace

    def trace(model, example):
        with monkeypatch.context() as patch:
            patch.setattr(model.module.config, "sliding_window", None)
            return usual(model, example)

    monkeypatch.setattr(recording, "trace", trace)
    monkeypatch.setattr(recording, "Captured", None)
    report = convert(folder).report
    assert report.inputs[0].shape == ["batch", 128]
    (fixing,) = (edit for edit in report.edits if edit.kind == "resized")
    assert (fixing.status, "long ids" in fixing.evidence) == ("assumed", True)
