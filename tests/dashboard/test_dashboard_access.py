"""Who gets into the dashboard: mounted, and served alone by the command."""

import asyncio
import base64
import signal
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from helpers import ROOT, Process, command, until
from starlette.responses import RedirectResponse
from web import bury, request, serving, visit

from tickwright.dashboard import dashboard
from tickwright.messages import InvalidType

OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
PAUSE = "/do?action=pause&queue=q"


def plain(request):
    return request.headers.get("who") == "staff"


async def awaited(request):
    return plain(request)


@pytest.mark.parametrize("authorize", [plain, awaited])
def test_every_route_passes_authorize(system, authorize):
    with serving(dashboard(system, authorize=authorize)) as url:
        for path in ("/", "/queues", "/dashboard.js", "/dashboard.css", "/icon.svg"):
            assert request(url + path).status == 403
            assert request(url + path, headers={"who": "staff"}).status == 200
        assert request(url + "/nowhere").status == 403
        assert request(url + PAUSE, "POST", {}, OWN_PAGE).status == 403
    assert not system.backlog.settings("q").paused


def test_authorize_may_answer_itself_and_must_be_given(system):
    with serving(dashboard(system, authorize=lambda _: RedirectResponse("/login"))) as url:
        assert request(url + "/").headers["Location"] == "/login"
    with pytest.raises(InvalidType, match="authorize"):
        dashboard(system, authorize=True)


def test_a_change_needs_a_post_from_its_own_origin(system):
    with serving(dashboard(system, authorize=bool)) as url:
        for headers in [
            {},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": url, "Sec-Fetch-Site": "same-site"},
            {"Sec-Fetch-Site": "cross-site"},
        ]:
            assert request(url + PAUSE, "POST", {}, headers).status == 403
        assert request(url + PAUSE, "GET", None, OWN_PAGE).status == 303
        assert request(url + PAUSE, "POST", {"x": "x" * 110_000}, OWN_PAGE).status == 413
        assert not system.backlog.settings("q").paused

        answer = request(f"{url}{PAUSE}&back=//elsewhere.invalid/", "POST", {}, {"Origin": url})
        assert (answer.status, answer.headers["Location"]) == (
            303,
            "./?did=pause&to=1&of=queue%3Dq",
        )
        assert system.backlog.settings("q").paused


def test_read_only_offers_nothing_and_refuses_all(system):
    bury(system, "q", "k", "boom")
    with serving(dashboard(system, authorize=bool, read_only=True)) as url:
        for page in ("queue", "tasks", "dead"):
            shown = visit(f"{url}/{page}", queue="q")
            assert not [to for _, to in shown.links + shown.buttons if "/do?" in to]
        refused = request(url + "/do?action=discard&queue=q", "POST", {}, OWN_PAGE)
    assert refused.status == 403 and "read-only" in refused.text
    assert len(system.backlog.dead("q")) == 1


def test_alone_it_needs_its_token_and_its_own_host(system, store):
    system.backlog.publish("emails", "k")
    words = ["tickwright.cli", "dashboard", "--store", store, "--port", 0]
    with Process("-m", *words, stderr=subprocess.PIPE) as process:
        address = process.stdout.readline().strip()
        url, port = address.partition("?")[0], urlsplit(address).port
        assert url == f"http://127.0.0.1:{port}/"
        assert request(url).status == request(f"{url}?token=é".replace("é", "%C3%A9")).status == 403
        cookie = {"Cookie": request(address).headers["Set-Cookie"].partition(";")[0]}
        until(lambda: "emails" in request(url, headers=cookie).text)
        assert request(url, headers=cookie | {"Host": f"rebound.invalid:{port}"}).status == 400
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=20) == ("", "") and process.returncode == 0


def test_the_command_names_what_keeps_it_from_starting(system, store, tmp_path):
    system.backlog.stats()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("dashboard", "--store", store, "--port", taken.getsockname()[1])
    assert result.returncode == 1 and "is in use" in result.stderr
    result = command("dashboard", "--store", f"sqlite:///{tmp_path}/typo.db", "--port", 0)
    assert result.returncode == 1 and not (tmp_path / "typo.db").exists()


def test_the_manuals_example_asks_for_its_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASHBOARD_PASSWORD", "sesame")
    code = (ROOT / "docs/dashboard.md").read_text().partition("```python")[2].partition("```")[0]
    exec(code, example := {})
    with example["system"], serving(example["app"]) as url:
        for password, status in (b"wrong", 401), (b"sesame", 200):
            given = {"Authorization": b"Basic " + base64.b64encode(b"operator:" + password)}
            assert request(f"{url}/jobs/timers", headers=given).status == status


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_visitor_who_leaves_at_once_does_nothing_and_is_no_error(system, caplog, method):
    async def once_gone(request):
        while not await request.is_disconnected():
            await asyncio.sleep(0)
        has_left.set()
        return True

    has_left = threading.Event()
    system.backlog.publish("q", "k")
    with serving(dashboard(system, authorize=once_gone)) as url:
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as visitor:
            headers = "Host: localhost\r\nSec-Fetch-Site: same-origin\r\nContent-Length: 9"
            visitor.sendall(f"{method} {PAUSE} HTTP/1.1\r\n{headers}\r\n\r\na=".encode())
        assert has_left.wait(20)
    assert not caplog.records and system.backlog.claim("q")
