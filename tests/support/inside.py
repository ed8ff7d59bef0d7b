"""Looks at a store behind the product's back."""

import contextlib
import sqlite3

import psycopg
import redis

_CONTENTS = (
    ("waiting_timers", "content"),
    ("queued_tasks", "content"),
    ("task_keys", "first_content"),
)


@contextlib.contextmanager
def sqlite_of(store):
    path = store.removeprefix("sqlite:///").partition("?")[0]
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


@contextlib.contextmanager
def redis_of(store):
    """A client, and the store's keys."""
    address, _, prefix = store.partition("://")[2].partition("?prefix=")
    host, port = address.split(",")[0].split(":")
    kind = redis.RedisCluster if "cluster" in store else redis.Redis
    with kind(host, int(port), protocol=2) as client:
        yield client, list(client.scan_iter(f"{prefix or 'tickwright'}:*", count=10_000))


@contextlib.contextmanager
def postgres_of(store):
    url, _, schema = store.partition("?schema=")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f'SET search_path = "{schema or "tickwright"}"')
        yield connection


def sql_of(store):
    return (sqlite_of if store.startswith("sqlite") else postgres_of)(store)


def leftovers(store):
    """What the store holds of timers and the backlog."""
    if not store.startswith("redis"):
        tables = [
            "waiting_timers",
            "queued_tasks",
            "task_keys",
            "ended_tasks",
            "seen_ids",
            "spot_records",
            "spot_mail",
            "spot_logs",
            "log_items",
            "spot_answers",
            "named_records",
            "task_names",
            "journal_entries",
            "journal_ends",
            "task_outcomes",
            "tenant_turns",
            "stale_tenants",
            "spot_counts",
            "rate_starts",
            "revoked_leases",
        ]
        tables += ["big_contents"] * store.startswith("sqlite")
        with sql_of(store) as connection:
            return [t for t in tables if connection.execute(f"SELECT 1 FROM {t}").fetchall()]
    with redis_of(store) as (_, keys):
        names = {key.split(b"}:", 1)[1].split(b":")[0].decode() for key in keys}
        return sorted(names - {"meta", "nodes", "node-leases"})


def forget_ended_groups(system):
    """The store notes for two days that a group of timers has ended."""
    records, space = system._link.store.records, "ended groups"
    records.hold(space, "test", 10**6)
    records.write(space, "test", dict.fromkeys(records.read(space)))
    records.release(space, "test")


def forget_ttl_paces(system):
    """The store keeps when each shape was last walked."""
    records = system._link.store.records
    for space in records.spaces("ttl:"):
        holder, _ = records.hold(space, "test", 10**6)
        records.write(space, holder, {"walked": None})
        records.release(space, holder)


def has_history(store):
    if not store.startswith("redis"):
        with sql_of(store) as connection:
            return bool(connection.execute("SELECT 1 FROM queue_history").fetchall())
    with redis_of(store) as (_, keys):
        return any(b":history:" in key or b":expiring" in key for key in keys)


def damage(store, good, bad):
    """Replace bytes in every timer and entry."""
    if store.startswith("sqlite"):
        with sqlite_of(store) as connection:
            for table, column in _CONTENTS:
                change = f"{column} = CAST(replace({column}, ?, ?) AS BLOB)"
                connection.execute(
                    f"UPDATE {table} SET {change} WHERE instr({column}, ?)", (good, bad, good)
                )
        return
    if store.startswith("postgres"):
        with postgres_of(store) as connection:
            for table, it in _CONTENTS:
                place = f"position(%(good)s IN {it})"
                change = f"{it} = overlay({it} PLACING %(bad)s FROM {place} FOR {len(good)})"
                sql = f"UPDATE {table} SET {change} WHERE {place} > 0"
                connection.execute(sql, {"good": good, "bad": bad})
        return
    with redis_of(store) as (client, keys):
        kinds = (b":timer-records", b":task-keys:", b":queued:")
        for key in (key for key in keys if any(kind in key for kind in kinds)):
            for field, value in client.hscan_iter(key, count=1000):  # so as not to stall Redis
                if good in value:
                    client.hset(key, field, value.replace(good, bad))


def expires(client, key):
    """Whether Redis has that key on the list of those that the store deletes in time."""
    return client.zscore(key.partition(b"}:")[0] + b"}:meta:expiring", key) is not None


def receipts(store):
    """For each, whether it expires."""
    if store.startswith("redis"):
        with redis_of(store) as (client, keys):
            return [expires(client, key) for key in keys if b":receipt:" in key]
    with sql_of(store) as connection:
        return [bool(until) for (until,) in connection.execute("SELECT until FROM sender_receipts")]
