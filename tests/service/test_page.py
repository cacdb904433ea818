"""The web page and the API's page, in Chromium."""

import subprocess
import sys

import onnx
import pytest
from playwright.sync_api import expect

from tests import onnx_models
from tests.service.browser import PHONE, choose, downloaded, drop, expect_a_match, visit
from tests.service.harness import start_service

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser, service):
    with visit(browser, service) as page:
        yield page


def upload(page, name, content):
    choose(page, "Choose files", {"name": name, "mimeType": "", "buffer": content})


def test_the_example_by_keyboard_gives_a_result_that_survives_a_reload_and_opens_in_netron(page):
    page.get_by_text("Drop a model").wait_for()
    for _ in range(7):
        page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Try an example")).to_be_focused()
    page.keyboard.press("Enter")
    expect_a_match(page)

    page.reload()

    for text in ("[batch, 28, 28, 1]", "keep_prob", "of the tolerance", "As exported", "would stop TensorRT"):
        expect(page.locator("main")).to_contain_text(text)
    for whose, operator in (("result", "Gemm"), ("original", "Conv2D")):
        page.get_by_role("button", name=f"View the {whose}").click()
        expect(page.frame_locator("iframe").locator("#canvas").get_by_text(operator, exact=True).first).to_be_visible()
        page.get_by_role("button", name="Close").click()


def test_names_stay_text_and_the_snippets_run(page, tmp_path, find_program):
    model, name = onnx.load_from_string(onnx_models.doubling()), f"it's {MARKUP};$(false).onnx"
    model.graph.input[0].name = model.graph.node[0].input[0] = f'"{MARKUP}\\'
    upload(page, name, model.SerializeToString())
    expect_a_match(page)
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    assert page.locator("main img").count() == 0

    (tmp_path / name).write_bytes(model.SerializeToString())
    find_program("curl")
    subprocess.run(
        ["sh", "-c", page.get_by_label("Repeat this job", exact=True).inner_text()], cwd=tmp_path, check=True
    )
    downloaded(page, "validation.npz", tmp_path)
    snippet = page.get_by_label("Run this model", exact=True).inner_text()
    assert (
        "array" in subprocess.run([sys.executable, "-c", snippet], cwd=tmp_path, capture_output=True, text=True).stdout
    )


def test_a_folder_with_two_models_becomes_a_choice_and_a_failure_can_be_rerun(page, tmp_path):
    for name, factor in (("first", 21), ("second", 22)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "m.onnx").write_bytes(onnx_models.doubling(factor))
    page.get_by_text("Options", exact=True).click()
    page.get_by_text("The model", exact=True).click()
    page.get_by_label("Outputs", exact=True).fill("y")
    choose(page, "Choose a folder", tmp_path)

    page.get_by_role("button", name="second/m.onnx").click()

    expect_a_match(page)
    outputs, further = page.get_by_label("Outputs", exact=True), page.get_by_label("Other options, as JSON")
    page.get_by_text("Run again with other options").click()
    outputs.fill("z")
    page.get_by_role("button", name="Run again").click()
    expect(page.locator(".verdict")).to_contain_text("The nearest: y")
    page.get_by_text("further options").click()
    further.fill("{oops")
    page.get_by_role("button", name="Run again").click()
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    further.fill("")
    outputs.fill("y")
    page.get_by_role("button", name="Run again").click()
    expect_a_match(page)


def test_a_dropped_file_shows_its_stages_and_log_and_can_be_cancelled_and_deleted(page):
    page.get_by_text("Drop a model").wait_for()
    drop(page, "endless.onnx", onnx_models.endless())
    expect(page.locator("[aria-current]")).to_have_text("Validate")
    expect(page.get_by_label("Log")).to_contain_text("Stage: export")

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("button", name="Cancel endless.onnx").click()
    page.get_by_role("button", name="Delete endless.onnx").click()

    expect(page.get_by_role("link", name="endless.onnx")).to_have_count(0)


def test_it_works_with_a_key_under_a_prefix_on_a_dark_phone(browser, tmp_path):
    with (
        start_service(tmp_path, api_keys="the-key", root_path="/kiln") as service,
        visit(browser, service, "/kiln", **PHONE) as page,
    ):
        for key, note in (("a wrong one", "kept in this browser"), ("the-key", "key is not known here")):
            expect(page.get_by_role("dialog")).to_contain_text(note)
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
        upload(page, f"{'a_long_name' * 9}.onnx", onnx_models.doubling())
        expect_a_match(page)

        onnx.checker.check_model(downloaded(page, "model.onnx", tmp_path))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert "the-key" not in page.content()
        page.get_by_role("button", name="View the result").click()
        expect(page.frame_locator("iframe").locator("#canvas").get_by_text("Mul", exact=True)).to_be_visible()


def test_a_file_can_be_uploaded_from_the_api_page(browser, service, tmp_path):
    (tmp_path / "model.onnx").write_bytes(onnx_models.doubling())
    with visit(browser, service, "/docs") as page:
        route = page.locator(".opblock", has_text="/v1/convert")
        route.locator(".opblock-summary").click()
        files = route.locator("tr[data-property-name=files]")
        files.wait_for()
        if not files.locator("input[type=file]").count():
            files.get_by_role("button", name="Add string item").click()
        files.locator("input[type=file]").first.set_input_files(tmp_path / "model.onnx")
        route.get_by_role("button", name="Execute").click()

        expect(route.get_by_role("link", name="Download file")).to_have_attribute("download", "model.onnx")
