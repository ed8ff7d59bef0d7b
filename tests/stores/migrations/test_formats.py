"""What each release stored still opens, whole. `formats.py` made the files."""

import json
import shutil
from datetime import UTC, datetime

import pytest
from formats import Letters, Room, archive
from helpers import ROOT, all_stores
from inside import postgres_of, redis_of

from tickwright.actors import CaptureSweeper, ShardScanner, SpotHost
from tickwright.messages import QueueSettings, RestoreSpot, SendToSpot, SpotState, Tick
from tickwright.stores import search_archive

pytestmark = pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/data/format-*")), ids=lambda path: path.name
)


@pytest.fixture(autouse=True)
def later(clock):
    clock.jump(26)


def put_back(folder, kind, store):
    if kind == "sqlite":
        shutil.copy(folder / "sqlite.db", store.removeprefix("sqlite:///"))
        return
    if kind == "postgres":
        if not (folder / "postgres.sql").exists():
            pytest.skip("that release had no such store")
        schema = f'"{store.partition("schema=")[2]}"'
        with postgres_of(store) as connection:
            connection.execute((folder / "postgres.sql").read_text().replace("the_schema", schema))
        return
    with redis_of(store) as (client, _):
        for line in (folder / f"{kind}.jsonl").read_text().splitlines():
            line = line.replace('"tickwright:{', f'"{store.partition("prefix=")[2]}:{{')
            command, *words = json.loads(line)
            client.execute_command(command, *(word.encode("latin-1") for word in words))


def take(system, queue):
    found = {}
    while batch := system.backlog.claim(queue):
        found[batch.tenant, batch.key] = [(task.kind, task.payload, task.seq) for task in batch]
        system.backlog.ack(batch)
    return found


def check_all_is_there(system, clock):
    assert [(t.key, t.due_at, t.priority, t.every, t.tz) for t in system.timers.list()] == [
        ("é\0", datetime(2040, 1, 1, 0, 1, 40, tzinfo=UTC), 3, None, None),
        ("beat", datetime(2040, 1, 1, 0, 10, 25, tzinfo=UTC), 0, 600, None),
        ("cron", datetime(2040, 1, 1, 8, tzinfo=UTC), 0, None, "Europe/Berlin"),
    ]
    assert system.timers.get("q", "cron").payload in (None, "big" * 2000)  # from format 2 on
    assert [timer.key for timer in system.timers.list(tenant="t")] == ["é\0"]
    assert [(t.id, t.payload, t.error) for t in system.backlog.dead("w")] == [
        ("dead", "dead", "why\tnot")
    ]
    assert [item.error for item in system.quarantine.list()] == ["AssertionError: it is bad"]
    letters = Letters("good", "bad", "new")
    system.spawn(CaptureSweeper(letters, idle_after=0), tick=1000).ask(Tick())
    assert letters.captured == ["new"]

    system.spawn(SpotHost([Room], durable=True))
    system.spawn(ShardScanner())
    clock.advance(75)
    heard, indices = system.spots.ask("room", "last")
    assert (heard, indices) == (["first", "waiting", "closed", "last"], [*range(1, 11)])
    assert take(system, "q") == {
        ("", "beat"): [("beat", None, None)],
        ("t", "é\0"): [("timer", {"a": [1.5]}, None)],
    }
    assert take(system, "w") == {
        ("", "k"): [("n", n, n) for n in range(3)],
        ("", "leased"): [("", "leased", None)],
        ("", "retrying"): [("", "retrying", None)],
    }


def check_steering_is_there(backlog):
    limits = {"tenant_rate": (2, 600), "running": 9, "fair": True, "keep_done": 3600}
    assert backlog.settings("s") == QueueSettings(**limits, paused_tenants=("t",))
    assert [
        (t.headers["a"], t.state, t.progress, t.error, t.result) for t in backlog.list("s")
    ] == [
        ("y", "retrying", 0.5, "once", None),
        ("z", "waiting", None, None, None),
        ("x", "done", None, None, "kept"),
    ]
    assert backlog.claim("s") is None  # its tokens are spent
    assert [(m.published, m.done, m.failed) for m in backlog.history("s")] == [(3, 1, 1)]


@all_stores
def test_a_store(folder, kind, store, system, clock):
    put_back(folder, kind, store)
    assert system.backlog.claim("w", "leased") is system.backlog.claim("w", "retrying") is None
    system.backlog.publish("w", "k", "a repeat", id="e0")
    if folder.name != "format-1":
        check_steering_is_there(system.backlog)
    check_all_is_there(system, clock)


@all_stores
def test_an_export(folder, system, clock):
    system.transfer.load(folder / "export.jsonl")
    check_all_is_there(system, clock)


def test_a_captured_state(folder, system, clock):
    host = system.spawn(SpotHost([Room]))
    host.ask(RestoreSpot(SpotState.from_json((folder / "state.json").read_text())))
    clock.advance(75)
    assert host.ask(SendToSpot("room", "last")) == [["first", "closed", "last"], [*range(1, 11)]]


def test_an_archive(folder, tmp_path):
    copy = shutil.copytree(folder / "archive", tmp_path / "archive")
    archive(copy, "new", "another lighthouse")
    assert sorted(hit.number for hit in search_archive(copy, "lighthouse")) == [1, 2]
    archive(copy, "old", "resumed")
    assert [hit.number for hit in search_archive(copy, "resumed")] == [1]
