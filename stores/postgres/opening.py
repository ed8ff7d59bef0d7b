"""Finds the store in its schema, or makes it there."""

from collections.abc import Callable
from typing import TypeVar

from ...messages import StoreError, StoreMismatch
from ..contract.store import FORMAT, IF_NO_STORE, check_recorded
from ..migrations import postgres as upgrade
from ..migrations.old_nodes import OldNode, outwait_old_nodes
from ..migrations.sql import Mover
from ..outbox.table import NAME as OUTBOX
from ..sql.store import script_of, shared_schema
from ..tables.statements import quoted
from ..url import StoreUrl
from .hot import load_timers
from .transaction import PostgresTransaction

T = TypeVar("T")

_OLDEST_SERVER = 14

_SERVER = """
SELECT current_setting('server_version_num')::int / 10000, current_setting('server_encoding'),
       current_user::text, has_database_privilege(current_database(), 'CREATE')
"""
_SCHEMA = """
SELECT has_schema_privilege(oid, 'USAGE'), has_schema_privilege(oid, 'CREATE'),
       ARRAY(SELECT relname::text FROM pg_class
             WHERE relnamespace = pg_namespace.oid AND relkind IN ('r', 'p', 'v', 'm', 'f'))
FROM pg_namespace WHERE nspname = %(schema)s
"""


_STORE = """
CREATE TABLE tickwright_store (
    id uuid PRIMARY KEY,  -- tells this store from one that was made in its place
    format int NOT NULL,
    shards int NOT NULL
);
CREATE SEQUENCE numbers
"""


def open_store(transaction: PostgresTransaction, url: StoreUrl) -> tuple[str, bool]:
    """Returns its id, which is another if it was made anew, and whether it needs an upgrade."""
    server, found = transaction.ask(_SERVER), transaction.ask(_SCHEMA, schema=url.schema)
    version, encoding, role, may_add_schema = server.rows[0]
    if version < _OLDEST_SERVER:
        raise StoreMismatch(f"{url} has version {version}: it needs {_OLDEST_SERVER} or later")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreMismatch(f"{url} has the encoding {encoding}: it needs UTF8")
    if not any("tickwright_store" in tables for *_, tables in found.rows):
        transaction.lock("creating")  # and another process may have been quicker
        found = transaction.ask(_SCHEMA, schema=url.schema)
    may_use, may_create, tables = found.rows[0] if found.rows else (True, True, list[str]())
    exists, schema = "tickwright_store" in tables, quoted(url.schema)
    if not exists and not url.create:
        raise StoreMismatch(f"there is no store in {url}{IF_NO_STORE}")
    if not exists and set(tables) - {OUTBOX}:  # which may share the schema
        raise StoreMismatch(f"{url} holds other tables: give Tickwright a schema of its own")
    if not (found.rows or may_add_schema):
        raise _needs(url, role, f"CREATE SCHEMA {schema} AUTHORIZATION {quoted(role)}")
    if not may_use or not (exists or may_create):
        raise _needs(url, role, f"GRANT USAGE, CREATE ON SCHEMA {schema} TO {quoted(role)}")
    if not found.rows:
        transaction.ask(f"CREATE SCHEMA {schema}")
    if not exists:
        _create(transaction, url)
    # The format first, before any other column is relied on.
    format = transaction.ask("SELECT format FROM tickwright_store").value
    check_recorded(url, format, url.shards, url.shards)
    # The tables are read again, as another process may have begun the upgrade since.
    is_old = format < FORMAT or upgrade.OLD_TABLES.is_under_way(transaction)
    if is_old and not may_create:
        raise _needs(url, role, f"GRANT CREATE ON SCHEMA {schema} TO {quoted(role)}")
    recorded = transaction.ask("SELECT id::text, shards FROM tickwright_store")
    transaction.send("COMMIT")
    ((id, shards),) = recorded.rows
    check_recorded(url, format, shards, url.shards)
    return id, is_old


def upgrade_store(
    next_step: Callable[[], PostgresTransaction], url: StoreUrl, *, may_wait: bool
) -> None:
    def step(work: Callable[[PostgresTransaction], T]) -> T:
        result = work(transaction := next_step())
        transaction.send("COMMIT")
        return result

    def begin(transaction: PostgresTransaction) -> list[OldNode]:
        return upgrade.begin(transaction, lambda: _make_tables(transaction))

    outwait_old_nodes(url, lambda: step(begin), may_wait=may_wait)
    mover = Mover(upgrade.OLD_TABLES, load_timers)
    while step(mover.step):
        pass


def _create(transaction: PostgresTransaction, url: StoreUrl) -> None:
    transaction.ask(f"SET LOCAL search_path = {quoted(url.schema)}")
    transaction.send(_STORE)
    _make_tables(transaction)
    transaction.ask("INSERT INTO last_epoch VALUES (0)")
    # Task ids and fences come from these numbers, and shouldn't repeat those of an earlier store.
    transaction.ask("SELECT setval('numbers', %(now)s)")
    sql = "INSERT INTO tickwright_store VALUES (gen_random_uuid(), %(format)s, %(shards)s)"
    transaction.ask(sql, format=FORMAT, shards=url.shards)


def _make_tables(transaction: PostgresTransaction) -> None:
    transaction.send(shared_schema(), script_of(__name__.rpartition(".")[0]))


def _needs(url: StoreUrl, role: str, statement: str) -> StoreError:
    return StoreError(
        f"{url}: the role {role!r} may not make or use it. Have an administrator run: {statement};"
    )
