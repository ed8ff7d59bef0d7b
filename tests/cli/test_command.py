import contextlib
import json
import os
import signal
import sqlite3

import pytest
from helpers import Process, command, get, slow_on_each_store, until
from inside import redis_of
from servers import free_port

from tickwright.actors import ShardScanner

JOBS = """
import attrs
from tickwright.actors import *
from tickwright.stores import Folder

@attrs.define
class Room(Spot):
    pass

def setup(system):
    system.spawn(ShardScanner(), name="scanner")
    system.spawn(BacklogWorker("[red]q", lambda batch: 1 / 0, attempts=1), name="worker")
    system.spawn(SpotHost([Room], durable=True, lease=2), name="rooms")
    inbox = Folder(".", "*.csv", lambda path: 1 / 0, settle=0)
    system.spawn(CaptureSweeper(inbox, idle_after=0, attempts=1), name="inbox")
    system.spots.start(f"room-{system.node}", Room())

async def broken(system):
    raise KeyError("setting")
"""


@pytest.fixture
def cli(store, tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)

    def run(*words, code=0):
        result = command(
            *words, cwd=tmp_path, env=os.environ | {"TICKWRIGHT_STORE": store, "COLUMNS": "80"}
        )
        assert result.returncode == code, result.stderr
        return json.loads(result.stdout) if "--json" in words else result.stdout + result.stderr

    return run


@slow_on_each_store
def test_an_operators_day(cli, store, tmp_path, new_system):
    client, port = new_system(clock=None), free_port()
    (tmp_path / "bad.csv").touch()
    run = ("-m", "tickwright.cli", "--store", store, "run", "jobs:setup", "--node")
    with (
        Process(*run, "a", "--metrics", port, cwd=tmp_path) as a,
        Process(*run, "b", cwd=tmp_path) as b,
    ):
        cli("timers", "set", "[red]q", "now", "--delay", "0s", "--payload", '{"n": 1}')
        assert cli("timers", "set", "r", "k", "--every", "1h30m", "--json")["every"] == 5400
        until(
            lambda: (
                client.backlog.dead("[red]q")
                and client.quarantine.list()
                and len(client.spots.list()) == 2
            )
        )
        shown = cli("status")
        assert all(
            part in shown for part in ("1 waiting", "[red]q", "Node a", "scanner", "ZeroDiv")
        )
        assert max(map(len, shown.splitlines())) <= 80
        assert "tickwright_timers_waiting 1.0" in get(f"http://127.0.0.1:{port}/metrics")

        cli("send", "a", "scanner", "pause")
        assert cli("send", "a", "scanner", "stats", "--json")["paused"]
        assert "fired" in cli("send", "a", "scanner", "tick")
        assert "no running actor" in cli("send", "a", "nobody", "tick", code=1)
        assert "now on a" in cli("spots", "move", "room-b", "a")
        assert cli("drain", "a", "--json")["remaining"] == 0
        assert [spot["node"] for spot in cli("spots", "list", "--json")] == ["b", "b"]
        a.send_signal(signal.SIGINT), b.terminate()
        assert (a.wait(20), b.wait(20)) == (0, 0)
    (dead,) = cli("backlog", "dead", "[red]q", "--json")
    assert dead["id"] in cli("backlog", "dead", "[red]q") and dead["payload"] == {"n": 1}
    assert "1 retried" in cli("backlog", "retry", "[red]q", dead["id"])
    assert "0 discarded" in cli("backlog", "discard", "[red]q", "--all")
    cli("quarantine", "retry", "bad.csv")
    assert cli("export", "all.jsonl", "--json") == {"timer": 1, "entry": 1, "spot": 2}
    cli("import", "all.jsonl", "--store", "sqlite:///copy.db")
    cli("timers", "cancel", "r", "k")
    assert "90m" in cli("timers", "list", "--store", "sqlite:///copy.db")
    assert cli("status", "--json")["parked_spots"] == 2


@slow_on_each_store
def test_looking_makes_no_store(cli, store, tmp_path, kind):
    for words in (["status"], ["timers", "list"], ["export", "out.jsonl"]):
        assert "no store" in cli(*words, code=1)
    assert os.listdir(tmp_path) == ["jobs.py"]
    if kind == "redis":
        with redis_of(store) as (_, keys):
            assert keys == []


def test_ttl(cli, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript(
            "CREATE TABLE t (at); INSERT INTO t VALUES ('2020-01-01'), (date()), (1600000000)"
        )
    words = ("ttl", "app.db", "t", "--created", "at", "--ttl", "30d")
    assert "1 of 3 rows would be removed; 1 unreadable rows kept" in cli(*words, "--dry-run")
    assert "which --unit iso can't read" in (told := cli(*words)) and "2020-09-13" in told
    assert cli(*words, "--json")["rows_examined"] == 2
    assert sorted(os.listdir(tmp_path)) == ["app.db", "jobs.py"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("timers set q k --delay 5", "like 30s"),
        ("timers set q k --delay 5s --payload {", "not JSON"),
        ("timers set q k --at 2030-01-01", "time zone"),
        ("backlog discard q", "--all"),
        ("run jobs.py", "myapp.jobs:setup"),
        ("run absent:setup", "No module named 'absent'"),
        ("run jobs:broken", "jobs.py, line 19"),
        ("ttl absent.db t --created at --ttl 1d", "no file"),
        ("import absent.jsonl", "absent.jsonl"),
        ("status --store jobs.db", "must be a URL"),
        ("dashboard --port 70000", "from 0 to 65535"),
    ],
)
def test_a_mistake_gets_a_message(cli, words, cause):
    assert cause in cli(*words.split(), code=1)


def test_a_signal_that_lands_on_another_thread_stops_the_node(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import signal, threading, time\n"
        "def go(system):\n"
        "    time.sleep(0.3)  # for the main thread to fall asleep\n"
        "    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)\n"
        "    time.sleep(99)"
    )
    with Process("-m", "tickwright.cli", "run", "slow:go", cwd=tmp_path) as node:
        assert node.wait(20) == 0


def test_a_signal_ends_a_setup_that_hangs(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef go(s): print(flush=True); time.sleep(99)")
    with Process("-m", "tickwright.cli", "run", "slow:go", cwd=tmp_path) as node:
        node.stdout.readline()
        node.terminate()
        assert node.wait(20) == 0


@pytest.mark.parametrize("database", ["mysql://u:secret@h/d", "host=h password=secret"])
def test_ttl_prints_no_password(cli, database):
    assert "secret" not in cli("ttl", database, "t", "--created", "at", "--ttl", "1d", code=1)


def test_watch_fits_every_node_on_the_screen(new_system, store):
    systems = [new_system(node=f"node-{number}", clock=None) for number in range(6)]
    for system in systems * 3:
        system.spawn(ShardScanner())
    until(lambda: [len(node.actors) for node in systems[0].nodes.list()] == [3] * 6)
    terminal = os.environ | {"FORCE_COLOR": "1", "COLUMNS": "80", "LINES": "24", "TERM": "xterm"}
    words = ["tickwright.cli", "status", "--watch", "--store", store]
    with Process("-m", *words, env=terminal) as watch:
        screen = "".join(watch.stdout.readline() for _ in range(24))
    assert "ShardScanner-3" in screen and "node-5" in screen
