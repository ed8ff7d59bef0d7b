"""In a browser: the frame around the pages, outages, and signing in."""

import json
import os
import re
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
from django_sites import CLUB, Project
from helpers import Process, get, until
from playwright.sync_api import expect
from servers import Postgres, free_port
from web import bury, serving

from tickwright.dashboard import dashboard


def test_by_keyboard_alone_from_the_problem_to_its_end(busy_site, system, new_page):
    bury(system, "emails", "k", "<img src=x onerror=alert(1)>")
    page = new_page()
    page.goto(busy_site)
    for label in ("1 dead letter in queue", "Discard…", "Discard 1 dead letter"):
        expect(page.get_by_text(label).last).to_be_visible()
        for _ in range(25):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText").startswith(label):
                break
        with page.expect_navigation():
            page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(
        re.compile("Discarded 1 dead letter of the error “<img .* “emails”")
    )
    assert system.backlog.dead("emails") == []


def test_the_viewers_zone_and_theme_and_a_strict_policy(busy_site, system, new_page):
    system.timers.set("q", "sales", cron="0 7 * * *", tz="Europe/Berlin")
    page = new_page(timezone_id="Asia/Tokyo", locale="en-GB", color_scheme="dark")
    policy = page.goto(f"{busy_site}/timers").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.locator("time")).to_have_text("1 Jan 2040, 15:00:00 GMT+9")
    is_dark = page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches")  # not in Firefox
    grounds = {True: "rgb(15, 17, 24)", False: "rgb(245, 246, 250)"}
    expect(page.locator("body")).to_have_css("background-color", grounds[is_dark])
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", grounds[not is_dark])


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


@pytest.mark.thorough
def test_the_demonstration_is_alive_and_fits_a_phone(new_page, tmp_path):
    words = ["tickwright.cli", "dashboard", "--demo", "--port", 0]
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with Process("-m", *words, stderr=subprocess.PIPE, env=environment) as process:
        page = new_page(viewport={"width": 360, "height": 740})
        page.goto(process.stdout.readline().strip())
        for problem in ("'webhooks'", "'orders'", "parked", "quarantine", "coupons", "restarting"):
            expect(page.locator(".verdict")).to_contain_text(problem)
        depth = page.get_by_role("link", name="Tasks in queues")
        expect(depth).not_to_have_text(depth.text_content())

        sections = page.get_by_role("navigation", name="Sections").get_by_role("link")
        for index in range(sections.count()):
            expect(sections.nth(index)).to_be_in_viewport(ratio=1)
            sections.nth(index).click()
            expect(sections.nth(index)).to_have_attribute("aria-current", "page")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.close()
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
    assert list(temporary.iterdir()) == []


def test_after_the_command_is_started_anew_its_address_leads_back(system, store, new_page):
    system.backlog.publish("emails", "k")
    words, page = ["-m", "tickwright.cli", "dashboard", "--store", store, "--port"], new_page()
    with Process(*words, 0) as first:
        page.goto(address := first.stdout.readline().strip())
        page.get_by_role("link", name="emails").first.click()
        expect(page.get_by_text("Largest tenants")).to_be_visible()
        first.terminate()
        first.wait()
    with Process(*words, urlsplit(address).port) as second:
        address = second.stdout.readline().strip()
        expect(page.get_by_role("alert")).to_contain_text("You are signed out")
        page.goto(address)
        assert page.url.endswith("/queue?queue=emails")
        page.close()


SIGN_UP = """
from django.contrib.auth.models import User
User.objects.create_superuser("ann", password="a test")
"""


@pytest.mark.thorough
def test_in_django_you_sign_in_to_your_view_and_outlast_its_database(new_page, tmp_path, store):
    with Postgres() as server:
        entry = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "test"}
        database = json.dumps(entry | {"HOST": "127.0.0.1", "PORT": server.port})
        settings = {"DATABASE": database, "TICKWRIGHT": json.dumps({"STORE": store})}
        with Project(CLUB, tmp_path, store, **settings) as club:
            club.manage("migrate", "--run-syncdb")
            club.manage("shell", "-c", SIGN_UP)
            address = f"127.0.0.1:{free_port()}"
            club.start(CLUB / "manage.py", "runserver", address, "--noreload")
            until(lambda: get(f"http://{address}/"))
            page, view = new_page(), f"http://{address}/ops/jobs/queue?queue=q"

            def sign_in():
                page.get_by_label("Username").fill("ann")
                page.get_by_label("Password").fill("a test")
                page.keyboard.press("Enter")
                expect(page.get_by_text("Largest tenants")).to_be_visible()
                assert page.url == view

            page.goto(view)
            sign_in()
            for control in ("Sign in", "Pause"):
                server.run("DELETE FROM django_session RETURNING 1")
                expect(page.get_by_role("alert")).to_contain_text("You are signed out")
                page.get_by_text(control, exact=True).click()
                sign_in()

            server.kill()
            expect(page.get_by_role("alert")).to_contain_text("The site's database is down")
            page.reload()
            expect(page.get_by_role("heading")).to_have_text("The site's database is down")
            server.start()
            expect(page.get_by_role("button", name="Pause", exact=True)).to_be_visible()
            page.close()
