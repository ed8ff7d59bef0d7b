"""Pieces of SQL that several tables' statements have in common."""

from typing import Any

from ..contract.scope import Scope
from ..contract.steps import ROW_BYTES, STEP_BYTES

ROWS_A_STEP = STEP_BYTES // ROW_BYTES


def one_step(columns: str, query: str, size: str = "octet_length(body)") -> str:
    """The first rows of a query with a LIMIT, as many as make a step. No other body is read."""
    before = f"sum({size} + {ROW_BYTES}) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    return f"""
        SELECT {columns} FROM (SELECT *, {before} AS before FROM ({query}) AS found) AS weighed
        WHERE coalesce(before, 0) < {STEP_BYTES}
    """


def among(query: str) -> str:
    """A condition for the rows whose `ctid` the query gives."""
    return f"ctid = ANY(ARRAY({query}))"


def lock_keys(columns: str, condition: str = "true") -> str:
    """A query that locks the `keys` of a `queue`. Give them sorted, so that no two calls deadlock.

    With `key = ANY(...) ORDER BY key`, PostgreSQL would go through the whole queue to spare a sort.
    """
    return f"""
        SELECT locked.* FROM unnest(%(keys)s::text[]) AS wanted (name), LATERAL (
            SELECT {columns} FROM keys
            WHERE queue = %(queue)s AND key = wanted.name AND {condition} FOR UPDATE) AS locked
    """


def queues_in(table: str) -> str:
    """A query that hops from each queue of the table to the next, and reads nothing between."""
    first = f"SELECT queue FROM {table} WHERE {{}} ORDER BY queue LIMIT 1"
    return f"""
        WITH RECURSIVE hops (name) AS (
            SELECT ({first.format("true")}) UNION ALL
            SELECT ({first.format("queue > hops.name")}) FROM hops WHERE name IS NOT NULL)
        SELECT name FROM hops WHERE name IS NOT NULL
    """


def within(scope: Scope) -> tuple[str, dict[str, Any]]:
    """A condition on `queue` and `key`, and its values."""
    terms = [] if scope.queue is None else ["queue = %(queue)s"]
    if scope.key is not None:
        terms.append("key = %(key)s")
    elif scope.tenant is not None:
        terms.append("key >= %(tenant)s || chr(9) AND key < %(tenant)s || chr(10)")
    return " AND ".join(terms) or "true", scope._asdict()


def with_id(position: str = "position", body: str = "body") -> str:
    """The body, with the id that a fired timer gets from its position."""
    its_id = f"convert_to(to_hex({position}) || '-0', 'UTF8')"
    return f"CASE WHEN substr({body}, 1, 1) = chr(9)::bytea THEN {its_id} || {body} ELSE {body} END"


def id_of(body: str) -> str:
    """For a body that has its id."""
    return f"substr({body}, 1, greatest(position(chr(9)::bytea IN {body}) - 1, 0))"


def queued(keys: str) -> str:
    """The first `rows` entries of the keys that meet a condition, by key and position.

    Those of `after_key` begin past the position `after`. Each has its key's columns too.
    """
    after = "CASE WHEN k.key = %(after_key)s THEN %(after)s ELSE 0 END"
    return f"""
        SELECT k.queue, k.key, floor, first_position, attempt, held, singly, until, e.*
        FROM (SELECT * FROM keys WHERE {keys} ORDER BY key LIMIT %(rows)s + 1) AS k, LATERAL (
            SELECT first_position AS position, first_set_at AS set_at, first_due_at AS due_at,
                   first_priority AS priority, false AS ended, false AS untried,
                   NULL AS error, NULL AS progress, first_body AS body
            WHERE first_position > {after}
            UNION ALL (
                SELECT position, set_at, due_at, priority, ended, untried, error, progress, body
                FROM entries WHERE queue = k.queue AND key = k.key
                AND position >= greatest(k.floor, {after} + 1) ORDER BY position LIMIT %(rows)s)
        ) AS e LIMIT %(rows)s
    """
