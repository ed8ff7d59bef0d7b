"""Opens a file, and makes or upgrades the store in it."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any, TypeVar

from ...messages import StoreMismatch
from ..contract.store import FORMAT, SHARED_US, check_recorded
from ..contract.text import from_bytes
from ..rules.cron import next_or_parked
from ..url import MEMORY, StoreUrl
from .log_file import MOST_BYTES
from .queries import value

T = TypeVar("T")

RUN_JOB = "-- run the job"
APPLICATION_ID = 0x54775274
_SCRIPTS = ("schema.sql", "format-2.sql")  # each leads from the format before to its own
_OLDEST_SQLITE = (3, 35)


class Connection(sqlite3.Connection):
    """aiosqlite makes a hop between threads for each statement. For a whole transaction in one
    hop, put a function in `job`, and have it execute the script `RUN_JOB`.
    """

    job: Callable[[], object] | None = None

    def executescript(self, script: str, /) -> Any:
        if script != RUN_JOB:
            return super().executescript(script)
        job, self.job = self.job, None
        return job and job()


def transact(connection: sqlite3.Connection, work: Callable[[], T]) -> T:
    try:
        connection.execute("BEGIN IMMEDIATE")
        result = work()
        connection.execute("COMMIT")
        return result
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def open_store(url: StoreUrl, now: int, cache_kib: int) -> Connection:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found, needed = (
            ".".join(map(str, v)) for v in (sqlite3.sqlite_version_info, _OLDEST_SQLITE)
        )
        raise StoreMismatch(f"{url} needs SQLite {needed} or later, and this Python has {found}")
    if not url.create and not os.path.exists(url.path):
        raise StoreMismatch(f"there is no store at {url.path}")
    if url.path != MEMORY and not os.path.exists(url.path):
        _make_private_file(os.path.realpath(url.path))
    connection = sqlite3.connect(
        url.path, timeout=0, isolation_level=None, check_same_thread=False, factory=Connection
    )
    try:
        connection.text_factory = from_bytes
        connection.create_function("next_cron", 2, next_or_parked)
        connection.create_function("format_2", 0, int)  # see payloads.py
        connection.execute("PRAGMA wal_autocheckpoint = 0")  # see database.py
        found = _format_of(connection, url)
        if not found:
            if not url.create:
                raise StoreMismatch(f"there is no store in {url.path}")
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")  # each time, as a restored backup lacks it
        if found < FORMAT or _lacks_additions(connection):
            transact(connection, lambda: _bring_up_to_date(connection, url, now))
        connection.execute("PRAGMA synchronous = NORMAL")  # see log_file.py
        connection.execute(f"PRAGMA cache_size = -{cache_kib}")
        connection.execute(f"PRAGMA journal_size_limit = {MOST_BYTES}")
    except BaseException:
        connection.close()
        raise
    return connection


def _make_private_file(path: str) -> None:
    """Only its owner may read it, and SQLite gives the files beside it the same permissions.

    It is closed before it has its name, as to close it later would drop this process's locks.
    """
    # Another may have been quicker. If the folder is at fault, SQLite will say so.
    with contextlib.suppress(OSError):
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".tickwright-")
        os.close(descriptor)
        try:
            os.link(draft, path)
        finally:
            os.unlink(draft)


def _lacks_additions(connection: sqlite3.Connection) -> bool:
    return not value(connection, "SELECT 1 FROM sqlite_master WHERE name = 'revoked'")


def _format_of(connection: sqlite3.Connection, url: StoreUrl) -> int:
    """0 for an empty file. Raises `StoreMismatch` for one that isn't this store."""
    owner, format, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        return 0
    if owner != APPLICATION_ID:
        raise StoreMismatch(f"{url} holds other tables: give Tickwright its own file")
    check_recorded(url, format, url.shards, url.shards)  # before any table's layout is relied on
    shards = value(connection, "SELECT value FROM meta WHERE name = 'shards'")
    check_recorded(url, format, shards, url.shards)
    return format


def _bring_up_to_date(connection: sqlite3.Connection, url: StoreUrl, now: int) -> None:
    found = _format_of(connection, url)  # again, as another process may have been quicker
    additions = ["format-2-additions.sql"] if _lacks_additions(connection) else []
    for script in [*_SCRIPTS[found:], *additions]:
        for statement in _statements(script):
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT}")
    if found == 1:
        connection.execute("INSERT INTO meta VALUES ('shared_until', ?)", (now + SHARED_US,))
    if not found:
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(
            "INSERT INTO meta VALUES ('shards', ?), ('fence', 0), ('epoch', 0)", (url.shards,)
        )
        # Task ids come from positions, and shouldn't repeat those of a file that this one replaces.
        connection.execute("INSERT INTO sqlite_sequence VALUES ('entries', ?)", (now,))


def _statements(script: str) -> Iterator[str]:
    """One by one, because `executescript` would commit the transaction."""
    statement = ""
    folder = resources.files(__name__.rpartition(".")[0])
    for line in (folder / script).read_text().splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
