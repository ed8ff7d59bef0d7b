"""Real browsers. Any error in their console fails a test, as a breach of the policy would cause."""

import os
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from web import serving

from tickwright.dashboard import dashboard

expect.set_options(timeout=20_000)

# The pages refresh sooner, and lack what older versions of Safari lack.
IN_EACH_PAGE = """
const later = setTimeout;
window.setTimeout = (call, wait) => later(call, wait === 2000 ? 300 : wait);
delete Map.groupBy;
"""


@pytest.fixture(params=["chromium", pytest.param("firefox-esr", marks=pytest.mark.thorough)])
def new_page(request):
    """Not for longer than a test: Playwright keeps an event loop running in this thread."""
    program, errors = shutil.which(request.param), []
    if not program and not os.environ.get("CI"):
        pytest.skip(f"a browser is missing: apt-get install {request.param}")

    def note(message):
        if message.type == "error" and not re.search(r"status of [45]|net::ERR", message.text):
            errors.append(message.text)

    def new_page(**options):
        page = browser.new_page(**options)
        page.add_init_script(IN_EACH_PAGE)
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error.message))
        return page

    with sync_playwright() as playwright:
        if request.param == "chromium":
            browser = playwright.chromium.launch(executable_path=program)
        else:
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        yield new_page
        browser.close()
    assert errors == []


@pytest.fixture
def page(busy_site, new_page):
    return new_page(base_url=busy_site)


@pytest.fixture
def busy_site(system, new_system):
    """Tasks come and go in its store all the while."""
    backlog, is_over = new_system().backlog, threading.Event()

    def churn():
        while not is_over.wait(0.05):
            backlog.publish("churn", os.urandom(4).hex())
            is_over.wait(0.05)
            if batch := backlog.claim("churn", lease=10**8):
                backlog.ack(batch)

    (thread := threading.Thread(target=churn)).start()
    with serving(dashboard(system, authorize=bool)) as url:
        yield url
    is_over.set()
    thread.join()
