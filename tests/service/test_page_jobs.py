"""Finding and following jobs in the web page, through a change of key and an outage."""

from playwright.sync_api import expect

from tests import onnx_models
from tests.service.browser import PHONE, expect_a_match, visit
from tests.service.harness import start_service


def give_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_jobs_are_found_by_name_label_and_status_and_rows_update_under_the_focus(browser, service):
    labels = {"labels": {"team": "harbour"}}
    service.ended(service.submit({"gulls/model.onnx": onnx_models.doubling(31)}, labels))
    service.ended(service.submit({"terns.onnx": b"not a model"}, labels))
    with visit(browser, service, "/#/jobs", **PHONE) as page:
        titles, words = page.locator("ul.jobs a"), page.get_by_label("File name or label")
        words.fill("GULL")
        expect(titles).to_have_text(["gulls"])
        page.get_by_role("button", name="team=harbour").click()
        expect(titles).to_have_text(["terns.onnx", "gulls"])
        page.get_by_label("Status").select_option("failed")
        expect(titles).to_have_text(["terns.onnx"])

        titles.first.focus()
        service.submit({"skuas.onnx": b"nor is this"}, labels)

        expect(titles).to_have_text(["skuas.onnx", "terns.onnx"])
        expect(titles.last).to_be_focused()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
        words.fill("albatross")
        expect(page.get_by_text("No job matches.")).to_be_visible()


def test_an_outage_is_announced_and_the_page_recovers(browser, service):
    with visit(browser, service, "/#/jobs") as page:
        page.get_by_label("File name or label").fill("meanwhile")
        page.context.set_offline(True)
        notice = page.locator("#away")
        expect(notice).to_be_visible()
        service.submit({"meanwhile.onnx": onnx_models.doubling(32)})

        page.context.set_offline(False)

        expect(notice).to_be_hidden()
        page.get_by_role("link", name="meanwhile.onnx").click()
        expect_a_match(page)


def test_another_key_sees_nothing_of_the_earlier_ones_even_by_going_back(browser, tmp_path):
    with start_service(tmp_path, api_keys="first-key,second-key") as service:
        service.submit({"secret.onnx": onnx_models.doubling()}, headers={"Authorization": "Bearer first-key"})
        with visit(browser, service, "/#/jobs") as page:
            give_key(page, "first-key")
            page.get_by_role("link", name="secret.onnx").click()
            expect_a_match(page)

            page.get_by_role("button", name="Change key").click()
            give_key(page, "“second-key”")
            expect(page.get_by_role("dialog")).to_contain_text("without quotation marks")
            give_key(page, "second-key")
            page.get_by_text("Drop a model").wait_for()
            page.go_back()

            expect(page.get_by_text("There are none yet.")).to_be_visible()
            assert "secret" not in page.content()
            page.get_by_role("button", name="Forget key").click()
            expect(page.get_by_role("dialog")).to_contain_text("kept in this browser")
