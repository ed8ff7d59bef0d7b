"""Pieces of SQL that several tables' statements have in common."""

import hashlib
from typing import Any

from ..contract.scope import Scope
from ..contract.steps import in_steps
from ..contract.text import to_bytes
from .transaction import Row, Transaction

ITS = "queue = %(queue)s AND key = %(key)s"
TENANT = "split_part(key, chr(9), 1)"
# An id may be too long for one of PostgreSQL's indexes, so they have its hash.
ID_HASH = "hashtextextended(id, 0)"
HAS_ID = f"{ID_HASH} = hashtextextended(%(id)s, 0) AND id = %(id)s"  # of `ended_tasks`
_NAME = "{} || chr(9) || {} || chr(9) || {}"
_ITS_NAME = _NAME.format("queue", "key", "id")
_THAT_NAME = _NAME.format("%(queue)s::text", "%(key)s", "%(id)s")
IS_THAT_TASK = (  # of `queued_tasks`
    f"hashtextextended({_ITS_NAME}, 0) = hashtextextended({_THAT_NAME}, 0)"
    f" AND {_ITS_NAME} = {_THAT_NAME}"
)
SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
AT_PLACES = "ctid = ANY(%(places)s::tid[])"
_AFTER_ALL_KEYS = chr(0x10FFFF) * 257  # the last character, and more bytes than a key may have


def among(query: str) -> str:
    """A condition for the rows whose `ctid` the query gives."""
    return f"ctid = ANY(ARRAY({query}))"


def queues_in(table: str) -> str:
    """A query that hops from each queue of the table to the next, and reads nothing between."""
    first = f"SELECT queue FROM {table} WHERE {{}} ORDER BY queue LIMIT 1"
    return f"""
        WITH RECURSIVE hops (name) AS (
            SELECT ({first.format("true")}) UNION ALL
            SELECT ({first.format("queue > hops.name")}) FROM hops WHERE name IS NOT NULL)
        SELECT name FROM hops WHERE name IS NOT NULL
    """


def within(scope: Scope, first: str = "") -> tuple[str, dict[str, Any]]:
    """A condition on `queue` and `key`, and its values. It leaves out the keys before `first`.

    The key gets one lower bound. Given two, SQLite may enter an index by the weaker.
    """
    terms = [] if scope.queue is None else ["queue = %(queue)s"]
    lowest = "" if scope.tenant is None else f"{scope.tenant}\t{scope.prefix}"
    if scope.key is not None:
        terms.append("key = %(key)s" if scope.key >= first else "false")
    else:
        if first > lowest:
            terms.append("key >= %(first)s")
        elif lowest:
            terms.append("key >= %(tenant)s || chr(9) || %(prefix)s")
        if scope.prefix:
            terms.append(f"key < %(tenant)s || chr(9) || %(prefix)s || '{_AFTER_ALL_KEYS}'")
        elif lowest:
            terms.append("key < %(tenant)s || chr(10)")
    return " AND ".join(terms) or "true", scope._asdict() | {"first": first}


def delete_step(transaction: Transaction, table: str, query: str, /, **values: Any) -> list[Row]:
    """A step of the rows of a query, whose columns are `ctid AS place`, any others and `size`.

    Returns those, and doesn't read the content.
    """
    rows = next(in_steps(transaction.ask(query, **values).rows, lambda row: row[-1]), list[Row]())
    if rows:
        transaction.ask(f"DELETE FROM {table} WHERE {AT_PLACES}", places=[row[0] for row in rows])
    return rows


def digest_of(name: str) -> bytes:
    return hashlib.sha256(to_bytes(name)).digest()
