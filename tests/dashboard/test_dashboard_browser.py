"""The dashboard in a real browser. Any error in its console fails a test, as a breach of the
content security policy would cause."""

import os
import shutil
import signal
import subprocess

import pytest
from helpers import Process
from playwright.sync_api import expect, sync_playwright
from web import bury, serving

from tickwright.dashboard import dashboard
from tickwright.messages import Entry

expect.set_options(timeout=20_000)


@pytest.fixture
def new_page():
    """Not for longer than a test: Playwright keeps an event loop running in this thread."""
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is missing: apt-get install chromium")
    errors = []

    def note(message):
        if message.type == "error" and "503" not in message.text:
            errors.append(message.text)

    def new_page(**options):
        page = browser.new_page(**options)
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error.message))
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield new_page
        browser.close()
    assert errors == []


@pytest.fixture
def site(system):
    with serving(dashboard(system, authorize=bool)) as url:
        yield url


def test_a_refresh_keeps_the_scroll_the_selection_and_the_typing(site, system, new_page):
    system.backlog.publish_many(Entry(f"queue-{n:02}", "k") for n in range(45))
    page = new_page(viewport={"width": 1100, "height": 500})
    page.goto(f"{site}/queues")
    page.get_by_label("Name").fill("half a wor")
    page.get_by_role("link", name="queue-30").select_text()
    page.mouse.wheel(0, 600)
    row = page.get_by_role("row").filter(has_text="queue-30")

    system.backlog.publish_many([Entry("queue-30", "k")] * 776)  # which moves it to the top
    expect(row).to_contain_text("777")
    expect(page.get_by_role("row").nth(1)).to_contain_text("queue-30")
    assert page.evaluate("getSelection().toString()") == "queue-30"
    assert page.evaluate("scrollY") > 500
    expect(page.get_by_label("Name")).to_have_value("half a wor")

    page.goto(f"{site}/queue?queue=queue-00")
    page.get_by_label("Running", exact=True).press_sequentially("12")
    system.backlog.publish_many([Entry("queue-00", "k")] * 554)
    expect(page.get_by_role("link", name="Depth")).to_contain_text("555")
    page.keyboard.type("3\n")
    expect(page.get_by_role("status")).to_have_text("Saved the settings of 1 queue.")
    assert system.backlog.settings("queue-00").running == 123
    assert page.url == f"{site}/queue?queue=queue-00"


def test_by_keyboard_alone_from_the_problem_to_its_end(site, system, new_page):
    bury(system, "emails", "k", "<img src=x onerror=alert(1)>")
    page = new_page()
    page.goto(site)
    for label in ("1 dead letter in emails", "Discard all", "Discard 1 dead letter"):
        expect(page.get_by_text(label).last).to_be_visible()
        for _ in range(25):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText").startswith(label):
                break
        with page.expect_navigation():
            page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Discarded 1 dead letter.")
    assert system.backlog.dead("emails") == []


def test_the_viewers_zone_and_theme_and_a_strict_policy(site, system, new_page):
    system.timers.set("q", "sales", cron="0 7 * * *", tz="Europe/Berlin")
    page = new_page(timezone_id="Asia/Tokyo", locale="en-GB", color_scheme="dark")
    policy = page.goto(f"{site}/timers").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.locator("time")).to_have_text("1 Jan 2040, 15:00:00 GMT+9")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 24)")
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 250)")


def test_a_store_that_is_down_is_said_so_and_the_page_recovers(own_redis, new_system, new_page):
    system = new_system(own_redis.url)
    with serving(dashboard(system, authorize=bool)) as site:
        watching, arriving = new_page(), new_page()
        watching.goto(f"{site}/queues")
        own_redis.kill()
        expect(watching.get_by_role("alert")).to_contain_text("The store is unavailable")
        assert arriving.goto(f"{site}/queues").status == 503
        expect(arriving.get_by_role("heading")).to_have_text("The store is unavailable")
        own_redis.start()
        new_system(own_redis.url).backlog.publish("back-again", "k")
        for page in (watching, arriving):
            expect(page.get_by_role("link", name="back-again")).to_be_visible()
            expect(page.get_by_role("alert")).to_be_hidden()
            page.close()


def test_the_demonstration_is_alive_and_fits_a_phone(new_page, tmp_path):
    words = ["tickwright.cli", "dashboard", "--demo", "--port", 0]
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with Process("-m", *words, stderr=subprocess.PIPE, env=environment) as process:
        page = new_page(viewport={"width": 360, "height": 740})
        page.goto(process.stdout.readline().strip())
        for problem in ("dead letters in webhooks", "1 spot parked", "1 file in quarantine"):
            expect(page.get_by_text(problem)).to_be_visible()
        depth = page.get_by_role("link", name="Tasks in queues")
        expect(depth).not_to_have_text(depth.text_content())

        sections = page.get_by_role("navigation", name="Sections").get_by_role("link")
        for index in range(sections.count()):
            expect(sections.nth(index)).to_be_in_viewport(ratio=1)
            sections.nth(index).click()
            expect(sections.nth(index)).to_have_attribute("aria-current", "page")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.close()
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
    assert list(temporary.iterdir()) == []
