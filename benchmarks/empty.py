"""Empty stores to measure on, on loopback. Redis has no persistence, and PostgreSQL has `fsync`."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

import psycopg
import redis
from servers import Postgres, Redis

KINDS = {"sqlite": "SQLite", "redis": "Redis"}
ALL_KINDS = KINDS | {"postgres": "PostgreSQL"}


@contextlib.contextmanager
def empty_store(kind):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "sqlite":
            yield f"sqlite:///{folder}/bench.db"
            return
        with Redis(Path(folder)) if kind == "redis" else Postgres(durable=True) as server:
            yield server.url


def redis_info(store):
    with redis.Redis.from_url(store) as client:
        return client.info()


def stored_bytes(store):
    if store.startswith("redis"):
        return redis_info(store)["used_memory"]
    if store.startswith("postgres"):
        with psycopg.connect(store) as connection:
            return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]
    path = Path(store.removeprefix("sqlite:///"))
    with contextlib.closing(sqlite3.connect(path)) as file:
        return file.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]
