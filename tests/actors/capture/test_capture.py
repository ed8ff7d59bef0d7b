import asyncio
import contextlib
import errno
import os
import socket
import sqlite3
import threading

import psycopg
import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread, run_python
from inside import leftovers
from servers import free_port

from tickwright.actors import CaptureSweeper
from tickwright.messages import (
    CaptureOff,
    GetStats,
    Pause,
    Shutdown,
    SourceFailed,
    StoreUnavailable,
    Tick,
)
from tickwright.stores import Folder


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def put(inbox, clock):
    def put(name, text="", age=1000):
        (path := inbox / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (clock.now().timestamp() - age,) * 2)
        return path

    return put


@pytest.fixture
def loaded():
    return []


@pytest.fixture
def sweeper(system, inbox, loaded):
    def spawn(load=lambda path: None, *, system=system, pattern="**/*.csv", **options):
        def note(path):
            loaded.append(path.name)
            return load(path)

        ref = system.spawn(
            CaptureSweeper(Folder(inbox, pattern, note), **{"idle_after": 0} | options)
        )
        ref.ask(Pause())
        return ref

    return spawn


def sweep(ref):
    report = ref.ask(Tick())
    return report.captured, report.failed, report.quarantined


def test_it_waits_for_quiet_and_does_not_disturb_it(system, clock, inbox, put, loaded):
    for number in range(7):
        put(f"{number}.csv", age=1000 + number)
    ref = system.spawn(
        CaptureSweeper(Folder(inbox, "*.csv", lambda path: loaded.append(path.stem)))
    )
    with system.idle.busy():
        clock.advance(300)
        assert ref.ask(Tick()).skipped == "the host is not quiet"
    clock.advance(119)
    assert loaded == []
    clock.advance(1)
    assert loaded == list("65432")
    clock.advance(30)
    assert (len(loaded), system.idle.quiet_for, ref.ask(GetStats()).interval) == (7, 150, 30)


def test_a_request_ends_the_sweep_at_the_next_boundary(system, sweeper, put):
    async def request():
        async with system.idle.busy():
            assert (system.idle.in_flight, system.idle.background) == (1, 1)
            assert not await system.idle.wait_for_background.aio(0)

    put("a.csv"), put("b.csv")
    assert sweep(sweeper(lambda path: request())) == (1, 0, 0)
    assert system.idle.wait_for_background(0)


def test_the_hosts_own_test_for_quiet(system, sweeper, put):
    answers = [False, True, False]
    put("a.csv"), put("b.csv")
    ref = sweeper(quiet=lambda: answers.pop(0), idle_after=1000)
    with system.idle.busy():
        assert [sweep(ref)[0], sweep(ref)[0]] == [0, 1]
    assert "IndexError" in ref.ask(Tick()).errors[0]


@all_stores
def test_every_change_is_captured_and_nothing_else(sweeper, new_system, put, loaded, clock, store):
    paths = [put(name, "12") for name in ("a.csv", "deep/er/b.csv", "c\n\udcff.csv", "d.csv")]
    put("other.txt")
    young, future = put("young.csv", age=299), put("future.csv", age=-(10**6))
    ref = sweeper(batch=100)
    assert sweep(ref) == (4, 0, 0)
    loaded.clear()
    put("a.csv", "123"), put("deep/er/b.csv", "1"), put("old.csv", age=10**8)
    put("new", "21").replace(paths[3])
    clock.jump(1)
    assert sweep(sweeper(system=new_system(), batch=100))[0] == 5
    clock.jump(299)
    assert (sweep(ref)[0], sweep(ref)[0]) == (1, 0)
    assert sorted(loaded) == ["a.csv", "b.csv", "d.csv", "future.csv", "old.csv", "young.csv"]
    for path in (*paths, young, future, young.with_name("old.csv")):
        path.unlink()
    sweep(ref)
    assert leftovers(store) == []


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("*.csv", "a"), ("*/*.csv", "b"), ("x/**/[bc].*", "bc"), ("**", "abc"), ("x/**", "bc")],
)
def test_patterns(sweeper, put, loaded, pattern, found):
    put("a.csv"), put("x/b.csv"), put("x/y/c.csv")
    sweep(sweeper(pattern=pattern))
    assert "".join(sorted(name[0] for name in loaded)) == found


def test_links_pipes_and_a_folder_that_cannot_be_listed(
    system, inbox, put, loaded, events, tmp_path
):
    put("real.csv")
    (tmp_path / "outside.csv").touch()
    (inbox / "link.csv").symlink_to(tmp_path / "outside.csv")
    (inbox / "up").symlink_to(tmp_path)
    os.mkfifo(inbox / "pipe.csv")
    sources = [Folder(root, "**/*.csv", loaded.append) for root in (tmp_path / "absent", inbox)]
    ref = system.spawn(CaptureSweeper(sources, idle_after=0))
    assert sweep(ref) == (1, 0, 0)
    inbox.rename(tmp_path / "unmounted")
    assert len(ref.ask(Tick()).errors) == len(system.health().problems) == 2
    (tmp_path / "unmounted").rename(inbox)
    assert (sweep(ref), len(events(SourceFailed))) == ((0, 0, 0), 2)


@all_stores
def test_quarantine(system, sweeper, put):
    bad, _ = put("bad.csv", "x", age=2000), put("good.csv", "1")
    ref = sweeper(lambda path: int(path.read_text()), batch=1)
    assert [sweep(ref) for _ in range(4)] == [(0, 1, 0), (0, 1, 1), (1, 0, 0), (0, 0, 0)]
    (held,) = system.quarantine.list()
    assert (held.item, held.attempts) == (str(bad), 2) and "ValueError" in held.error
    assert system.quarantine.retry(bad) == 1
    assert [sweep(ref) for _ in range(2)] == [(0, 1, 0), (0, 1, 1)]
    put("bad.csv", "22")
    assert (sweep(ref), system.quarantine.list()) == ((1, 0, 0), [])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), StoreUnavailable("down")])
def test_a_failing_destination_spends_no_attempt(system, sweeper, put, error):
    failures = [error] * 5

    def load(path):
        if failures:
            raise failures.pop()

    put("a.csv")
    ref = sweeper(load)
    assert [sweep(ref) for _ in range(5)] == [(0, 1, 0)] * 5
    assert system.health().status == "degraded"
    assert sweep(ref) == (1, 0, 0) and system.health().ok


@each_kind_of_store
def test_a_file_that_kills_the_process_is_quarantined(system, sweeper, put, inbox, store):
    code = """
        import os, sys
        from tickwright.actors import ActorSystem, CaptureSweeper, ManualClock
        from tickwright.messages import Tick
        from tickwright.stores import Folder

        source = Folder(sys.argv[2], "**/*.csv", lambda path: os._exit(9))
        system = ActorSystem(sys.argv[1], clock=ManualClock())
        system.spawn(CaptureSweeper(source, idle_after=0)).ask(Tick())
    """
    put("killer.csv", age=2000), put("good.csv")
    assert [run_python(code, store, inbox).returncode for _ in range(2)] == [9, 9]
    assert sweep(sweeper()) == (1, 0, 1)
    assert "process ended" in system.quarantine.list()[0].error


@each_kind_of_store
def test_one_process_sweeps_and_shutdown_does_not_wait_for_an_import(
    sweeper, new_system, put, loaded
):
    put("a.csv"), put("b.csv")
    with Gate() as gate:
        ref = sweeper(gate)
        sweeping = in_thread(ref.ask, Tick())
        gate.wait()
        assert sweeper(system=new_system()).ask(Tick()).skipped == "another process is sweeping"
        assert "the import of" in ref.ask(Shutdown(3600), timeout=20).abandoned[0]
        assert sweeping.result(10).skipped
    assert loaded == ["a.csv"]


def test_shutdown_cancels_an_async_import_without_spending_an_attempt(sweeper, put):
    started = threading.Event()

    async def hang(path):
        started.set()
        await asyncio.Event().wait()

    put("a.csv")
    (ref := sweeper(hang, attempts=1)).tell(Tick())
    assert started.wait(10) and ref.ask(Shutdown()).abandoned == ()
    assert sweep(sweeper(attempts=1)) == (1, 0, 0)


@pytest.mark.parametrize("kind", ["redis"])
def test_records_are_kept_by_machine(sweeper, put, monkeypatch):
    put("a.csv")
    assert sweep(sweeper())[0] == 1
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert (sweep(sweeper())[0], sweep(sweeper())[0]) == (1, 0)


def test_it_says_once_why_it_is_off(system, sweeper, events, clock):
    refs = [sweeper(enabled=False), system.spawn(CaptureSweeper([]))]
    clock.advance(1000)
    reasons = ["it is switched off", "it has no source"]
    assert [ref.ask(Tick()).skipped for ref in refs] == reasons
    assert [event.reason for event in events(CaptureOff)] == reasons


@pytest.mark.parametrize("destination", ["postgres", "sqlite"])
def test_a_database_that_is_down_spends_no_attempt(put, sweeper, tmp_path, destination):
    def load(path):
        if destination == "postgres":
            psycopg.connect(f"postgresql://127.0.0.1:{free_port()}/none")
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as file:
            file.execute("CREATE TABLE t (x)")

    put("a.csv")
    assert sweep(sweeper(load, attempts=1)) == (0, 1, 0)
