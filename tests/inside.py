"""Looks at a store behind the product's back."""

import contextlib
import sqlite3

import psycopg
import redis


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


def leftovers(store):
    """What the store holds of timers and the backlog."""
    if store.startswith("sqlite"):
        with sqlite_of(store) as connection:
            tables = ("timers", "entries", "keys", "dead", "seen", "spots", "letters", "records")
            tables += ("payloads", "notes", "kept", "turns", "buckets", "starts", "revoked")
            return [t for t in tables if connection.execute(f"SELECT 1 FROM {t}").fetchall()]
    if store.startswith("postgres"):
        with postgres_of(store) as connection:
            tables = ("timers", "entries", "keys", "dead", "seen", "spots", "letters", "records")
            tables += ("kept", "turns", "stale_turns", "buckets", "holdings", "starts", "revoked")
            return [t for t in tables if connection.execute(f"TABLE {t} LIMIT 1").fetchall()]
    with redis_of(store) as (_, keys):
        names = {key.split(b"}:", 1)[1].split(b":")[0].decode() for key in keys}
        return sorted(names - {"meta", "nodes", "leases"})


def forget_declared_group(system, group):
    """The store keeps the name of a group even once that has no timers."""
    records, space = system._link.store.records, f"declared:{group}"
    records.hold(space, "test", 10**6)
    records.write(space, "test", dict.fromkeys(records.read(space)))
    records.release(space, "test")


def has_history(store):
    if not store.startswith("redis"):
        with (sqlite_of if store.startswith("sqlite") else postgres_of)(store) as connection:
            return bool(connection.execute("SELECT 1 FROM history").fetchall())
    with redis_of(store) as (_, keys):
        return any(b":history:" in key or b":expiring" in key for key in keys)


def damage(store, good, bad):
    """Replace bytes in every timer and entry."""
    if store.startswith("sqlite"):
        with sqlite_of(store) as connection:
            for table, column in (("timers", "payload"), ("entries", "body")):
                change = f"{column} = CAST(replace({column}, ?, ?) AS BLOB)"
                connection.execute(
                    f"UPDATE {table} SET {change} WHERE instr({column}, ?)", (good, bad, good)
                )
        return
    if store.startswith("postgres"):
        with postgres_of(store) as connection:
            for table, it in (("timers", "payload"), ("entries", "body"), ("keys", "first_body")):
                place = f"position(%(good)s IN {it})"
                change = f"{it} = overlay({it} PLACING %(bad)s FROM {place} FOR {len(good)})"
                sql = f"UPDATE {table} SET {change} WHERE {place} > 0"
                connection.execute(sql, {"good": good, "bad": bad})
        return
    with redis_of(store) as (client, keys):
        for key in keys:
            if key.endswith(b":timers"):
                for field, record in client.hgetall(key).items():
                    if good in record:
                        client.hset(key, field, record.replace(good, bad))
        # In one round trip, as a busy store has a list for each of its many keys.
        lists, reads = [key for key in keys if b":list:" in key], client.pipeline(transaction=False)
        for key in lists:
            reads.lrange(key, 0, -1)
        for key, entries in zip(lists, reads.execute(), strict=True):
            for index, entry in enumerate(entries):
                if good in entry:
                    client.lset(key, index, entry.replace(good, bad))


def expires(client, key):
    """Whether Redis has that key on the list of those that the store deletes in time."""
    return client.zscore(key.partition(b"}:")[0] + b"}:meta:expiring", key) is not None


def receipts(store):
    """For each, whether it expires."""
    if store.startswith("redis"):
        with redis_of(store) as (client, keys):
            return [expires(client, key) for key in keys if b":receipt:" in key]
    with (sqlite_of if store.startswith("sqlite") else postgres_of)(store) as connection:
        return [bool(until) for (until,) in connection.execute("SELECT until FROM receipts")]
