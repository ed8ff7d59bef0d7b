"""A host's database, for the tests of TTL."""

import sqlite3

import psycopg
import pytest

from tickwright.stores import PostgresTable, SqliteTable

NOW = 2_208_988_800  # where a ManualClock starts: 2040-01-01
OLD, FRESH = NOW - 5000, NOW - 5
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)


class Database:
    def __init__(self, address):
        self.address, self.is_sqlite = address, not address.startswith("postgres")
        self.connection = self.connect()

    def connect(self):
        if self.is_sqlite:
            return sqlite3.connect(self.address, isolation_level=None, check_same_thread=False)
        return psycopg.connect(self.address, autocommit=True)

    def run(self, sql, *parameters):
        cursor = self.connection.execute(
            sql if self.is_sqlite else sql.replace("?", "%s"), *filter(None, [parameters])
        )
        return [row[0] for row in cursor.fetchall()] if cursor.description else None

    def fill(self, columns, rows, name="t", options=""):
        self.run(f"CREATE TABLE {name} ({columns}) {options}")
        self.run("BEGIN")
        for row in rows:
            self.run(f"INSERT INTO {name} VALUES ({','.join('?' * len(row))})", *row)
        self.run("COMMIT")

    def plain(self, times):
        self.fill("id INTEGER PRIMARY KEY, at BIGINT", enumerate(times))
        return self.table()

    def table(self, name="t", **options):
        kind = SqliteTable if self.is_sqlite else PostgresTable
        return kind(self.address, name, **{"created": "at", "unit": "s"} | options)

    def ids(self):
        return self.run("SELECT id FROM t ORDER BY id")


class Hooked:
    """A source of the host's own, which wraps another."""

    local, identity = False, "hooked"

    def __init__(self, source, before=lambda: None, after=lambda: None):
        self.source, self.before, self.after = source, before, after
        self.scan, self.gone, self.close = source.scan, source.gone, source.close

    def remove(self, shape, cutoff, scan):
        self.before()
        removal = self.source.remove(shape, cutoff, scan)
        self.after()
        return removal


def announced(system):
    batches = iter(lambda: system.backlog.claim("gone"), None)
    return sorted((task.payload for batch in batches for task in batch), key=lambda row: row["id"])
