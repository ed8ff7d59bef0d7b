"""Big work goes in bounded steps, and loses nothing at their edges. `make bench` times it."""

import asyncio
import os

import pytest
from helpers import (
    all_stores,
    each_kind_of_store,
    run_python,
    slow_on_all_stores,
    slow_on_each_store,
    until,
)
from inside import leftovers, redis_of
from rooms import Room

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import DeadLetter, Entry, Pause, Tick, Timer

MIB = 2**20
COUNT = 40


def big(number):
    return f"{number:03}".ljust(MIB - 2, "x")


@pytest.fixture
def in_steps(store, kind, request):
    """`in_steps(call)` requires that it moves its 40 MiB in parts, and returns its result."""

    def scripts_run():
        client = request.getfixturevalue("redis_server").client
        return client.info("commandstats")["cmdstat_evalsha"]["calls"]

    def check(call):
        before = kind == "redis" and scripts_run()
        result = call()
        if kind == "sqlite":  # the log holds a whole transaction, and keeps its size
            assert os.path.getsize(f"{store.removeprefix('sqlite:///')}-wal") < 20 * MIB
        elif kind == "redis":
            assert scripts_run() - before >= COUNT // 8
        return result

    return check


@slow_on_all_stores
def test_big_timers_from_set_to_retry(system, new_system, new_store, clock, tmp_path, in_steps):
    system.timers.stats()
    timers, backlog, seen = system.timers, system.backlog, []
    for payload in (big, lambda n: None, big):
        some = [Timer("q", "k", name=str(n), delay=n, payload=payload(n)) for n in range(COUNT)]
        assert in_steps(lambda some=some: timers.set_many(some)) == COUNT
    expected = [big(n) for n in range(COUNT)]
    assert [timer.payload for timer in in_steps(timers.list)] == expected
    scanner = system.spawn(ShardScanner())
    scanner.ask(Pause())
    clock.jump(COUNT)
    assert in_steps(lambda: scanner.ask(Tick())).fired == COUNT

    assert in_steps(lambda: system.transfer.export(tmp_path / "all.jsonl")) == {"entry": COUNT}
    assert in_steps(lambda: [backlog.fail(backlog.claim("q", attempts=1)) for _ in range(COUNT)])
    assert [task.payload for task in in_steps(lambda: backlog.dead("q"))] == expected
    assert in_steps(lambda: backlog.retry("q")) == COUNT
    (export := tmp_path / "all.jsonl").write_text(
        export.read_text().replace('"id": "', '"id": "copy')
    )
    assert in_steps(lambda: system.transfer.load(export)) == {"entry": COUNT}

    system.spawn(BacklogWorker("q", seen.append, batch=1000))
    in_steps(lambda: clock.advance(0))
    assert [task.payload for batch in seen for task in batch] == expected * 2
    assert max(map(len, seen)) <= 8


@all_stores
def test_a_claim_cuts_no_batch_that_would_fit_the_next(system, clock, store):
    sizes = []
    system.backlog.publish_many(Entry("q", str(n % 20), n) for n in range(20_000))
    system.spawn(
        BacklogWorker("q", lambda batch: sizes.append(len(batch)), batch=1000, concurrency=20)
    )
    clock.advance(0)
    assert (sizes, leftovers(store)) == ([1000] * 20, [])


@all_stores
def test_a_pass_of_the_scanner_takes_as_many_steps_as_its_batch_needs(system):
    scanner = system.spawn(ShardScanner(batch=5000))
    scanner.ask(Pause())
    system.timers.set_many(Timer("q", "k", name=str(n), delay=0) for n in range(6000))
    assert [scanner.ask(Tick()).fired for _ in range(2)] == [5000, 1000]


@pytest.mark.thorough
def test_a_long_purge_lets_other_calls_through(system, store):
    system.backlog.publish_many(Entry("q", "k") for _ in range(100_000))
    held, depths = system.backlog.claim("q"), set()

    async def main():
        purge = asyncio.create_task(system.backlog.purge.aio("q", "k"))
        while not purge.done():
            await system.timers.set.aio("other", "k", delay=9)
            assert await system.backlog.claim.aio("q") is None
            depths.update(queue.depth for queue in (await system.backlog.stats.aio()).values())
        return await purge

    assert asyncio.run(main()) == 100_000
    assert len(depths - {100_000}) > 1 and len(held) == 32
    assert leftovers(store) == ["waiting_timers"]


@slow_on_all_stores
@pytest.mark.parametrize("tenant", ["", "a", "[a]*\\"])
def test_a_tenants_timers_among_many(system, clock, store, tenant):
    tenants = ["", "a", "ab", "[a]*\\"]
    system.timers.set_many(
        Timer(
            f"q{n % 3}", str(n), delay=n + 1, every=10**5 if n % 7 else None, tenant=tenants[n % 4]
        )
        for n in range(12_000)
    )
    clock.jump(100)
    system.spawn(ShardScanner()).ask(Tick())
    for each in tenants:
        system.timers.cancel("q0", str(600 + 9 * tenants.index(each)), tenant=each)
    expected = [t for t in system.timers.list(limit=10_000) if t.tenant == tenant]
    first = system.timers.list(tenant=tenant, limit=1500)
    rest = system.timers.list(tenant=tenant, limit=10_000, after=first.next)
    assert [*first, *rest][: len(expected)] == expected
    assert system.backlog.purge(tenant=tenant) == len(first) + len(rest) + 25
    assert {timer.tenant for timer in system.timers.list(limit=100)} == set(tenants) - {tenant}
    for each in tenants:
        system.backlog.purge(tenant=each)
    assert leftovers(store) == []


@pytest.mark.parametrize("kind", ["redis"])
def test_redis_finds_a_tenants_timers_without_reading_the_others(system, store):
    system.timers.set_many(Timer("q", str(n), delay=9, tenant="a" * (n < 5)) for n in range(100))
    with redis_of(store) as (client, keys):
        for key in keys:
            if key.endswith(b":due"):
                client.delete(key)
    assert len(system.timers.list(tenant="a")) == system.backlog.purge(tenant="a") == 5


@each_kind_of_store
def test_running_out_of_descriptors_is_an_outage(store):
    code = """
        import asyncio, contextlib, os, resource, sys, threading
        from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
        from tickwright.messages import StoreUnavailable

        async def main(spare):
            system, hoard, ran = ActorSystem(sys.argv[1]), [], threading.Event()
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.open(os.devnull, os.O_RDONLY))
            for descriptor in hoard[:spare]:
                os.close(descriptor)
            async with system:
                await system.spawn.aio(ShardScanner(interval=0.05))
                await system.spawn.aio(BacklogWorker("q", lambda batch: ran.set(), interval=0.05))
                for call in (system.backlog.publish.aio("other", "k"), system.backlog.stats.aio()):
                    with contextlib.suppress(StoreUnavailable):
                        await call
                await system.health.aio()
                for descriptor in hoard[spare:]:
                    os.close(descriptor)
                await system.timers.set.aio("q", "k", delay=0)
                assert ran.wait(20)
                assert [stats.restarts for stats in system.stats().values()] == [0, 0]

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for spare in (0, 1, 2, 3, 5, 7, 9):
            asyncio.run(main(spare))
    """
    result = run_python(code, store)
    assert result.returncode == 0 and "Exception in thread" not in result.stderr, result.stderr


@each_kind_of_store
def test_writes_that_are_awaited_together_keep_their_order_over_steps(system):
    async def main():
        payloads = [[n, "x" * 200_000 * (n < 20)] for n in range(3000)]
        await asyncio.gather(*(system.backlog.publish.aio("q", "k", each) for each in payloads))

    asyncio.run(main())
    numbers = []
    while batch := system.backlog.claim("q", limit=1000):
        numbers += (task.payload[0] for task in batch)
        system.backlog.ack(batch)
    assert numbers == [*range(3000)]


@slow_on_each_store
def test_a_parked_spot_with_big_mail_is_stopped_in_steps(system, store, in_steps):
    letters = []
    system.subscribe(letters.append, DeadLetter)
    for number in range(COUNT):
        system.spots.tell("r", big(number)[:-1000], start=Room())
    in_steps(lambda: system.spots.stop("r"))
    until(lambda: len(letters) == COUNT)
    assert [int(letter.message.message[:3]) for letter in letters] == [*range(COUNT)]
    assert leftovers(store) == []
