import asyncio
import itertools

import pytest
from accounts import Account, run_in
from helpers import all_stores, each_kind_of_store, in_thread
from rooms import Bid
from servers import Proxy

from tickwright.actors import ActorSystem, SpotHost
from tickwright.messages import ActorStopped, InvalidValue, Missed, SendToSpot, StartSpot, StopSpot


def take(watch, count):
    return list(itertools.islice(watch, count))


@all_stores
def test_a_watch_follows_its_spot_from_entering_to_the_end(node, new_system, clock):
    a, client = node("a", [Account], sleep_after=5), new_system()
    node("b", [Account], sleep_after=5)
    a.spots.ask("s", ["say", "before"], start=Account())
    with client.spots.watch("s") as first:
        a.spots.ask("s", ["say", (1, b"2")])
        with client.spots.watch("s") as second:
            for number in range(20):
                a.spots.tell("s", ["say", number])
                if number % 5 == 0:
                    a.spots.move("s")
            clock.advance(10)
            assert a.spots.list()[0].asleep
            a.spots.ask("s", ["say", "awake"])
            a.spots.stop("s")
            a.spots.ask("s", ["say", "another"], start=Account())
            assert list(second) == [*range(20), "awake"]
        assert list(first) == [(1, b"2"), *range(20), "awake"]


@each_kind_of_store
def test_many_coroutines_in_another_system_on_real_time(store):
    async def main():
        async with ActorSystem(store) as node, ActorSystem(store) as client:
            await node.spawn.aio(SpotHost([Account], durable=True))
            entered = asyncio.Barrier(31)

            async def watch():
                async with client.spots.watch("s") as updates:
                    await entered.wait()
                    return [value async for value in updates]

            watchers = asyncio.gather(*(watch() for _ in range(30)))
            await entered.wait()
            await client.spots.ask.aio("s", ["say", 1, 2], start=Account())
            await client.spots.stop.aio("s")
            return await watchers

    assert asyncio.run(main()) == [[1, 2]] * 30


@each_kind_of_store
def test_a_slow_watch_misses_the_oldest_and_holds_up_nobody(node):
    a = node("a", [Account])
    a.spots.start("s", Account())
    with a.spots.watch("s") as slow, a.spots.watch("s") as quick:
        for start in range(0, 2500, 500):
            a.spots.ask("s", ["say", *range(start, start + 500)])
            assert take(quick, 500) == list(range(start, start + 500))
        assert take(slow, 1001) == [Missed(), *range(1500, 2500)]
        run_in(a, "s", lambda it: [it.context.broadcast(str(n) * 600_000) for n in range(3)])
        assert [value[0] for value in take(quick, 3)] == ["0", "1", "2"]
        a.spots.ask("s", ["say", *range(9000)])
        seen = list(itertools.takewhile(lambda value: value != 8999, quick))
        assert len(seen) == 8999 or Missed() in seen
        assert seen[-999:] == list(range(8000, 8999))


def test_a_watch_that_was_cut_off_is_told(node, own_redis, clock):
    a = node("a", [Account], store=own_redis.url)
    a.spots.start("s", Account())
    with a.spots.watch("s") as updates:
        clock.advance(1)
        own_redis.client.delete(*own_redis.client.keys("*:feed:*"))  # as when it has lapsed
        a.spots.ask("s", ["say", "lost"])
        assert next(updates) == Missed()
        a.spots.ask("s", ["say", "back"])
        assert "back" in updates


def test_a_failover_is_a_gap(node, own_redis, clock):
    with Proxy(own_redis.port) as proxy:
        a = node("a", [Account], store=f"{proxy.url}?timeout=0.2")
        a.spots.start("s", Account())
        b = node("b", [Account], store=own_redis.url)
        updates = b.spots.watch("s").__enter__()
        a.spots.ask("s", ["say", 1])
        clock.advance(1)
    b.spots.tell("s", ["say", 2])
    clock.advance(15)
    assert take(updates, 3) == [1, Missed(), 2]
    a.stop(0)


def test_a_value_that_is_unknown_here_raises_and_the_watch_goes_on(node, new_system):
    a, client = node("a", [Account]), new_system()
    client.spots.register()
    with client.spots.watch("s") as updates:
        a.spots.ask("s", ["say", Bid(1), 2], start=Account())
        with pytest.raises(InvalidValue, match="messages="):
            next(updates)
        assert next(updates) == 2
        waiting = in_thread(next, updates)
        client.stop()
        assert type(waiting.exception(10)) is ActorStopped
    with pytest.raises(InvalidValue, match="entered"):
        next(a.spots.watch("s"))


def test_a_spot_that_is_not_durable_reaches_its_own_system(system):
    host = system.spawn(SpotHost([Account]))
    host.ask(StartSpot("s", Account()))
    with system.spots.watch("s") as updates:
        host.ask(SendToSpot("s", ["say", 1, 2]))
        host.ask(StopSpot("s"))
        assert list(updates) == [1, 2]
