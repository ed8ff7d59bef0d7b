"""What a host's tables and writers do that could cost a row, an announcement or a stall."""

import contextlib
import sqlite3

import psycopg
import pytest
from helpers import run_python
from tables import FRESH, OLD, Hooked, announced, only_postgres, only_sqlite

from tickwright.actors import TtlExpirer
from tickwright.messages import ExpireAll
from tickwright.stores import Shape


def test_a_misspelt_column_in_keep_removes_nothing(db, expire):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, pin TEXT", [(1, OLD, '"x"'), (2, OLD, "")])
    assert "pni" in expire(db.table(), keep=('"pni" = ?', ["x"])).errors["s"]
    assert db.ids() == [1, 2]
    expire(db.table(), keep=""""pin" = '"x"' """)
    assert db.ids() == [1]


def test_a_row_without_a_version_keeps_its_key(db, expire):
    rows = [(1, OLD, "doc", None), (2, FRESH, "doc", 2)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, name TEXT, version INTEGER", rows)
    assert expire(db.table(key="name", version="version")).rows_expired == 0
    assert db.ids() == [1, 2]


def test_exactly_the_removed_rows_are_announced(db, system, expire):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, token INTEGER", [(1, OLD, 0), (2, OLD, 0)])
    source = Hooked(
        db.table(),
        before=lambda: db.run("UPDATE t SET at = ?, token = 1 WHERE id = 1", FRESH),
        after=lambda: db.run("INSERT INTO t VALUES (2, ?, 0)", FRESH),
    )
    expire(source, announce="gone")
    assert announced(system) == [{"id": 2, "at": OLD, "token": 0}]


def test_a_row_that_a_cascade_takes_first_is_announced(db, system, expire):
    rows = [(n, OLD, 0) for n in range(300)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t ON DELETE CASCADE", rows)
    expire(db.table(), announce="gone")
    assert [row["id"] for row in announced(system)] == list(range(300))


@only_sqlite
def test_a_row_that_a_trigger_quietly_keeps_is_counted(db, expire):
    table = db.plain([OLD, OLD])
    db.run("CREATE TRIGGER x BEFORE DELETE ON t WHEN old.id = 1 BEGIN SELECT RAISE(IGNORE); END")
    report = expire(table)
    assert (report.rows_expired, report.rows_protected) == (1, 1)


@only_sqlite
def test_tables_made_anew_for_each_pass_share_one_connection(db, system, monkeypatch):
    db.plain([OLD] * 10)
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: opened.append(a[0]) or connect(*a, **k))
    ref = system.spawn(TtlExpirer(lambda: [Shape("s", db.table(), ttl=3600)], batch=2))
    assert ref.ask(ExpireAll()).rows_expired == 10
    assert sum("app" in name.rpartition("/")[2] for name in opened) == 1


@only_sqlite
def test_a_fork_during_a_pass(db):
    db.plain([10**9] * 3000)
    code = """
        import os, signal, sys, warnings
        from tickwright.actors import ActorSystem, TtlExpirer
        from tickwright.messages import ExpireAll
        from tickwright.stores import Shape, SqliteTable

        warnings.simplefilter("ignore")
        shape = Shape("s", SqliteTable(sys.argv[1], "t", created="at", unit="s"), ttl=1)
        with ActorSystem("sqlite:///:memory:") as system:
            system.spawn(TtlExpirer([shape], batch=1)).tell(ExpireAll(dry_run=True))
            for _ in range(10):
                if not (child := os.fork()):
                    signal.alarm(20)
                    report = system.spawn(TtlExpirer([shape])).ask(ExpireAll(dry_run=True))
                    os._exit(report.rows_expired != 3000)
                assert os.waitpid(child, 0)[1] == 0
    """
    assert run_python(code, db.address).returncode == 0


@only_postgres
def test_placeholder_times_are_kept(db, expire):
    times = ["0001-01-01", "epoch", "-infinity", "2020-01-01"]
    db.fill("id INTEGER PRIMARY KEY, at TIMESTAMPTZ", enumerate(times))
    assert expire(db.table(unit=None)).rows_unreadable == 3
    assert db.ids() == [0, 1, 2]


@only_postgres
@pytest.mark.parametrize("key", [(), "id"])
def test_a_locked_row_is_passed_over(db, expire, key):
    db.plain([OLD] * 20)
    with contextlib.closing(psycopg.connect(db.address)) as other:
        other.execute("SELECT FROM t WHERE id = 7 FOR UPDATE")
        report = expire(db.table(key=key))
    assert (report.errors, report.rows_protected, db.ids()) == ({}, 1, [7])


@only_postgres
def test_a_locked_table_holds_up_no_other(db, system):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT", [(1, OLD)], name="busy")
    shapes = [Shape("busy", db.table("busy"), ttl=3600), Shape("t", db.plain([OLD]), ttl=3600)]
    with contextlib.closing(psycopg.connect(db.address)) as other:
        other.execute("LOCK busy")
        report = system.spawn(TtlExpirer(shapes)).ask(ExpireAll())
    assert (list(report.errors), db.ids()) == (["busy"], [])


@only_postgres
def test_an_announced_numeric_keeps_its_digits(db, system, expire):
    long = "12345678901234567.0123456789"
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, x NUMERIC", [(1, OLD, long), (2, OLD, "1.50")])
    expire(db.table(), announce="gone")
    assert [row["x"] for row in announced(system)] == [long, 1.5]
