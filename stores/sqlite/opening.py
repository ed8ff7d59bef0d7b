"""Opens a file, and makes or upgrades the store in it."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable
from typing import TypeVar

from ...messages import StoreMismatch
from ..contract.store import FORMAT, IF_NO_STORE, check_recorded
from ..contract.text import from_bytes
from ..migrations import sqlite as upgrade
from ..migrations.old_nodes import OldNode, outwait_old_nodes
from ..migrations.sql import Mover
from ..rules.cron import next_or_parked
from ..sql.store import script_of, shared_schema
from ..url import MEMORY, StoreUrl
from . import big_timers
from .dialect import translated
from .log_file import MOST_BYTES
from .queries import run_script, value
from .transaction import Connection, SqliteTransaction

T = TypeVar("T")

APPLICATION_ID = 0x54775274
_OLDEST_SQLITE = (3, 35)
_STATEMENTS = 384  # that a connection keeps compiled
_BETWEEN_STEPS = 0.002  # seconds, in which another process can take the lock


def transact(connection: sqlite3.Connection, work: Callable[[], T]) -> T:
    try:
        connection.execute("BEGIN IMMEDIATE")
        result = work()
        connection.execute("COMMIT")
        return result
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def open_store(
    url: StoreUrl, now: Callable[[], int], cache_kib: int, has_real_clock: bool
) -> Connection:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found, needed = (
            ".".join(map(str, v)) for v in (sqlite3.sqlite_version_info, _OLDEST_SQLITE)
        )
        raise StoreMismatch(f"{url} needs SQLite {needed} or later, and this Python has {found}")
    if not url.create and not os.path.exists(url.path):
        raise StoreMismatch(f"there is no store at {url.path}{IF_NO_STORE}")
    if url.path != MEMORY and not os.path.exists(url.path):
        _make_private_file(os.path.realpath(url.path))
    connection = sqlite3.connect(
        url.path,
        timeout=0,
        isolation_level=None,
        check_same_thread=False,
        factory=Connection,
        cached_statements=_STATEMENTS,
    )
    try:
        connection.text_factory = from_bytes
        connection.create_function("next_cron", 2, next_or_parked)
        connection.execute("PRAGMA wal_autocheckpoint = 0")  # see database.py
        found = _format_of(connection, url)
        if not found:
            if not url.create:
                raise StoreMismatch(f"there is no store in {url.path}{IF_NO_STORE}")
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")  # each time, as a restored backup lacks it
        if not found:
            transact(connection, lambda: _create(connection, url))
        elif found < FORMAT or upgrade.is_under_way(SqliteTransaction(connection, 0)):
            _upgrade(connection, url, now, has_real_clock)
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


def _create(connection: Connection, url: StoreUrl) -> None:
    if not _format_of(connection, url):  # again, as another process may have been quicker
        _make_tables(connection)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        sql = "INSERT INTO meta VALUES ('shards', ?), ('fence', 0), ('numbers', 0)"
        connection.execute(sql, (url.shards,))
        connection.execute("INSERT INTO last_epoch VALUES (0)")


def _make_tables(connection: Connection) -> None:
    run_script(connection, translated(shared_schema()))
    run_script(connection, script_of(__name__.rpartition(".")[0]))
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def _upgrade(
    connection: Connection, url: StoreUrl, now: Callable[[], int], has_real_clock: bool
) -> None:
    def step(work: Callable[[SqliteTransaction], T]) -> T:
        time.sleep(_BETWEEN_STEPS)
        return transact(connection, lambda: work(SqliteTransaction(connection, now())))

    def begin(transaction: SqliteTransaction) -> list[OldNode]:
        if (found := _format_of(connection, url)) == FORMAT:
            return []
        return upgrade.begin(transaction, found, lambda: _make_tables(connection))

    connection.execute(f"PRAGMA busy_timeout = {round(url.timeout * 1000)}")
    outwait_old_nodes(url, lambda: step(begin), may_wait=has_real_clock)
    mover = Mover(upgrade.OLD_TABLES, big_timers.load)
    while step(mover.step):
        if os.path.getsize(f"{os.path.realpath(url.path)}-wal") > MOST_BYTES:
            _checkpoint(connection, url)
    connection.execute("PRAGMA busy_timeout = 0")


def _checkpoint(connection: Connection, url: StoreUrl) -> None:
    """Under the write lock: see `SqliteDatabase._checkpoint_if_due`."""
    with contextlib.closing(sqlite3.connect(url.path, timeout=url.timeout)) as other:
        transact(connection, lambda: other.execute("PRAGMA wal_checkpoint").fetchall())
