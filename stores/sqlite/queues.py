"""The settings and pauses of queues, in SQLite."""

import json
from collections.abc import Callable, Iterator, Mapping
from sqlite3 import Connection
from typing import Any

from ..contract.wakeups import LeasesRevoked, WorkReady
from ..rules.fairness import A_STEP
from ..rules.limits import Settings
from .database import Database
from .queries import array, value
from .turns import SORTED, TENANT, steering_of, turns_of

_LEASED = "keys INDEXED BY keys_leased WHERE queue = :queue AND fence IS NOT NULL"
_COUNT_LEASES = f"""
UPDATE keys SET tenant = {TENANT} WHERE queue = :queue AND key IN (
    SELECT key FROM {_LEASED} AND tenant IS NULL)
"""
_TENANTS = f"""
SELECT json_group_array(tenant) FROM (
    SELECT tenant FROM turns WHERE queue = :queue AND tenant >= :first
    ORDER BY tenant LIMIT {A_STEP})
"""
_STILL_SORTED = f"""
SELECT EXISTS (SELECT 1 FROM paused WHERE queue = :queue)
    OR EXISTS (SELECT 1 FROM keys INDEXED BY keys_sorted WHERE queue = :queue AND until = {SORTED})
"""


class SqliteQueues:
    def __init__(self, database: Database) -> None:
        self._database = database

    def settings(self, queue: str) -> Settings:
        return self._database.run(lambda connection, _: steering_of(connection, queue).settings)

    def paused_tenants(self, queue: str) -> list[str]:
        sql = "SELECT json_group_array(tenant) FROM paused WHERE queue = ?"
        return self._database.read(lambda connection, _: array(connection, sql, (queue,)))

    def names(self) -> list[str]:
        sql = "SELECT json_group_array(queue) FROM queues"
        return self._database.read(lambda connection, _: array(connection, sql))

    def configure(self, queue: str, changes: Mapping[str, Any]) -> Iterator[bool]:
        def change(connection: Connection, _: int) -> bool:
            old = steering_of(connection, queue).settings
            save(connection, queue, old._replace(**changes))
            return old._replace(**changes) != old

        yield from self._change(queue, change)
        first: str | None = "" if changes.keys() - {"paused", "keep_done"} else None
        while first is not None:
            first = self._database.write(lambda c, now, at=first: _place_again(c, now, queue, at))
            yield False
        self._database.wakeups.send(WorkReady(queue))

    def pause_tenant(self, queue: str, tenant: str, paused: bool) -> Iterator[bool]:
        def change(connection: Connection, now: int) -> bool:
            add = "INSERT OR IGNORE INTO paused VALUES (?, ?)"
            sql = add if paused else "DELETE FROM paused WHERE queue = ? AND tenant = ?"
            changed = connection.execute(sql, (queue, tenant)).rowcount
            settings = steering_of(connection, queue).settings
            save(connection, queue, settings)
            turns_of(connection, now, queue, settings).place([tenant])
            return changed > 0

        yield from self._change(queue, change)
        self._database.wakeups.send(WorkReady(queue))

    def mend(self) -> None:
        """A change is one step here, and claims sort what it has left."""

    def _change(self, queue: str, change: Callable[[Connection, int], bool]) -> Iterator[bool]:
        def first_step(connection: Connection, now: int) -> bool:
            leased = f"SELECT 1 FROM {_LEASED} LIMIT 1"
            changed = change(connection, now)
            if steering_of(connection, queue).settings.tenant_running:
                connection.execute(_COUNT_LEASES, {"queue": queue})
            return changed and value(connection, leased, {"queue": queue}) is not None

        def sort(connection: Connection, now: int) -> bool:
            settings, is_sorted = steering_of(connection, queue)
            return is_sorted and turns_of(connection, now, queue, settings).sort()

        if under_lease := self._database.write(first_step):
            self._database.wakeups.send(LeasesRevoked(queue))
        yield under_lease
        while self._database.write(sort):
            yield False


def save(connection: Connection, queue: str, settings: Settings) -> None:
    """A queue that needs no turns any more stays sorted until its sorted keys have been claimed."""
    is_sorted = settings.needs_turns or value(connection, _STILL_SORTED, {"queue": queue})
    if is_sorted or settings.changed():
        row = (queue, json.dumps(settings.changed()), is_sorted)
        connection.execute("REPLACE INTO queues VALUES (?, ?, ?)", row)
    else:
        connection.execute("DELETE FROM queues WHERE queue = ?", (queue,))


def _place_again(connection: Connection, now: int, queue: str, first: str) -> str | None:
    """Some tenants, from that one on. Returns where to go on."""
    tenants = array(connection, _TENANTS, {"queue": queue, "first": first})
    turns_of(connection, now, queue, steering_of(connection, queue).settings).place(tenants)
    return tenants[-1] if len(tenants) == A_STEP else None
