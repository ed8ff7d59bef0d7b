"""`python tests/support/formats.py FOLDER` stores some of everything in today's formats.

Run it once for each new format. The folders of earlier ones never change.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import attrs
from inside import redis_of
from servers import Cluster, Postgres, Redis

from tickwright.actors import ActorSystem, CaptureSweeper, ManualClock, Spot, SpotHost, every
from tickwright.messages import CaptureSpot, Entry, Pause, StartSpot, Tick
from tickwright.stores import Item, Pending, Transcripts


@attrs.define
class Room(Spot):
    heard: list[str] = attrs.Factory(list)
    indices: list[int] = attrs.Factory(list)

    def on_start(self):
        self.timers.after("close", 100, self.close)

    @every(10)
    def step(self, tick):
        self.indices.append(tick.delivery_index)

    def close(self, tick):
        self.heard.append("closed")

    def on_message(self, message):
        self.heard.append(message)
        return [self.heard, self.indices]


class Letters:
    """A capture source whose "bad" item fails."""

    identity, local = "letters", False

    def __init__(self, *names):
        self.names, self.captured = names, []

    def pending(self, swept, now):
        return Pending([Item(n, id, "v1") for n, id in enumerate(self.names) if id not in swept])

    def capture(self, item):
        assert item.id != "bad", "it is bad"
        self.captured.append(item.id)

    def mark(self, item):
        pass


def fill(store):
    """The clock stands at 25 s when it ends."""
    clock = ManualClock()
    with ActorSystem(store, clock=clock, node="old") as system:
        system.spawn(SpotHost([Room], durable=True))
        system.spots.ask("room", "first", start=Room())
        timers, backlog = system.timers, system.backlog
        timers.set("q", "é\0", delay=90, max_wait=100, tenant="t", priority=3)
        clock.advance(25)
        timers.set("q", "é\0", delay=90, max_wait=100, tenant="t", priority=3, payload={"a": [1.5]})
        timers.set("q", "cron", payload="big" * 2000, cron="0 9 * * *", tz="Europe/Berlin")
        timers.set("q", "beat", every=600, name="beat")
        timers.flush("q", "beat", name="beat")
        backlog.publish_many(Entry("w", "k", n, kind="n", seq=n, id=f"e{n}") for n in range(3))
        for key in ("leased", "retrying", "dead"):
            backlog.publish("w", key, key, id=key)
        backlog.claim("w", "leased", lease=10)
        backlog.fail(backlog.claim("w", "retrying"), delay=20)
        backlog.fail(backlog.claim("w", "dead", attempts=1), "why\tnot")
        backlog.configure("s", tenant_rate=(2, 600), running=9, fair=True, keep_done=3600)
        backlog.publish_many(Entry("s", "k", id=id, headers={"a": id}) for id in "xyz")
        batch = backlog.claim("s", limit=2)
        batch.done(batch[0], result="kept")
        batch.progress(batch[1], 0.5)
        backlog.fail(batch, "once", delay=0)
        backlog.pause("s", tenant="t")
        timers.declare("group", [])
        sweeper = system.spawn(CaptureSweeper(Letters("good", "bad"), idle_after=0, attempts=1))
        sweeper.ask(Pause())
        sweeper.ask(Tick())
    with ActorSystem(store, clock=clock) as system:
        system.spots.tell("room", "waiting")


def captured_state():
    clock = ManualClock()
    with ActorSystem(clock=clock) as system:
        host = system.spawn(SpotHost([Room]))
        host.ask(StartSpot("room", Room(["first"])))
        clock.advance(25)
        return host.ask(CaptureSpot("room")).to_json()


def archive(folder, conversation, words):
    """Captures one Claude Code conversation."""
    with tempfile.TemporaryDirectory() as root, ActorSystem("sqlite:///:memory:") as system:
        message = {"role": "user", "content": words}
        record = {"type": "user", "sessionId": conversation, "cwd": "/app", "message": message}
        Path(root, f"{conversation}.jsonl").write_text(json.dumps(record) + "\n")
        source = Transcripts(folder, roots={"claude-code": root}, settle=0)
        system.spawn(CaptureSweeper(source, idle_after=0)).ask(Tick())


def dump_redis(store):
    """Each key's commands, with bytes as Latin-1. Times to live are left out."""
    with redis_of(store) as (client, keys):
        for key in sorted(keys):
            match client.type(key):
                case b"string":
                    words = ["SET", key, client.get(key)]
                case b"hash":
                    words = ["HSET", key, *sum(client.hgetall(key).items(), ())]
                case b"list":
                    words = ["RPUSH", key, *client.lrange(key, 0, -1)]
                case b"set":
                    words = ["SADD", key, *client.smembers(key)]
                case b"zset":
                    scored = client.zrange(key, 0, -1, withscores=True)
                    words = ["ZADD", key, *sum(((repr(s), m) for m, s in scored), ())]
            yield [w.decode("latin-1") if isinstance(w, bytes) else w for w in words]


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as work:
        fill(store := f"sqlite:///{work}/store.db")
        with ActorSystem(store, clock=ManualClock()) as system:
            system.transfer.export(folder / "export.jsonl")
        shutil.copy(f"{work}/store.db", folder / "sqlite.db")
        for kind, server in (("redis", Redis), ("cluster", Cluster)):
            with server(Path(work)) as running:
                fill(running.url)
                lines = (json.dumps(words) + "\n" for words in dump_redis(running.url))
                (folder / f"{kind}.jsonl").write_text("".join(lines))
    with Postgres() as server:
        fill(f"{server.url}?schema=the_schema")
        (folder / "postgres.sql").write_text(server.dump("the_schema"))
    (folder / "state.json").write_text(captured_state() + "\n")
    archive(folder / "archive", "old", "remember the lighthouse")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
