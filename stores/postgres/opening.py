"""Finds the store in its schema, or makes it there."""

from importlib import resources

from ...messages import StoreError, StoreMismatch
from ..contract.store import FORMAT, check_recorded
from ..outbox.table import NAME as OUTBOX
from ..tables.statements import quoted
from ..url import StoreUrl
from .transaction import Transaction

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


# The roles that may work on the backlog, each quoted.
_USERS = """
SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(relacl) WHERE oid = 'keys'::regclass AND privilege_type = 'UPDATE'
"""


def open_store(transaction: Transaction, url: StoreUrl) -> str:
    """Returns its id, which is another if it was dropped and made anew."""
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
        raise StoreMismatch(f"there is no store in {url}")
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
    if not exists or "revoked" not in tables:
        _add_tables(transaction, url, role)
    recorded = transaction.ask("SELECT id::text, shards FROM tickwright_store")
    transaction.send("COMMIT")
    ((id, shards),) = recorded.rows
    check_recorded(url, format, shards, url.shards)
    return id


def _create(transaction: Transaction, url: StoreUrl) -> None:
    transaction.ask(f"SET LOCAL search_path = {quoted(url.schema)}")
    _run_script(transaction, "schema.sql")
    # Task ids and fences come from these numbers, and shouldn't repeat those of an earlier store.
    transaction.ask("SELECT setval('numbers', %(now)s)")
    sql = "INSERT INTO tickwright_store VALUES (gen_random_uuid(), %(format)s, %(shards)s)"
    transaction.ask(sql, format=FORMAT, shards=url.shards)


def _add_tables(transaction: Transaction, url: StoreUrl, role: str) -> None:
    transaction.lock("creating")  # and another process may have been quicker
    ((_, may_create, tables),) = transaction.ask(_SCHEMA, schema=url.schema).rows
    if "revoked" in tables:
        return
    if not may_create:
        raise _needs(url, role, f"GRANT CREATE ON SCHEMA {quoted(url.schema)} TO {quoted(role)}")
    _run_script(transaction, "format-2-additions.sql")
    for grantee in transaction.ask(_USERS).column:
        transaction.ask(f"GRANT ALL ON starts, revoked TO {grantee}")


def _run_script(transaction: Transaction, name: str) -> None:
    transaction.send((resources.files(__name__.rpartition(".")[0]) / name).read_text())


def _needs(url: StoreUrl, role: str, statement: str) -> StoreError:
    return StoreError(
        f"{url}: the role {role!r} may not make or use it. Have an administrator run: {statement};"
    )
