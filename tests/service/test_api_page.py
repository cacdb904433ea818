from playwright.sync_api import expect, sync_playwright

from tests import onnx_models


def test_a_file_can_be_uploaded_from_the_api_page_with_nothing_fetched_from_elsewhere(service, find_program, tmp_path):
    (tmp_path / "model.onnx").write_bytes(onnx_models.doubling())
    home, requested = str(service.http.base_url), []
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=find_program("chromium"), args=flags).new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.goto(f"{home}/docs")
        route = page.locator(".opblock", has_text="/v1/convert")
        route.locator(".opblock-summary").click()
        if not route.locator("tr[data-property-name=files] input[type=file]").count():
            route.get_by_role("button", name="Add string item").click()
        route.locator("tr[data-property-name=files] input[type=file]").set_input_files(tmp_path / "model.onnx")
        route.get_by_role("button", name="Execute").click()

        expect(route.get_by_role("link", name="Download file")).to_be_visible(timeout=60_000)
        assert route.get_by_role("link", name="Download file").get_attribute("download") == "model.onnx"
    assert all(url.startswith((home, "data:", "blob:")) for url in requested)
