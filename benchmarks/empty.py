"""Empty stores to measure on. Redis is on loopback, without persistence."""

import contextlib
import socket
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import redis

KINDS = {"sqlite": "SQLite", "redis": "Redis"}


@contextlib.contextmanager
def empty_store(kind):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "sqlite":
            yield f"sqlite:///{folder}/bench.db"
            return
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not _answers(port):
                    time.sleep(0.01)
                yield f"redis://127.0.0.1:{port}"
            finally:
                server.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def redis_info(store):
    with redis.Redis.from_url(store) as client:
        return client.info()


def stored_bytes(store):
    if store.startswith("redis"):
        return redis_info(store)["used_memory"]
    path = Path(store.removeprefix("sqlite:///"))
    with contextlib.closing(sqlite3.connect(path)) as file:
        return file.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]
