"""Tables as other programs write them: their times, their keys and who may see their rows."""

import random
import re

import pytest
from helpers import ROOT, command
from tables import FRESH, NOW, OLD, Hooked, announced, only_postgres, only_sqlite

from tickwright.actors import TtlExpirer
from tickwright.messages import ExpireAll, InvalidValue, Pause, RowsUnreadable, Tick
from tickwright.stores import PostgresTable, Shape
from tickwright.stores.tables.rows import Refusal


@pytest.mark.parametrize(
    ("value", "reading"),
    [
        ((NOW + 62_135_596_800) * 10**7, "as .NET ticks it is 2040-01-01"),
        (NOW - 978_307_200, "as seconds since 2001 it is 2040-01-01"),
        ((NOW - 978_307_200) * 10**9, "as nanoseconds since 2001 it is 2040-01-01"),
        (204001011430, "as the digits of a date it is 2040-01-01 14:30"),
        (20400101, "as the digits of a date it is 2040-01-01"),
        (10**9 // 3, "as Unix seconds it would be 1980-07-25"),
    ],
)
def test_no_unit_is_suggested_for_what_may_be_another_encoding(db, expire, events, value, reading):
    db.fill("id INTEGER PRIMARY KEY, at BIGINT", [(1, value)])
    assert expire(db.table(unit="iso")).rows_unreadable == 1
    (warning,) = events(RowsUnreadable)
    assert reading in warning.cause and re.findall(r'unit="(\w+)"', warning.cause) == ["iso"]


def test_a_suggestion_shows_its_date(db, expire, events):
    expire(db.plain([NOW * 1000]))
    assert events(RowsUnreadable)[0].cause.endswith('2040-01-01 00:00 UTC, try unit="ms"')


SPELLINGS = [  # of 22:59:59 UTC, with the hour left open
    "2039-12-31 {22}:59:59.987654321 +0000 UTC",
    "2039-12-31 {22}:59:59.5 +0000 UTC m=+12.500000001",
    "2039-12-31 {17}:59:59 -0500 EST",
    "2039-12-31 {19}:59:59 -0300 -03",
    "2039-12-31 {22}:59:59 UTC",
    "2039-12-31 {22}:59:59 GMT",
    "2039-12-31t{22}:59:59z",
    "2039-12-31T{17}:59:59-05:00[America/New_York]",
    "2039-12-31 {22}:59:59,250",
    "2039/12/31 {22}:59:59",
    "2039-12-31 {22}:59:59   ",
]


@pytest.mark.parametrize("column", ["TEXT", "CHAR(60)"])
def test_spellings_of_time(db, expire, column):
    def spelled(later):
        return [re.sub(r"{(\d+)}", lambda m: str(int(m[1]) + later), each) for each in SPELLINGS]

    kept = [*spelled(1), "2039/12/31"]
    doubtful = ["2020-01-01 10:00 CST", "2020/01-01", "01/02/2020", "2020-01-01 10:00 +0000 m="]
    doubtful += ["2020-01-01 10:00 GMT -0800", "2020-01-01 10:00 UTC -08", "2020-01-01 10:00Z PST"]
    rows = [*kept, *doubtful, *spelled(0), "2039/12/30"]
    db.fill(f"id INTEGER PRIMARY KEY, at {column}", enumerate(rows))
    report = expire(db.table(unit="iso"))
    assert (report.errors, report.rows_unreadable) == ({}, len(doubtful))
    assert db.ids() == [*range(len(kept) + len(doubtful))]


@pytest.mark.parametrize("tz", ["EET", "eet", "Europe/Athens"])
def test_a_zone_with_a_short_name_has_summer_time(db, expire, tz):
    column = "TEXT" if db.is_sqlite else "TIMESTAMP"
    db.fill(
        f"id INTEGER PRIMARY KEY, at {column}", [(1, "2039-08-15 09:00"), (2, "2039-08-15 10:00")]
    )
    expire(db.table(unit="iso"), tz=tz, ttl=NOW - 2_197_002_600)  # back to 06:30 UTC that day
    assert db.ids() == [2]


def rollbacks(monkeypatch):
    """Counts the removals that are refused from now on."""
    count, initialize = [], Refusal.__init__
    monkeypatch.setattr(Refusal, "__init__", lambda *a, **k: count.append(1) or initialize(*a, **k))
    return count


@pytest.mark.parametrize("deferred", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_rows_that_a_foreign_key_keeps_are_named_and_not_tried(db, system, deferred, monkeypatch):
    shape, refused = Shape("s", db.plain([OLD] * 20), ttl=3600), rollbacks(monkeypatch)
    db.fill(f"cart INTEGER CONSTRAINT item_fk REFERENCES t {deferred}", [(3,), (17,)], "items")
    name = "the foreign key items(cart)" if db.is_sqlite else "the constraint item_fk of items"
    ref = system.spawn(TtlExpirer([shape], batch=8))
    for removed in (18, 0):
        report = ref.ask(ExpireAll())
        assert (report.rows_expired, report.protected_by) == (removed, {"s": {name: 2}})
        assert f"2 by {name}" in system.health().problems[0]
    db.run("DELETE FROM items")
    assert ref.ask(Tick()).rows_expired == 2
    assert system.health().ok and not refused


def test_rows_that_only_trying_shows_to_be_kept_are_tried_hourly(db, system, clock, monkeypatch):
    shape, refused = Shape("s", db.plain([OLD] * 9), ttl=3600), rollbacks(monkeypatch)
    db.fill(
        "id INTEGER PRIMARY KEY, up INTEGER REFERENCES t ON DELETE CASCADE", [(1, 4)], "children"
    )
    db.fill("child INTEGER REFERENCES children", [(1,)], "guards")
    ref = system.spawn(TtlExpirer([shape]))
    ref.ask(Pause())
    first = ref.ask(Tick())
    assert first.rows_expired == 8 and "guards" in next(iter(first.protected_by["s"]))
    refused.clear()
    assert (ref.ask(Tick()).protected_by, refused) == (first.protected_by, [])
    db.run("DELETE FROM guards")
    clock.jump(3600)
    assert ref.ask(Tick()).rows_expired == 1 and system.health().ok


CHAINS = {
    "to the one before": lambda n: n - 1 if n else None,
    "to the one after": lambda n: n + 1 if n < 119 else None,
    "back and forth": lambda n: None if n == 0 else 120 - n if n < 60 else 119 - n,
    "in small rings": lambda n: n ^ 1,
}


@pytest.mark.parametrize("announce", [None, "gone"])
@pytest.mark.parametrize("refers", CHAINS.values(), ids=CHAINS)
def test_rows_that_refer_to_each_other_all_go(db, system, expire, refers, announce):
    db.fill(
        "id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t",
        [(n, OLD, None) for n in range(120)],
    )
    for number in range(120):
        db.run("UPDATE t SET up = ? WHERE id = ?", refers(number), number)
    report = expire(db.table(), batch=40, announce=announce)
    assert (report.rows_expired, report.rows_examined, report.rows_protected) == (120, 120, 0)
    assert [row["id"] for row in announced(system)] == ([*range(120)] if announce else [])


@pytest.mark.parametrize("announce", [None, "gone"])
def test_rings_go_beside_a_row_that_stays(db, expire, announce):
    rows = [(n, OLD, None) for n in range(301)] + [(301, FRESH, 300)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t", rows)
    db.run("UPDATE t SET up = (id + 150) % 300 WHERE id < 300")
    report = expire(db.table(), announce=announce)
    assert (report.rows_expired, report.rows_protected, db.ids()) == (300, 1, [300, 301])


def test_a_chain_in_random_order_is_followed(db, expire):
    ids = random.Random(1).sample(range(300), 300)
    rows = [(id, FRESH if n == 9 else OLD, ids[n - 1] if n else None) for n, id in enumerate(ids)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t", rows)
    source, examined = Hooked(table := db.table()), []
    source.scan = lambda *a: examined.append((scan := table.scan(*a)).examined) or scan
    report = expire(source, batch=50)
    assert (report.rows_expired, report.rows_protected, db.ids()) == (290, 9, sorted(ids[:10]))
    assert sum(examined) < 4 * 300


@only_sqlite
def test_a_row_that_a_trigger_puts_back_is_not_counted(db, expire):
    rows = [(1, OLD, None), (2, OLD, None), (3, FRESH, 2)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t", rows)
    db.run(
        "CREATE TRIGGER k AFTER DELETE ON t WHEN old.id = 1"
        " BEGIN INSERT INTO t VALUES (1, old.at, NULL); END"
    )
    report = expire(db.table())
    assert (report.rows_expired, report.rows_protected) == (0, 2)


def test_a_foreign_key_whose_collation_we_cannot_use(db, expire):
    ours, theirs = ("BINARY", "LOCALIZED") if db.is_sqlite else ('"C"', '"POSIX"')
    if db.is_sqlite:
        db.connection.create_collation(theirs, lambda a, b: (a > b) - (a < b))
    db.fill(f"id TEXT COLLATE {ours} PRIMARY KEY, at BIGINT", [("a", OLD), ("b", OLD)])
    db.fill(f"up TEXT COLLATE {theirs} REFERENCES t", [("b",)], "items")
    report = expire(db.table())
    assert (report.errors, report.rows_protected, db.ids()) == ({}, 1, ["b"])


@only_postgres
def test_the_rows_of_an_inheriting_table_keep_nothing(db, expire):
    table = db.plain([OLD])
    db.fill("up INTEGER REFERENCES t", [], "items")
    db.fill("", [(0,)], "old_items", "INHERITS (items)")
    assert expire(table).rows_expired == 1


def test_a_live_row_keeps_its_part_of_a_chain(db, system, clock):
    rows = [(n, FRESH + 100 if n == 50 else OLD, n - 1 if n else None) for n in range(120)]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, up INTEGER REFERENCES t", rows)
    ref = system.spawn(TtlExpirer([Shape("s", db.table(), ttl=3600)], batch=20))
    clock.advance(61)
    assert db.ids() == [*range(51)]
    assert "50 by" in system.health().problems[0]
    assert ref.ask(ExpireAll()).rows_protected == 50


@only_postgres
@pytest.mark.parametrize("announce", [None, "gone"])
def test_included_columns_are_no_part_of_the_key(db, system, expire, announce):
    columns = "id INTEGER, at BIGINT, note TEXT, more JSON, PRIMARY KEY (id) INCLUDE (note, more)"
    db.fill(columns, [(n, OLD, None, "{}") for n in range(12)])
    report = expire(db.table(), batch=4, announce=announce)
    assert (report.rows_expired, report.rows_examined, db.ids()) == (12, 12, [])
    assert len(announced(system)) == (12 if announce else 0)


@pytest.fixture
def janitor(db):
    """Makes the table as a role sees it that row-level security binds."""
    db.plain([OLD] * 3)
    db.fill("id INTEGER", [(1,)], "disputes")
    db.run(
        "CREATE FUNCTION disputed(int) RETURNS bool LANGUAGE plpgsql"
        " AS 'BEGIN RETURN $1 IN (SELECT id FROM disputes); END'"
    )
    db.run("CREATE FUNCTION contested(t) RETURNS bool RETURN disputed($1.id)")
    db.run('CREATE FUNCTION "is-disputed"(int) RETURNS bool RETURN disputed($1)')
    db.run("DROP ROLE IF EXISTS janitor; CREATE ROLE janitor LOGIN")
    db.run(
        "GRANT USAGE ON SCHEMA public TO janitor; GRANT SELECT, DELETE ON t, disputes TO janitor"
    )
    db.run("ALTER TABLE disputes ENABLE ROW LEVEL SECURITY")
    dsn = db.address.replace("test@", "janitor@")
    return lambda **options: PostgresTable(dsn, "t", created="at", unit="s", **options)


@only_postgres
@pytest.mark.parametrize(
    "keep", ["id IN (SELECT id FROM disputes)", "disputed(id)", "t.contested", '"is-disputed"(id)']
)
@pytest.mark.parametrize("itself", [False, True])
def test_a_keep_that_may_be_blind_removes_nothing(db, expire, janitor, keep, itself):
    if itself:
        db.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id < 2)")
    assert "BYPASSRLS" in expire(janitor(), keep=keep).errors["s"]
    assert db.ids() == [0, 1, 2]


@only_postgres
def test_a_table_under_row_security_expires_what_needs_no_other_row(db, expire, janitor):
    db.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id < 2)")
    assert "newer versions" in expire(janitor(key="at")).errors["s"]
    assert (expire(janitor(), keep="abs(t.id) = 1 OR id::text = 'table'").errors, db.ids()) == (
        {},
        [1, 2],
    )


@only_postgres
def test_a_trigger_may_write_under_row_security(db, expire, janitor):
    db.run("GRANT INSERT ON disputes TO janitor; CREATE POLICY p ON disputes WITH CHECK (true)")
    db.run(
        "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN INSERT INTO disputes VALUES (OLD.id); RETURN OLD; END'"
    )
    db.run("CREATE TRIGGER audit AFTER DELETE ON t FOR EACH ROW EXECUTE FUNCTION audit()")
    assert (expire(janitor(), keep="id = 2").errors, db.ids()) == ({}, [2])


@only_postgres
def test_the_question_mark_of_jsonb(db, expire):
    rows = [(1, OLD, "{}"), (2, OLD, '{"star": 1}'), (3, OLD, '{"pin": 1}')]
    db.fill("id INTEGER PRIMARY KEY, at BIGINT, tags JSONB", rows)
    assert "as ??" in expire(db.table(), keep=("tags ? ?", ["star"])).errors["s"]
    expire(db.table(), keep="tags ? 'star' OR tags ?| ARRAY['pin'] -- why?")
    assert db.ids() == [2, 3]
    expire(db.table(), keep=("tags ?? ?", ["star"]))
    assert db.ids() == [2]


@only_postgres
@pytest.mark.parametrize(
    ("scheme", "query", "table"),
    [
        ("postgresql", "", "depot.scans"),
        ("postgresql+psycopg", "?schema=depot", "scans"),
        ("postgres", "?sslmode=disable&schema=public", "depot.scans"),
    ],
)
def test_the_command_takes_the_urls_and_names_that_hosts_have(db, scheme, query, table):
    db.run("DROP SCHEMA IF EXISTS depot CASCADE; CREATE SCHEMA depot")
    db.fill(
        "id INTEGER PRIMARY KEY, at DATE", [(1, "2021-01-01"), (2, "2021-01-01")], "depot.scans"
    )
    db.fill("scan INTEGER CONSTRAINT audited REFERENCES depot.scans", [(2,)], "audits")
    url = db.address.replace("postgresql", scheme) + query
    result = command("ttl", url, table, "--created", "at", "--ttl", "30d", "--tz", "utc")
    assert result.stdout == "1 of 2 rows removed; 1 protected rows kept.\n"
    assert result.stderr == "1 kept by the constraint audited of audits\n"


def test_an_option_that_postgres_lacks_is_named():
    with pytest.raises(InvalidValue, match="'pool_size'"):
        PostgresTable("postgresql://u:pw@127.0.0.1/d?pool_size=5", "t", created="at")


@only_sqlite
def test_a_triggers_words_are_reported(db, expire):
    table = db.plain([OLD, OLD])
    db.run(
        "CREATE TRIGGER x BEFORE DELETE ON t WHEN old.id BEGIN SELECT RAISE(ABORT, 'on hold'); END"
    )
    assert expire(table).protected_by == {"s": {"a trigger or constraint that says: on hold": 1}}


def test_the_manuals_spellings_are_read(db, expire):
    manual = (ROOT / "docs/ttl.md").read_text()
    examples = re.findall(r"`(2026[-/].*?)`", manual)
    db.fill("id INTEGER PRIMARY KEY, at TEXT", enumerate(examples))
    assert expire(db.table(unit="iso")).rows_expired == len(examples) > 12
