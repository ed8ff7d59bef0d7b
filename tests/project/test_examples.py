import contextlib
import json
import os
import runpy
import signal
import sqlite3
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
from helpers import ROOT, Process, get, run_python, slow_on_each_store, until
from servers import free_port

from tickwright.actors import ManualClock, TaskWorker

EXAMPLES = ROOT / "examples"


def test_chat_memory():
    result = run_python((EXAMPLES / "chat_memory.py").read_text())
    assert result.stdout.splitlines() == [
        "  20 s  acme/billing: extract, 5 new turns",
        "  60 s  acme/billing: extract, 2 new turns",
        "  65 s  acme/support: extract, 2 new turns",
        "  80 s  acme/billing: summarize, 7 turns",
        " 125 s  acme/support: summarize, 2 turns",
        " 680 s  acme/profile: profile, 2 conversations",
    ]


@slow_on_each_store
@pytest.mark.thorough
def test_emails_and_export(store):
    command = [sys.executable, EXAMPLES / "emails_and_export.py"]
    environment = os.environ | {"TICKWRIGHT_STORE": store}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    *steps, emails, fairness, dead, export = filter(None, result.stdout.splitlines())
    assert [step.split()[0] for step in steps] == ["deploy", "kill", "deploy"]
    assert emails.startswith("301 emails") and float(emails.split()[5]) >= 4.9
    assert int(fairness.split()[5]) > 100 and "'nobody' is no address" in dead
    assert export == "80 pages were exported by 4 nodes, in 2 attempts"


@pytest.fixture
def serve(store, tmp_path):
    @contextlib.contextmanager
    def serve(*arguments):
        port = free_port()
        words = [sys.executable, "-m", *(word.format(port=port) for word in arguments)]
        environment = os.environ | {
            "TICKWRIGHT_STORE": store,
            "PYTHONPATH": str(EXAMPLES),
            "HOME": str(tmp_path),
        }
        with subprocess.Popen(words, cwd=tmp_path, env=environment) as server:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()
            assert server.wait(30) in (0, -signal.SIGTERM)

    return serve


def test_auctions_keep_counting_while_a_worker_restarts(serve, new_system):
    client, names = new_system(clock=None), "abcdef"
    with serve("uvicorn", "auctions_fastapi:app", "--port", "{port}", "--workers", "2") as url:

        def look():
            """Each auction's state, with when it will end by this machine's clock."""
            states = (json.loads(until(lambda n=n: get(f"{url}/auctions/{n}"))) for n in names)
            return [state | {"ends": time.time() + state["seconds_left"]} for state in states]

        until(lambda: get(f"{url}/health") == '"ok"' and len(client.nodes.list()) == 2)
        assert [get(f"{url}/auctions/a/{bid}", "POST") == "409" for bid in (50, 40)] == [
            False,
            True,
        ]
        before = look()
        assert len({state["worker"] for state in before}) == 2
        os.kill(victim := before[0]["worker"], signal.SIGTERM)
        until(lambda: [f"-{victim}-" in node.name for node in client.nodes.list()] == [False] * 2)
        after = look()
        assert after[0]["best"] == 50 and victim not in {state["worker"] for state in after}
        for old, new in zip(before, after, strict=True):
            assert (
                new["seconds_left"] < old["seconds_left"] and abs(new["ends"] - old["ends"]) < 0.5
            )
    assert (client.nodes.list(), client.spots.stats()) == ([], {None: 6})


def test_notes_under_gunicorn_with_preload(serve, new_system, tmp_path):
    client = new_system(clock=None)
    options = ("--preload", "--workers", "2", "--config", "python:notes_flask")
    with serve("gunicorn", "notes_flask:app", "--bind", "127.0.0.1:{port}", *options) as url:
        until(lambda: get(f"{url}/notes") and len(client.nodes.list()) == 2)
        with contextlib.closing(sqlite3.connect(tmp_path / "notes.db")) as db, db:
            db.execute("INSERT INTO notes VALUES ('ancient', '', '2020-01-01 00:00:00', 0)")
        for draft in (b"a", b"ab", b"abc"):
            get(f"{url}/notes/todo", "PUT", draft)
        until(lambda: json.loads(get(f"{url}/notes")) == {"todo": 1})
        get(f"{url}/notes/late", "PUT", b"just before the stop")
    assert (client.nodes.list(), [timer.key for timer in client.timers.list()]) == ([], ["late"])


def deploy(name, line, new_line, tmp_path, monkeypatch, store):
    """The example's module, with a new line ahead of that one."""
    source = (EXAMPLES / f"{name}.py").read_text()
    assert source.count(line) == 1
    (tmp_path / f"{name}.py").write_text(source.replace(line, f"{new_line}\n    {line}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TICKWRIGHT_STORE", store)
    return runpy.run_path(f"{name}.py", run_name=name)


@slow_on_each_store
def test_the_checkout_through_a_kill_and_a_deploy(store, tmp_path, monkeypatch, new_system):
    port, live = free_port(), new_system(clock=None)
    url, environment = f"http://127.0.0.1:{port}", os.environ | {"TICKWRIGHT_STORE": store}
    refs = [live.task(f"checkout:{order}", queue="orders") for order in (1, 2, 3)]
    words = ["uvicorn", "checkout:app", "--app-dir", EXAMPLES, "--port", port]
    with Process("-m", *words, cwd=tmp_path, env=environment):
        for order in (1, 2, 3, 3):
            until(lambda order=order: get(f"{url}/orders/{order}?total=9.50", "POST"))
        assert get(f"{url}/webhook?order=1&event=a", "POST") == "true"
        assert refs[0].result() == "shipped"
        until(lambda: all(len(ref.steps()) >= 2 for ref in refs))
    new_step = 'context.step("check", note, f"checked order {order}")'
    new = deploy(
        "checkout", 'charge = context.step("charge"', new_step, tmp_path, monkeypatch, store
    )
    assert new["webhook"](2, "b") and new["webhook"](2, "b")
    new["system"].stop()
    clock = ManualClock(datetime.now(UTC))
    (system := new_system(clock=clock)).spawn(TaskWorker([new["checkout"]]))
    clock.advance(timedelta(days=3))
    assert [system.task(ref.id).result() for ref in refs] == ["shipped", "shipped", "refunded"]
    assert sorted((tmp_path / "ledger.txt").read_text().splitlines()) == [
        *(f"charged 9.50 for order {order}" for order in (1, 2, 3)),
        *(f"checked order {order}" for order in (2, 3)),
        "refunded 9.50 of charge-3",
        *(f"shipped order {order}" for order in (1, 2)),
    ]


@slow_on_each_store
def test_the_import_through_a_kill_and_a_deploy(store, tmp_path, monkeypatch, new_system):
    rows = (f"{n}{'@' * bool(n % 200)}example.com,Customer {n}\n" for n in range(2000))
    (tmp_path / "all.csv").write_text("email,name\n" + "".join(rows))
    live, environment = new_system(clock=None), os.environ | {"TICKWRIGHT_STORE": store}
    with contextlib.closing(sqlite3.connect(tmp_path / "customers.db")) as db:
        db.execute("BEGIN IMMEDIATE")  # so that the kill comes in the middle of some parts
        with Process(EXAMPLES / "import_customers.py", "all.csv", cwd=tmp_path, env=environment):
            until(lambda: len(live.backlog.list("imports", state="running")) == 8)
    new_step = 'context.step("archive", os.rename, path, "archived.csv")'
    new = deploy("import_customers", 'report = f"', new_step, tmp_path, monkeypatch, store)
    clock = ManualClock(datetime.now(UTC))
    (system := new_system(clock=clock)).spawn(TaskWorker([new["import_file"], new["import_part"]]))
    clock.advance(60)
    assert (tmp_path / "report.txt").read_text() == "1,990 of 2,000 rows are imported"
    assert (tmp_path / "archived.csv").exists() and len(system.backlog.list("imports")) == 21
