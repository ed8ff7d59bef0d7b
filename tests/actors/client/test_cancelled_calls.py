"""A call whose coroutine is cancelled takes effect before the next one, or never."""

import asyncio
import random

import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread
from inside import sqlite_of
from servers import Proxy

from tickwright.messages import Entry

CALLS = {
    "cancel": lambda system, key: system.timers.cancel.aio("q", key),
    "set": lambda system, key: system.timers.set.aio("q", key, delay=9, payload="cancelled"),
    "flush": lambda system, key: system.timers.flush.aio("q", key),
    "purge": lambda system, key: system.backlog.purge.aio("q", key),
}


@all_stores
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_confirmed_timer_is_undone(system, call):
    chance = random.Random(1)

    async def race(key):
        task = asyncio.create_task(call(system, key))
        for _ in range(chance.randrange(1, 4)):
            await asyncio.sleep(0)
        task.cancel()
        await system.timers.set.aio("q", key, delay=9, payload="confirmed")
        await asyncio.wait([task])

    async def main():
        for start in range(0, 300, 10):
            await asyncio.gather(*(race(str(n)) for n in range(start, start + 10)))

    asyncio.run(main())
    assert [timer.payload for timer in system.timers.list(limit=1000)] == ["confirmed"] * 300


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("following", ["awaited", "blocking"])
def test_the_next_call_waits_for_one_that_is_in_the_network(new_system, own_redis, call, following):
    async def main():
        await call(system, "k")  # so that Redis has its script
        proxy.fail_nth(0, network)
        task = asyncio.create_task(call(system, "k"))
        await asyncio.to_thread(network.wait)
        task.cancel()
        arguments = {"queue": "q", "key": "k", "delay": 9, "payload": "confirmed"}
        if following == "awaited":
            setting = asyncio.create_task(system.timers.set.aio(**arguments))
        else:
            setting = asyncio.wrap_future(in_thread(system.timers.set, **arguments))
        for n in range(50):  # in which it would have overtaken, however slow the machine is
            await other.timers.set.aio("other", str(n), delay=9)
        overtook = setting.done()
        network.open()
        assert await setting and not overtook

    with Proxy(own_redis.port) as proxy, Gate() as network:
        system, other = new_system(proxy.url), new_system(proxy.url)
        asyncio.run(main())
        other.stop()
        assert system.timers.get("q", "k").payload == "confirmed"
        system.stop()


def test_a_call_that_has_not_started_never_does(system, store):
    async def main(connection):
        first = asyncio.create_task(system.timers.cancel.aio("q", "k"))
        rest = [asyncio.create_task(system.backlog.publish.aio("q", key)) for key in "abc"]
        await asyncio.wait([first], timeout=0.05)
        rest[1].cancel()
        connection.execute("ROLLBACK")
        await asyncio.wait([first, *rest])

    system.timers.stats()
    with sqlite_of(store) as connection:
        connection.execute("BEGIN IMMEDIATE")
        asyncio.run(main(connection))
    assert [batch.key for batch in iter(lambda: system.backlog.claim("q"), None)] == ["a", "c"]


@each_kind_of_store
def test_a_cancelled_purge_goes_no_further(system):
    system.backlog.publish_many(Entry(f"q{n}", "k") for n in range(300))

    async def main():
        purge = asyncio.create_task(system.backlog.purge.aio(tenant=""))
        while len(await system.backlog.stats.aio()) == 300:
            pass
        purge.cancel()
        await system.backlog.publish_many.aio(Entry(f"q{n}", "later") for n in range(300))

    asyncio.run(main())
    system.stop()
    assert len(system.backlog.stats()) == 300
