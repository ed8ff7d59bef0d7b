"""What is particular to the store in SQLite. The other files run on it too."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import stat

import pytest
from accounts import Account
from helpers import Gate, in_thread, until
from inside import sqlite_of

from tickwright.actors import ManualClock, Outbox, OutboxRelay, ShardScanner
from tickwright.messages import Entry, StoreMismatch, StoreUnavailable, Tick


@pytest.fixture
def path(store):
    return store.removeprefix("sqlite:///")


@pytest.fixture
def disk(monkeypatch, path, tmp_path):
    """`disk.after_a_power_cut()` is the store with only as much of its log as has been synced."""

    class Disk:
        def __init__(self):
            self.synced, self.before_sync = [], lambda: None

        def sync(self, descriptor, sync=os.fdatasync):
            size = os.fstat(descriptor).st_size
            self.before_sync()
            sync(descriptor)
            self.synced.append(size)

        def after_a_power_cut(self):
            copy = tmp_path / f"copy-{len(self.synced)}.db"
            shutil.copy(path, copy)
            os.truncate(shutil.copy(f"{path}-wal", f"{copy}-wal"), self.synced[-1])
            return f"sqlite:///{copy}"

    monkeypatch.setattr(os, "fdatasync", (disk := Disk()).sync)
    return disk


def test_each_confirmed_call_outlasts_a_power_cut(disk, node, new_system):
    system = node("a", [Account])
    timers, backlog = system.timers, system.backlog
    calls_and_checks = [
        (lambda: timers.set("q", "k", delay=9), lambda it: it.timers.get("q", "k")),
        (lambda: timers.cancel("q", "k"), lambda it: not it.timers.get("q", "k")),
        (lambda: asyncio.run(timers.set.aio("q", "l", delay=9)), lambda it: it.timers.list("q")),
        (lambda: backlog.publish("q", "k", id="t"), lambda it: it.backlog.get("q", "k", "t")),
        (lambda: backlog.pause("q"), lambda it: it.backlog.settings("q").paused),
        (lambda: backlog.cancel("q", "k", "t"), lambda it: not it.backlog.stats()),
        (lambda: system.spots.tell("x", 1, start=Account()), lambda it: it.spots.list()),
    ]
    for call, check in calls_and_checks:
        call()
        assert check(new_system(disk.after_a_power_cut()))


def test_a_relay_deletes_a_row_only_once_the_store_has_it_on_disk(
    disk, system, new_system, clock, tmp_path
):
    outbox = Outbox(f"sqlite:///{tmp_path}/app.db")
    outbox.create()
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as app, app:
        outbox.within(app).publish("q", "k")
    waiting = []
    system.timers.stats()
    disk.before_sync = lambda: waiting.append(outbox.stats().waiting)
    system.spawn(OutboxRelay(outbox))
    clock.advance(1)
    assert (waiting[0], outbox.stats().waiting) == (1, 0)
    assert new_system(disk.after_a_power_cut()).backlog.stats()["q"].depth == 1


def test_fences_and_ids_rise_though_a_claim_is_lost(disk, system, new_system, clock):
    system.timers.set("q", "k", delay=0)
    restored = disk.after_a_power_cut()
    system.spawn(ShardScanner()).ask(Tick())
    lost = system.backlog.claim("q")
    clock.jump(1)
    after = new_system(restored)
    after.spawn(ShardScanner()).ask(Tick())
    after.backlog.publish("q", "k")
    batch = after.backlog.claim("q")
    assert batch.fence > lost.fence and batch[1].id != lost[0].id


def test_fences_rise_even_if_the_power_cut_sets_the_clock_back(disk, system, new_system, clock):
    system.backlog.publish("q", "k")
    for _ in range(9):
        clock.jump(0.04)
        system.backlog.fail(lost := system.backlog.claim("q", attempts=99), delay=0)
    earlier = new_system(disk.after_a_power_cut(), clock=ManualClock())
    earlier.backlog.publish("q", "other")
    assert earlier.backlog.claim("q").fence > lost.fence


def test_callers_share_a_sync(disk, system):
    system.timers.stats()
    with Gate() as gate:
        disk.before_sync, before = gate, len(disk.synced)
        calls = [in_thread(system.timers.set, "q", str(n), delay=9) for n in range(20)]
        until(lambda: system.timers.stats().waiting == 20)
        assert not any(call.done() for call in calls)
    assert all(call.result(20) for call in calls) and len(disk.synced) - before < 10


def test_a_sync_that_fails_confirms_nothing(disk, system):
    def fail():
        raise OSError(5, "Input/output error")

    system.timers.stats()
    disk.before_sync = fail
    with pytest.raises(StoreUnavailable, match="can't be synced"):
        system.timers.set("q", "k", delay=9)
    disk.before_sync = lambda: None


def test_those_who_ask_for_it_get_no_syncs(disk, new_system, store):
    new_system(f"{store}?synchronous=normal").timers.set("q", "k", delay=9)
    assert disk.synced == []


def test_a_restored_backup_gets_its_log(system, store, new_system, tmp_path):
    system.backlog.publish("q", "k")
    with sqlite_of(store) as connection:
        connection.execute("VACUUM INTO ?", (str(tmp_path / "backup.db"),))
    backup = f"sqlite:///{tmp_path}/backup.db"
    assert new_system(backup).backlog.claim("q")
    with sqlite_of(backup) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_other_users_can_read_none_of_a_new_stores_files(new_system, tmp_path):
    umask = os.umask(0)
    try:
        system = new_system(clock=None)
        system.spawn(ShardScanner()).ask(Tick())
    finally:
        os.umask(umask)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*")}
    assert len(modes) >= 3 and not any(mode & 0o077 for mode in modes.values()), modes


def test_the_log_is_checkpointed_only_under_the_write_lock(monkeypatch, new_system, store, path):
    """Otherwise a checkpoint can meet the log's reset, which corrupts the file before 3.51.3."""
    was_locked, connect = [], sqlite3.connect

    def note(statement):
        if "wal_checkpoint" in statement:
            try:
                other.executescript("BEGIN IMMEDIATE; ROLLBACK")
                was_locked.append(False)
            except sqlite3.OperationalError:
                was_locked.append(True)

    def traced(*args, **options):
        (connection := connect(*args, **options)).set_trace_callback(note)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    (system := new_system()).timers.stats()
    with contextlib.closing(connect(path, timeout=0, check_same_thread=False)) as other:
        for _ in range(30):
            system.backlog.publish_many([Entry("q", "k", "x" * 900_000)])
    assert len(was_locked) > 2 and all(was_locked) and os.path.getsize(f"{path}-wal") < 8 << 20


def test_an_old_sqlite_is_refused_by_its_version(monkeypatch, new_system):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(StoreMismatch, match=r"needs SQLite 3\.35 or later.* has 3\.31\.1"):
        new_system().timers.stats()
