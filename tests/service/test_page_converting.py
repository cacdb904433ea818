"""Uploads, reruns and results in the web page."""

import io
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest
from playwright.sync_api import expect

from tests import onnx_models
from tests.conversion.sample_files import picture_folder
from tests.service.browser import PHONE, choose, downloaded, drop, expect_a_match, visit

TEXT_GRAPH = """# Written by hand.
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: -1 } dim { size: 3 } } } } }
node { name: "y" op: "Softsign" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""


@pytest.fixture
def page(browser, service):
    with visit(browser, service) as page:
        page.get_by_text("Drop a model").wait_for()
        yield page


def dense():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }'
    )
    weights = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def samples():
    content = io.BytesIO()
    np.savez(content, x=np.random.default_rng(1).normal(size=(64, 32)).astype(np.float32))
    return content.getvalue()


def file(name, content):
    return {"name": name, "mimeType": "", "buffer": content}


def run_snippet(page, label, folder):
    program = [sys.executable, "-c"] if label == "Run this model" else ["sh", "-c"]
    snippet = page.get_by_label(label, exact=True).inner_text()
    return subprocess.run([*program, snippet], cwd=folder, capture_output=True, text=True, timeout=120)


def test_dropped_samples_wait_for_the_model_and_each_file_has_its_own_figures(browser, service, tmp_path):
    (tmp_path / "dense.onnx").write_bytes(dense().SerializeToString())
    (tmp_path / "rows.npz").write_bytes(samples())
    with visit(browser, service, **PHONE) as page:
        page.get_by_text("Options", exact=True).click()
        page.get_by_label("Precision").select_option("int8")
        page.get_by_label("Made for").select_option("cpu")
        drop(page, "rows.npz", samples())
        expect(page.get_by_text("1 sample file will go with the model")).to_be_visible()
        choose(page, "Choose files", tmp_path / "dense.onnx")
        expect_a_match(page)

        report = service.job({"id": page.url.rsplit("/", 1)[1]})["report"]
        for name, check in (("model.onnx", report), ("model.int8.onnx", report["reduction"])):
            cells = page.locator(".models tr", has_text=name).locator("td, th").all_inner_texts()
            assert cells[1] == "passed"
            assert float(cells[2]) == pytest.approx(check["validation"]["outputs"][0]["max_abs_error"], rel=0.06)
        expect(page.locator("main svg").first).to_contain_text("int8")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]

        assert run_snippet(page, "Repeat this job", tmp_path).returncode == 0
        repeated = (tmp_path / "model.int8.onnx").read_bytes()
        assert downloaded(page, "model.int8.onnx", tmp_path).read_bytes() == repeated


def test_a_missing_file_and_then_samples_are_added_without_another_upload(page, tmp_path):
    onnx.save(dense(), tmp_path / "split.onnx", save_as_external_data=True, location="split.data")
    choose(page, "Choose files", tmp_path / "split.onnx")
    expect(page.locator(".verdict")).to_contain_text("Part of the model is missing")
    failure = run_snippet(page, "Repeat this job", tmp_path)
    assert (failure.returncode, "missing_files" in failure.stdout) == (1, True)

    choose(page, "Add the missing files", tmp_path / "split.data")
    expect_a_match(page)
    page.get_by_text("Run again with other options").click()
    choose(page, "Add samples", file("rows.npz", samples()))
    page.get_by_role("button", name="Run again").click()

    expect(page.locator(".verdict")).to_contain_text("on your samples")


def test_a_hint_with_options_becomes_words_and_buttons(page, service, tmp_path):
    graph = "g (float[N, 8, 8, 3] x) => (float[N, 8, 8, 3] y) { y = Tanh(x) }"
    picture_folder(tmp_path / "photos", 2)
    page.get_by_text("Options", exact=True).click()
    choose(page, "Add samples", sorted((tmp_path / "photos").iterdir()))
    choose(page, "Choose files", onnx_models.saved(tmp_path, graph))
    buttons = page.locator(".verdict").get_by_role("button", name="1/255")
    expect(buttons.first).to_be_visible()
    assert '{"' in service.job({"id": page.url.rsplit("/", 1)[1]})["error"]["hint"]
    assert "{" not in page.locator(".verdict").inner_text()

    buttons.first.click()

    expect_a_match(page)
    assert service.job({"id": page.url.rsplit("/", 1)[1]})["options"]["preprocess"]["scale"] == pytest.approx(1 / 255)


def test_a_double_click_makes_one_job(page, service):
    def examples():
        return len(service.http.get("/v1/jobs", params={"search": "digits.pb"}).json()["items"])

    before = examples()
    page.get_by_role("button", name="Try an example").dblclick()
    expect_a_match(page)
    assert examples() == before + 1


def test_an_upload_can_be_cancelled_at_once_and_goes_on_behind_another_view(page):
    held = []
    page.route("**/v1/jobs", lambda route: held.append(route))
    choose(page, "Choose files", file("given-up.onnx", onnx_models.doubling(41)))
    page.get_by_role("button", name="Cancel the upload").click()
    expect(page.get_by_text("Uploading")).to_have_count(0)
    page.wait_for_timeout(200)
    held.clear()

    choose(page, "Choose files", file("behind.onnx", onnx_models.doubling(42)))
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
    asks = """() => !dispatchEvent(new Event("beforeunload", {cancelable: true}))"""
    assert page.evaluate(asks)
    held.pop().continue_()

    expect(page.locator("#sending")).to_contain_text("behind.onnx has been uploaded")
    assert not page.evaluate(asks)
    expect(page.get_by_role("link", name="given-up.onnx")).to_have_count(0)


def test_what_the_deployment_cannot_do_is_off_and_says_why(page):
    page.get_by_text("Options", exact=True).click()
    page.get_by_text("The model", exact=True).click()
    expect(page.get_by_label("Run uploaded code")).to_be_disabled()
    expect(page.get_by_role("option", name="Build one")).to_have_attribute("disabled", "")
    for reason in ("does not run uploaded code", "No worker has a GPU"):
        expect(page.get_by_text(reason)).to_be_visible()


def test_the_snippets_of_a_bf16_model_and_of_an_inspection_run(page, service, tmp_path):
    content = dense().SerializeToString()
    (tmp_path / "model.onnx").write_bytes(content)
    inspected = service.post("/v1/inspect", content).json()
    page.goto(f"{page.url}#/jobs/{service.http.get('/v1/jobs').json()['items'][0]['id']}")
    assert inspected["inputs"][0]["name"] == "x"
    assert '"format":"onnx"' in run_snippet(page, "Repeat this job", tmp_path).stdout

    page.get_by_label("Precision").select_option("bf16")
    page.get_by_role("button", name="Run again").click()
    page.get_by_label("Run this model", exact=True).wait_for()
    downloaded(page, "validation.npz", tmp_path)
    assert "array" in run_snippet(page, "Run this model", tmp_path).stdout


def test_a_zipped_text_graph_is_drawn_and_back_and_escape_close_the_viewer(page):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("about.txt", "A graph in text form.")
        archive.writestr("export/graph.pbtxt", TEXT_GRAPH)
    choose(page, "Choose files", file("text.zip", content.getvalue()))
    expect_a_match(page)

    for close in (page.go_back, lambda: page.keyboard.press("Escape")):
        page.get_by_role("button", name="View the original").click()
        node = page.frame_locator("iframe").locator("#canvas").get_by_text("Softsign", exact=True).first
        expect(node).to_be_visible()
        close()
        expect(page.locator("iframe")).to_have_count(0)
        expect_a_match(page)
