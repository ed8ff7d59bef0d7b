"""One contract for both databases, and then what is particular to each."""

import threading
from datetime import timedelta

import attrs
import pytest
from helpers import WITH_SUPPORT, Gate, all_stores, in_thread, run_python, until
from inside import leftovers
from tables import FRESH, NOW, OLD, Hooked, announced, only_postgres, only_sqlite

from tickwright.actors import TtlExpirer
from tickwright.messages import GetStats, Pause, RowsExpired, RowsUnreadable, ShapeFailed, Tick
from tickwright.stores import PostgresTable, Shape, SqliteTable


def test_anchors_keep_and_the_exact_age(db, expire):
    rows = [
        (1, OLD, NOW - 3600, ""),
        (2, OLD, NOW - 3599, ""),
        (3, OLD, None, ""),
        (4, OLD, OLD, "it's 100%?"),
    ]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, seen BIGINT, pin TEXT", rows)
    table, keep = db.table(updated="seen"), ("t.pin = ? OR pin LIKE '%?x' -- why", ["it's 100%?"])
    report = expire(table, anchor="updated", keep=keep)
    assert (report.rows_expired, report.rows_unreadable, db.ids()) == (1, 0, [2, 3, 4])
    expire(table, anchor="created", keep=keep)
    assert db.ids() == [4]


@pytest.mark.parametrize(
    ("unit", "column", "old", "fresh"),
    [
        ("s", "DOUBLE PRECISION", NOW - 3600.5, NOW - 3599.5),
        ("ms", "BIGINT", (NOW - 3600) * 1000, (NOW - 3600) * 1000 + 1),
        ("us", "BIGINT", (NOW - 3600) * 10**6, (NOW - 3600) * 10**6 + 1),
        ("ns", "BIGINT", (NOW - 3600) * 10**9, (NOW - 3600) * 10**9 + 1),
        ("julian", "DOUBLE PRECISION", 2466154.45, 2466154.46),
        ("iso", "TEXT", "2039-12-31 23:00:00", "2039-12-31 23:00:00.000001"),
        ("iso", "TEXT", "2039-12-31T22:59:59.999Z", "2039-12-31T23:00:00.001Z"),
        ("iso", "TEXT", "2040-01-01T04:00:00+05:30", "2039-12-31 18:00:00-06:00"),
        ("iso", "TEXT", "2040-01-01 00:30:00 +0200", "2039-12-31T22:30-01"),
        ("iso", "TEXT", "2039-12-30", "2039-12-31"),
    ],
)
def test_units(db, expire, unit, column, old, fresh):
    db.fill(f"id INTEGER PRIMARY KEY, at {column}", [(1, old), (2, fresh)])
    assert (expire(db.table(unit=unit)).rows_unreadable, db.ids()) == (0, [2])


def test_a_named_zone(db, expire):
    times = ["2039-12-31 17:30", "2039-12-31 18:30", "2039-12-31 18:30Z"]
    db.fill("id INTEGER PRIMARY KEY, at TEXT", enumerate(times))
    expire(db.table(unit="iso"), tz="America/New_York")
    assert db.ids() == [1]


@pytest.mark.parametrize(
    ("unit", "column", "values", "cause"),
    [
        ("ms", "BIGINT", [OLD, 0, -1], 'try unit="s"'),
        ("s", "BIGINT", [OLD * 1000], 'try unit="ms"'),
        ("s", "TEXT", [str(OLD), ""], "stored as text"),
        ("s", "TEXT", ["2020-01-01"], 'try unit="iso"'),
        ("iso", "BIGINT", [OLD, 2451545], 'try unit="s"'),
        (
            "iso",
            "TEXT",
            [
                "",
                "now",
                "12:00",
                "2021-02-30",
                "2021-13-01",
                "2000000.5",
                "0001-01-01",
                "2020-01-01x",
            ],
            "no time",
        ),
    ],
)
def test_when_in_doubt_the_row_is_kept(db, system, events, unit, column, values, cause):
    db.fill(f"id INTEGER PRIMARY KEY, at {column}", enumerate([*values, None]))
    ref = system.spawn(TtlExpirer([Shape("s", db.table(unit=unit), ttl=1)]))
    for report in (ref.ask(Tick()), ref.ask(Tick())):
        assert (report.rows_expired, report.rows_unreadable) == (0, len(values))
    (warning,) = events(RowsUnreadable)
    assert cause in warning.cause


@pytest.mark.parametrize("version", [None, "v"])
def test_the_newest_version_decides(db, expire, version):
    rows = [
        ("a", 1, OLD),
        ("b", 1, OLD),
        ("c", 1, OLD),
        ("a", 2, OLD + 1),
        ("b", 2, FRESH),
        ("c", 2, None),
        ("a", 3, OLD + 2),
    ]
    db.fill("id TEXT, v INTEGER, at BIGINT, PRIMARY KEY (v, id)", rows)
    table = db.table(key="id", version=version)
    for dry_run in (True, False):
        report = expire(table, batch=2, dry_run=dry_run)
        assert (report.rows_expired, report.versions_dropped) == (1, 3)
    assert db.ids() == list("bbcc")


@pytest.mark.parametrize("announce", [None, "gone"])
def test_odd_names_and_composite_keys(db, system, expire, announce):
    name, quoted = 'my "table"; --', '"my ""table""; --"'
    rows = [(f"k'{n % 5}", n, OLD if n % 2 else FRESH) for n in range(20)]
    columns = '"order" TEXT, id INTEGER, "made at" BIGINT, PRIMARY KEY ("order", id)'
    db.fill(columns, rows, quoted, "WITHOUT ROWID" * db.is_sqlite)
    assert expire(db.table(name, created="made at"), batch=3, announce=announce).rows_expired == 10
    assert db.run(f"SELECT id FROM {quoted} ORDER BY id") == list(range(0, 20, 2))
    assert [row["id"] for row in announced(system)] == (list(range(1, 20, 2)) if announce else [])


@pytest.mark.parametrize("deferred", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_cascades_run_and_protected_rows_are_passed_over(db, system, expire, deferred):
    table = db.plain([OLD] * 9)
    db.fill("parent INTEGER REFERENCES t ON DELETE CASCADE", [(1,), (4,)], "children")
    db.fill(f"parent INTEGER REFERENCES t {deferred}", [(4,), (8,)], "guards")
    report = expire(table, announce=(deferred and "gone") or None)
    assert (report.rows_expired, report.rows_protected, db.ids()) == (7, 2, [4, 8])
    assert db.run("SELECT parent FROM children") == [4]
    assert [row["id"] for row in announced(system)] == ([0, 1, 2, 3, 5, 6, 7] if deferred else [])


@pytest.mark.parametrize("announce", [None, "gone"])
def test_a_row_refreshed_after_the_scan_survives(db, system, expire, announce):
    source = Hooked(db.plain([OLD] * 3), lambda: db.run("UPDATE t SET at = ? WHERE id = 1", FRESH))
    assert (expire(source, announce=announce).rows_expired, db.ids()) == (2, [1])
    assert announced(system) == ([{"id": 0, "at": OLD}, {"id": 2, "at": OLD}] if announce else [])


def test_a_concurrent_writer_loses_no_refreshed_row(db, system, expire):
    table, started = db.plain([OLD] * 3000), threading.Event()

    def refresh():
        for id in range(2999, 0, -7):
            yield from db.run("UPDATE t SET at = ? WHERE id = ? RETURNING id", FRESH, id)
            started.set()

    writer = in_thread(lambda: sorted(refresh()))
    started.wait(10)
    until(lambda: not expire(table, batch=50, announce="gone").errors)
    assert writer.result(60) == db.ids()
    assert sorted([row["id"] for row in announced(system)] + db.ids()) == list(range(3000))


@only_postgres
def test_a_refresh_that_commits_during_the_delete(db, expire):
    table = db.plain([OLD] * 2)
    with db.connect() as other, other.transaction():
        other.execute("UPDATE t SET at = %s WHERE id = 1", [FRESH])
        expiring = in_thread(expire, table)
        until(lambda: db.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert (expiring.result(10).rows_expired, db.ids()) == (1, [1])


@only_postgres
@pytest.mark.parametrize("column", ["timestamptz", "timestamp", "date"])
def test_native_times_need_no_unit(db, expire, column):
    times = ["2039-12-30 22:00Z", "2039-12-31 23:30Z", "-infinity"]
    db.fill(f"id uuid DEFAULT gen_random_uuid() PRIMARY KEY, at {column}", [])
    db.run("INSERT INTO t (at) VALUES (?), (?), (?)", *times)
    report = expire(db.table(unit=None, schema="public"), batch=1)
    assert (report.rows_expired, report.rows_unreadable, len(db.ids())) == (1, 1, 2)


@only_sqlite
@all_stores
def test_cursors(db, new_system, store):
    shapes = [Shape("s", db.plain([FRESH] * 10 + [OLD] * 15), ttl=3600)]

    def passes(count):
        system = new_system()
        (ref := system.spawn(TtlExpirer(lambda: shapes, batch=10))).ask(Pause())
        reports = [ref.ask(Tick()) for _ in range(count)]
        system.stop()
        return [(report.rows_expired, report.more) for report in reports]

    assert passes(1) == [(0, True)]
    shapes[0] = Shape("s", db.table(), ttl=3601)
    assert passes(1) == [(0, True)]
    assert passes(3) == [(10, True), (5, False), (0, False)]
    db.run("INSERT INTO t VALUES (99, 0)")
    assert passes(1) == [(0, True)] and leftovers(store)
    shapes.clear()
    assert passes(1) == [(0, False)] and leftovers(store) == []


def test_it_goes_on_by_itself_at_its_rate(db, system, clock, events):
    ref = system.spawn(TtlExpirer([Shape("s", db.plain([OLD] * 50), ttl=3600)], batch=10, rate=10))
    clock.advance(62)
    assert len(db.ids()) == 20
    ref.ask(Pause())
    clock.advance(10)
    assert [report.rows_expired for report in events(RowsExpired)] == [10] * 3
    assert ref.ask(GetStats()).details["rows_expired"] == 30


def test_a_dry_run_reports_the_same_and_changes_nothing(db, expire, store, system):
    table = db.plain([OLD, FRESH, 5] * 10)
    dry = expire(table, batch=4, dry_run=True, announce="gone")
    assert (len(db.ids()), announced(system), leftovers(store)) == (30, [], [])
    real = expire(table, batch=4)
    assert (dry.rows_expired, dry.rows_unreadable, dry.shapes_scanned) == (10, 10, 1)
    assert (real.rows_expired, real.bytes_found) == (10, dry.bytes_found) and real.bytes_found["s"]


def test_failures(db, system, events, tmp_path):
    failures = [OSError("busy")]

    def fail_once():
        if failures:
            raise failures.pop()

    sources = {
        "no file": SqliteTable(tmp_path / "missing.db", "t", created="at"),
        "no table 'absent'": db.table("absent"),
        "no column 'born'": db.table(created="born"),
        "busy": Hooked(db.plain([FRESH, FRESH, OLD, OLD, OLD]), fail_once),
    }
    ref = system.spawn(TtlExpirer([Shape(k, v, ttl=3600) for k, v in sources.items()], batch=2))
    ref.ask(Pause())
    first, second, third = (ref.ask(Tick()) for _ in range(3))
    assert (first.shapes_scanned, second.shapes_skipped, third.rows_expired) == (1, 4, 2)
    assert all(name in second.errors[name] for name in sources)
    assert len(events(ShapeFailed)) == 4 and len(system.health().problems) == 3
    assert not (tmp_path / "missing.db").exists()
    db.run("ALTER TABLE t RENAME TO aside")
    ref.ask(Tick())
    db.run("ALTER TABLE aside RENAME TO t")
    assert ref.ask(Tick()).rows_expired == 0  # from the start again


@all_stores
def test_one_node_works_on_a_shape_at_a_time(db, new_system):
    with Gate() as gate:
        shapes = [Shape("s", Hooked(db.plain([OLD]), gate), ttl=timedelta(hours=1))]
        a, b = (new_system().spawn(TtlExpirer(shapes)) for _ in range(2))
        working = in_thread(a.ask, Tick())
        gate.wait()
        assert b.ask(Tick()).shapes_skipped == 1
        a.ask(Pause())
    assert working.result(10).rows_expired == b.ask(Tick()).shapes_scanned == 1


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_around_the_removal(db, system, expire, store, moment):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, file TEXT", [(1, OLD, "a"), (2, OLD, "b")])
    code = """
        import os, sys
        sys.path.insert(0, sys.argv[1])
        from tables import Database
        from test_ttl import *
        from tickwright.actors import ActorSystem, ManualClock

        source = Hooked(Database(sys.argv[3]).table(), **{sys.argv[4]: lambda: os._exit(9)})
        system = ActorSystem(sys.argv[2], clock=ManualClock())
        system.spawn(TtlExpirer([Shape("s", source, ttl=3600, announce="gone")])).ask(Tick())
    """
    arguments = (__file__.rpartition("/")[0], store, db.address, moment)
    assert run_python(code, *arguments, env=WITH_SUPPORT).returncode == 9
    db.run("UPDATE t SET at = ? WHERE id = 2", FRESH)
    if moment == "after" and db.is_sqlite:
        db.run("INSERT INTO t VALUES (NULL, ?, 'takes the rowid 1')", FRESH)
    expire(Hooked(db.table()), announce="gone")
    assert [row["file"] for row in announced(system)] == (
        ["a", "b"] if moment == "after" else ["a"]
    )


@only_sqlite
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_space_is_given_back_and_no_setting_changes(db, system, expire, tmp_path, mode):
    db.run(f"PRAGMA auto_vacuum = {mode}")
    rows = [(n, "2020-01-01", b"\xff" * (2**20 if n == 0 else 5000)) for n in range(100)]
    db.fill('id, at DATETIME, "rowid" BLOB', rows)
    before = (file := tmp_path / "app #1?.db").stat().st_size
    reclaimed = expire(db.table(unit="iso"), announce="gone").bytes_reclaimed["s"]
    assert reclaimed == before - file.stat().st_size and bool(reclaimed) == bool(mode)
    assert db.run("PRAGMA auto_vacuum") + db.run("PRAGMA journal_mode") == [mode, "delete"]
    assert [list(row["rowid"]) for row in announced(system)[:2]] == [["omitted_bytes"], ["base64"]]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda table: Shape("s", table, ttl=0), "ttl"),
        (lambda table: Shape("s", table, ttl=1, anchor="updated"), "updated="),
        (lambda table: Shape("s", table, ttl=1, keep=("a = ?", 1)), "keep"),
        (lambda table: Shape("s", "app.db", ttl=1), "source"),
        (lambda table: TtlExpirer([Shape("s", table, ttl=1)] * 2), "two shapes"),
        (lambda table: SqliteTable("app.db", "t"), "created="),
        (lambda table: SqliteTable("app.db", "t", created="at", unit="seconds"), "unit"),
        (
            lambda table: PostgresTable("postgresql://u:hunter@2@127.0.0.1/d", "t", created="at"),
            "dsn",
        ),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mistake(SqliteTable("app.db", "t", created="at"))


@only_sqlite
def test_a_batch_is_sized_by_how_long_it_keeps_writers_out(db, system, tmp_path):
    seconds_a_row = 1e-5

    class Timed(SqliteTable):
        def remove(self, shape, cutoff, scan):
            removal = super().remove(shape, cutoff, scan)
            assert removal.locked > 0
            return attrs.evolve(removal, locked=removal.expired * seconds_a_row)

    db.run("""CREATE TABLE t AS WITH RECURSIVE n(i) AS (VALUES (1) UNION SELECT i + 1 FROM n
              WHERE i < 20000) SELECT 1e9 AS at FROM n""")
    table = Timed(tmp_path / "app #1?.db", "t", created="at", unit="s")
    ref = system.spawn(TtlExpirer([Shape("t", table, ttl=60)]))
    ref.ask(Pause())
    assert [ref.ask(Tick()).rows_examined for _ in range(5)] == [1000, 1500, 2000, 2000, 2000]
    seconds_a_row = 1e-3
    assert [ref.ask(Tick()).rows_examined for _ in range(2)] == [2000, 1000]
