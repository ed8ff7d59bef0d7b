"""When in doubt a row stays, and a shape's pace outlives a process."""

import time

import pytest
from helpers import all_stores, command, in_thread, until
from tables import FRESH, NOW, OLD, only_postgres, only_sqlite

from tickwright.actors import TtlExpirer
from tickwright.messages import ExpireAll, Pause, RowsExpired, Tick
from tickwright.stores import Shape


@pytest.fixture
def machine_in(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def test_each_keep_of_the_command_holds(db):
    rows = [(1, 10**9, 1, 0), (2, 10**9, 0, 1), (3, 10**9, None, 0), (4, 10**9, 0, 0)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, a INT, b INT", rows)
    words = ["ttl", db.address, "t", "--created", "at", "--unit", "s", "--ttl", "1d"]
    refused = command(*words, "--ttl", "99999d")
    assert (refused.returncode, db.ids()) == (1, [1, 2, 3, 4])
    assert "--ttl is given 2 times" in refused.stderr
    told = command(*words, "--keep", "a = 1 -- pinned", "--keep", "b = 1")
    assert db.ids() == [1, 2, 3] and "1 protected" in told.stdout


@pytest.mark.parametrize(
    "words",
    [
        ["--store", "a", "--store", "b", "status"],
        ["--store", "a", "timers", "list", "--store", "b"],
        ["timers", "set", "q", "k", "--delay", "1s", "--delay=2s"],
        ["backlog", "publish", "q", "k", "--header", "a=1", "--header", "a=2"],
    ],
)
def test_no_option_drops_a_repeat(words, tmp_path):
    told = command(*words, cwd=tmp_path)
    assert told.returncode == 1 and ("2 times" in told.stderr or "two values" in told.stderr)


def test_a_keep_that_is_null_keeps_and_says_so(db, system):
    table = db.plain([OLD, OLD, OLD, FRESH])
    db.fill("id INT", [(2,), (None,)], name="saved")
    ref = system.spawn(
        TtlExpirer([Shape("s", table, ttl=3600, keep="id NOT IN (SELECT id FROM saved)")])
    )
    for report in (ref.ask(ExpireAll(dry_run=True)), ref.ask(ExpireAll())):
        assert (report.rows_expired, report.rows_protected) == (1, 2)
    assert db.ids() == [0, 1, 3] and "NOT EXISTS" in system.health().problems[0]
    db.run("DELETE FROM saved WHERE id IS NULL")
    assert ref.ask(Tick()).rows_protected == 0 and not system.health().problems


@only_sqlite
def test_a_word_is_not_false(db, expire):
    values = ["t", "yes", 2, 0.5, "0", 0, 0.0]
    db.fill("id INTEGER PRIMARY KEY, at, pin", [(n, OLD, pin) for n, pin in enumerate(values)])
    assert (expire(db.table(), keep="pin").rows_protected, db.ids()) == (2, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("zone", "last_to_go"), [("America/Los_Angeles", "15:00"), ("Asia/Tokyo", "23:00")]
)
def test_a_time_without_a_zone_may_be_the_machines(db, expire, machine_in, zone, last_to_go):
    machine_in(zone)
    times = [f"2039-12-31 {last_to_go}:00", f"2039-12-31 {last_to_go}:01", "2039-12-31 23:00Z"]
    db.fill("id INTEGER PRIMARY KEY, at TEXT", enumerate(times))
    expire(db.table(unit="iso"))
    assert db.ids() == [1]


@only_postgres
@pytest.mark.parametrize("whose", ["DATABASE postgres", "ROLE elsewhere"])
def test_a_time_without_a_zone_may_be_the_databases(db, expire, whose):
    times = ["2039-12-31 15:00:00", "2039-12-31 15:00:01"]
    db.fill("id INTEGER PRIMARY KEY, at timestamp", enumerate(times))
    db.run("CREATE ROLE elsewhere")
    db.run(f"ALTER {whose} SET timezone = 'America/Los_Angeles'")
    try:
        expire(db.table(unit=None))
    finally:
        db.run(f"ALTER {whose} RESET timezone; DROP ROLE elsewhere")
    assert db.ids() == [1]


@pytest.mark.parametrize("batch", [2, 1000])
def test_a_cascade_takes_no_new_or_kept_row(db, expire, batch):
    rows = [(1, OLD, None, 0), (2, OLD, 1, 0), (3, FRESH, 2, 0), (4, OLD, None, 0), (5, OLD, 4, 1)]
    rows += [(6, OLD, None, 0), (7, OLD, 6, 0), (8, OLD, 7, 0)]
    columns = "id INTEGER PRIMARY KEY, at BIGINT, up INT REFERENCES t ON DELETE CASCADE, pin INT"
    db.fill(columns, rows)
    db.fill("id INT PRIMARY KEY, t INT REFERENCES t ON DELETE CASCADE", [(1, 8)], name="notes")
    db.fill("note INT REFERENCES notes ON DELETE CASCADE", [(1,)], name="likes")
    dry = expire(db.table(), keep="pin = 1", batch=batch, dry_run=True)
    assert dry.cascades_to == {"s": ("likes", "notes")}
    for report in (dry, expire(db.table(), keep="pin = 1", batch=batch)):
        assert (report.rows_expired, report.rows_protected) == (3, 3)
    assert (db.ids(), db.run("SELECT note FROM likes")) == ([1, 2, 3, 4, 5], [])


def test_nor_does_one_by_way_of_another_table(db, expire):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT", [(1, OLD), (2, FRESH), (3, OLD)])
    db.fill("id INT PRIMARY KEY, t INT REFERENCES t ON DELETE CASCADE", [(1, 1), (3, 3)], "replies")
    db.run("ALTER TABLE t ADD quotes INT REFERENCES replies ON DELETE CASCADE")
    db.run("UPDATE t SET quotes = 1 WHERE id = 2")
    assert (expire(db.table()).rows_protected, db.ids()) == (1, [1, 2])


@only_postgres
def test_nor_a_row_that_is_added_during_the_removal(db, expire):
    columns = "id INT PRIMARY KEY, at BIGINT, up INT REFERENCES t ON DELETE CASCADE"
    db.fill(columns, [(1, OLD, None)])
    db.run("""
        CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            SET LOCAL lock_timeout = 0; PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$;
        CREATE TRIGGER wait BEFORE DELETE ON t EXECUTE FUNCTION wait();
        SELECT pg_advisory_lock(7)""")
    removal = in_thread(expire, db.table())
    until(lambda: db.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
    db.run("INSERT INTO t VALUES (2, ?, 1)", FRESH)
    db.run("SELECT pg_advisory_unlock(7)")
    assert (removal.result(20).rows_expired, db.ids()) == (0, [1, 2])


def test_unreadable_times_show_in_health_until_keep_covers_them(db, system):
    shapes = [Shape("s", db.plain([OLD, 0, FRESH]), ttl=3600)]
    ref = system.spawn(TtlExpirer(lambda: shapes, batch=2))
    ref.ask(ExpireAll())
    assert "column 'at' holds 0" in system.health().problems[0]
    shapes[0] = Shape("s", db.table(), ttl=3600, keep="at = 0")
    assert ref.ask(ExpireAll()).rows_unreadable == 0 and not system.health().problems


@only_sqlite
@all_stores
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_pace_outlives_a_process_and_counts_for_all(db, new_system, clock, nodes):
    table, walks = db.plain([FRESH]), []

    def note(report):
        walks.extend([clock.now().timestamp() - NOW] * report.shapes_scanned)

    for life in [25, 25, *[1500] * 4, 7000]:
        systems = [new_system() for _ in range(nodes)]
        for system in systems:
            system.subscribe(note, RowsExpired)
            system.spawn(TtlExpirer([Shape("s", table, ttl=3600)], interval=3600))
        clock.advance(life)
        for system in systems:
            system.stop()
    assert (walks, db.ids()) == ([60, 3660, 7260, 10860], [])


@only_sqlite
@pytest.mark.parametrize("message", [Pause(), ExpireAll(dry_run=True)])
def test_an_overdue_walk_gives_way_to_a_pause_or_a_dry_run(db, new_system, clock, message):
    expirer = lambda: TtlExpirer([Shape("s", db.table(), ttl=3600)], interval=3600)  # noqa: E731
    db.plain([FRESH])
    (first := new_system()).spawn(expirer()).ask(Tick())
    first.stop()
    clock.advance(9000)
    new_system().spawn(expirer()).ask(message)
    clock.advance(3000)
    assert db.ids() == [0]
