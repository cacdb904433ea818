"""Hugging Face folders and uploaded code, through the manual's examples, the API and the page."""

import runpy

import keras
import numpy as np
import pytest
import timm
import torch
from playwright.sync_api import expect

from modelkiln.contract.steps import Confinement
from tests.conversion.hub_folders import bert_folder, encoded
from tests.conversion.sample_files import picture_folder
from tests.service.browser import choose, chromium, downloaded, expect_a_match, visit
from tests.service.harness import start_service
from tests.service.manual import examples_in, follow, run_example
from tests.service.uploads_with_code import LAYERS, X, contents, first_output, net_in
from tests.support import assert_close, noise
from tests.sweep_huggingface.tiny import library_outputs, with_lively_weights


@pytest.fixture(scope="module")
def trusting(tmp_path_factory, cannot_run):
    """A service as it starts by default, but that it allows code."""
    settings = {"allow_code": True, "preload_tensorflow": True, "preload_huggingface": True}
    with start_service(tmp_path_factory.mktemp("trusting"), **settings) as started:
        capabilities = started.http.get("/v1/capabilities").json()
        if not Confinement.model_validate(capabilities["sandbox"]).holds_code:
            cannot_run("this kernel has no complete sandbox")
        assert capabilities["code"]
        yield started


@pytest.fixture
def page(trusting, find_program):
    with chromium(find_program) as browser, visit(browser, trusting) as page:
        yield page


def test_the_examples_for_a_folder_run(trusting, find_program, tmp_path):
    find_program("curl")
    expected = library_outputs(bert_folder(tmp_path / "classifier"), encoded())["logits"]
    follow("huggingface", trusting, tmp_path)
    for result in ("converted/model.onnx", "model.onnx"):
        assert_close(first_output(tmp_path / result, **encoded()), expected)


def test_the_readme_leads_from_a_folder_to_an_int8_model_for_triton(trusting, find_program, tmp_path):
    find_program("curl"), find_program("jq")
    expected = library_outputs(bert_folder(tmp_path / "classifier"), encoded())["logits"]
    for example in examples_in("README")[-2:]:
        run_example(*example, trusting, tmp_path)
    served = tmp_path / "model_repository/model/1/model.onnx"
    assert served.read_bytes() == (tmp_path / "converted/model.int8.onnx").read_bytes()
    assert abs(first_output(served, **encoded()) - expected).max() < 0.1 * abs(expected).max()


def resnet_with_photographs(folder):
    """Write a tiny timm folder and some photographs. Returns the model's class for the second."""
    torch.manual_seed(0)
    model = with_lively_weights(timm.create_model("test_resnet", num_classes=8).eval())
    timm.models._hub.save_for_hf(model, folder / "resnet", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return int(model(transform(picture_folder(folder / "photos")[1])[None]).argmax())


def test_the_examples_with_photographs_run(trusting, find_program, tmp_path):
    find_program("curl"), find_program("jq")
    expected = resnet_with_photographs(tmp_path)
    assert follow("samples", trusting, tmp_path)[-1].strip() == str(expected)
    assert "from 4 pictures" in (tmp_path / "small" / "report.json").read_text()


def test_the_page_makes_int8_for_a_cpu_from_photographs(page, tmp_path):
    resnet_with_photographs(tmp_path)
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("Precision").select_option("int8")
    page.get_by_label("Made for").select_option("cpu")
    choose(page, "Add samples", sorted((tmp_path / "photos").iterdir()))
    choose(page, "Choose a folder", tmp_path / "resnet")
    expect_a_match(page)
    expect(page.locator("main")).to_contain_text("from 4 pictures")
    assert first_output(downloaded(page, "model.int8.onnx", tmp_path), noise(1, 3, 160, 160)).shape == (1, 8)


def test_the_examples_for_own_code_run(trusting, find_program, tmp_path):
    find_program("curl")
    expected = net_in(tmp_path)
    (tmp_path / "layers.py").write_text(LAYERS)
    keras.Sequential([keras.Input((4,)), runpy.run_path(tmp_path / "layers.py")["Cubed"]()]).save(
        tmp_path / "model.keras"
    )
    for_pytorch, for_keras, in_memory = examples_in("own-code")

    run_example(*for_pytorch, trusting, tmp_path)
    assert_close(first_output(tmp_path / "converted/model.onnx", X), expected)
    run_example(*for_keras, trusting, tmp_path)
    assert_close(first_output(tmp_path / "model.onnx", X), X**3)
    assert run_example(*in_memory, trusting, tmp_path).strip() == "converted/model.onnx"


def test_by_default_a_service_runs_no_code_and_says_what_would_allow_it(service, tmp_path):
    net_in(tmp_path)
    files = contents(tmp_path / "model.py", tmp_path / "checkpoint.pt")

    job = service.ended(service.submit(files, {"code": "model.py:Net", "inputs": "x[batch,4]"}))

    assert (job["error"]["code"], job["report"]["ran_code"]) == ("unsafe_model", False)
    assert "MODELKILN_ALLOW_CODE" in job["error"]["hint"]
    assert service.http.get("/v1/capabilities").json()["code"] is False


def test_the_page_takes_a_folder_and_offers_its_tokenizer(page, tmp_path):
    expected = library_outputs(bert_folder(tmp_path / "classifier"), encoded())["logits"]
    choose(page, "Choose a folder", tmp_path / "classifier")
    expect_a_match(page)
    assert_close(first_output(downloaded(page, "model.onnx", tmp_path), **encoded()), expected)
    tokenizer = downloaded(page, "tokenizer.json", tmp_path)
    assert tokenizer.read_bytes() == (tmp_path / "classifier/tokenizer.json").read_bytes()


def test_the_page_runs_code_and_says_so(page, tmp_path):
    expected = net_in(tmp_path)
    np.savez(tmp_path / "samples.npz", x=noise(8, 4))
    page.get_by_text("Options", exact=True).click()
    page.get_by_text("The model", exact=True).click()
    page.get_by_label("Run uploaded code").fill("model.py:Net")
    choose(page, "Add samples", tmp_path / "samples.npz")
    choose(page, "Choose files", [tmp_path / "model.py", tmp_path / "checkpoint.pt"])
    expect_a_match(page)
    expect(page.locator("main")).to_contain_text("Ran the uploaded code of model.py")
    assert_close(first_output(downloaded(page, "model.onnx", tmp_path), X), expected)
