"""Open the web page in Chromium."""

import contextlib

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}


@contextlib.contextmanager
def chromium(find_program):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"), args=flags)


@contextlib.contextmanager
def visit(browser, service, path="/", **settings):
    """Fails if a script does, or if anything is asked of another host. Such a request is never sent."""
    home, faults = str(service.http.base_url), []
    with browser.new_context(**settings) as context:
        context.route(
            lambda url: not url.startswith((home, "blob:")),
            lambda route: (faults.append(route.request.url), route.abort()),
        )
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("dialog", lambda dialog: faults.append(dialog.message) if dialog.type == "alert" else dialog.accept())
        page.goto(home + path)
        yield page
    assert faults == []


def expect_a_match(page):
    expect(page.locator(".verdict").get_by_role("status")).to_contain_text("It matches the original")


def choose(page, label, files):
    page.get_by_label(label, exact=True).set_input_files(files)


def downloaded(page, name, folder):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).first.click()
    download.value.save_as(folder / download.value.suggested_filename)
    return folder / name


def drop(page, name, content):
    dropping = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(dropping, [name, list(content)])
