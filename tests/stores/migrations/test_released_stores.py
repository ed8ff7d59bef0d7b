"""What the release of format 2 has stored opens whole."""

import collections

import attrs
import pydantic
import pytest
from helpers import all_stores, run_python
from releases import FORMAT_2, check_out

from tickwright.actors import BacklogWorker, ShardScanner, Spot
from tickwright.messages import Timer

WRITE = """
    import collections, os, sys
    import attrs, pydantic
    from tickwright.actors import *
    from tickwright.messages import *

    class Player(pydantic.BaseModel):
        name: str
        email: str | None = None

    @attrs.define
    class Game(Spot):
        player: Player
        scores: collections.defaultdict[str, int]

        def on_message(self, points):
            self.scores["ann"] += points
            self.context.save()

    clock = ManualClock()
    system = ActorSystem(sys.argv[1], clock=clock).start()
    timers, backlog = system.timers, system.backlog
    timers.set("q", "timer", delay=60, payload="fired", headers={"a": "b"})
    timers.declare("g", [Timer("once", "k", delay=1)])
    backlog.configure("limited", rate=(3, 3600), keep_done=86400)
    backlog.publish_many(Entry("limited", str(n), id="t") for n in range(5))
    for _ in range(2):
        backlog.ack(backlog.claim("limited"))
    backlog.publish("q", "dead", "hopeless")
    backlog.fail(backlog.claim("q"), GiveUp("never"))
    backlog.publish("q", "held", "in hand")
    print(backlog.claim("q", lease=30).fence, flush=True)
    host = system.spawn(SpotHost([Game], durable=True))
    system.spots.ask("g", 1, start=Game(Player(name="ann"), collections.defaultdict(int)))
    host.ask(Pause())
    system.spots.tell("g", 10)
    os._exit(0)
"""


class Player(pydantic.BaseModel):
    name: str
    email: str | None = None


@attrs.define
class Game(Spot):
    player: Player
    scores: collections.defaultdict[str, int]

    def on_message(self, points):
        self.scores["ann"] += points
        return self.player.name, self.scores["ann"], self.scores["bob"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out(FORMAT_2, tmp_path_factory.mktemp("release"))


@all_stores
def test_all_that_it_left_goes_on(release, store, node, clock, tmp_path):
    written = run_python(WRITE, store, env=release, cwd=tmp_path)
    if "hash value is not an integer" in written.stderr:
        pytest.skip("that release does not run on Redis 7.2.4")
    assert written.returncode == 0, written.stderr
    clock.jump(20)  # so that its node's lease has run out
    system, ran = node("new", [Game]), []
    system.timers.declare("g", [Timer("once", "k", delay=1)])
    system.spawn(ShardScanner())
    for queue in ("q", "limited", "once"):
        system.spawn(BacklogWorker(queue, ran.append))
    clock.advance(100)
    by_queue = collections.Counter(batch.queue for batch in ran)
    assert by_queue == {"q": 2, "limited": 1, "once": 1}, "what the rate has spent still counts"
    held, timer = (batch for batch in ran if batch.queue == "q")
    assert (held[0].payload, held.attempt) == ("in hand", 2) and held.fence > int(written.stdout)
    assert (timer[0].payload, timer[0].headers) == ("fired", {"a": "b"})
    assert [task.payload for task in system.backlog.dead("q")] == ["hopeless"]
    assert sum(task.state == "done" for task in system.backlog.list("limited")) == 3
    assert system.spots.ask("g", 100) == ("ann", 111, 0)
