"""The manual's way to back up each store, and to restore it."""

import contextlib
import sqlite3
import subprocess

import attrs
import pytest

from tickwright.actors import Spot, SpotHost


@attrs.define
class Tally(Spot):
    count: int = 0

    def on_message(self, message):
        self.count += message
        return self.count


@pytest.fixture
def backed_up(new_system):
    """The body of its `with` makes the backup, while a node runs. More work follows the backup."""

    @contextlib.contextmanager
    def around(store):
        system = new_system(store)
        system.spawn(SpotHost([Tally], durable=True))
        system.timers.set("q", "later", delay=50, payload="timer")
        system.backlog.publish("q", "k", "before")
        assert system.spots.ask("tally", 1, start=Tally()) == 1
        yield
        system.backlog.publish("q", "k", "after")
        assert system.spots.ask("tally", 10) == 11
        system.stop()

    return around


@pytest.fixture
def check_restored(new_system):
    def check(store):
        system = new_system(store)
        system.backlog.publish("q", "k", "restored")
        assert [task.payload for task in system.backlog.claim("q")] == ["before", "restored"]
        assert system.timers.get("q", "later").payload == "timer"
        assert [spot.id for spot in system.spots.list()] == ["tally"]
        assert '"count":1' in system.spots.checkpoint("tally").to_json().replace(" ", "")

    return check


def test_sqlite(backed_up, check_restored, tmp_path):
    path, backup = tmp_path / "tickwright.db", tmp_path / "backup.db"
    with backed_up(f"sqlite:///{path}"), contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM INTO ?", (str(backup),))
    for ending in ("", "-wal", "-shm"):
        path.with_name(path.name + ending).unlink(missing_ok=True)
    backup.rename(path)
    check_restored(f"sqlite:///{path}")


def test_redis(own_redis, backed_up, check_restored, tmp_path):
    own_redis.client.config_set("repl-diskless-sync-delay", 0)
    with backed_up(own_redis.url):
        dump = ["redis-cli", "-p", str(own_redis.port), "--rdb", tmp_path / "dump.rdb"]
        subprocess.run(dump, check=True, capture_output=True)
    own_redis.kill()
    (tmp_path / "dump.rdb").replace(own_redis.folder / "dump.rdb")
    own_redis.start()
    check_restored(own_redis.url)


def test_postgres(postgres_server, backed_up, check_restored, tmp_path):
    url, file = postgres_server.url, f"--file={tmp_path / 'backup.sql'}"
    with backed_up(f"{url}?schema=backed_up"):
        subprocess.run(["pg_dump", "--schema=backed_up", file, url], check=True)
    postgres_server.run("DROP SCHEMA backed_up CASCADE")
    subprocess.run(["psql", "-q", "-v", "ON_ERROR_STOP=1", file, url], check=True)
    check_restored(f"{url}?schema=backed_up")
