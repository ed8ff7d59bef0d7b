"""Children end and signals come at any moment of their workflow's run, on the real clock."""

import asyncio
import random

from helpers import all_stores

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task


@task(queue="parts", keep=0)
def one() -> int:
    return 1


@task
def in_turn(context: TaskContext, sizes: list[int]) -> list[int]:
    """A size of 0 stands for a signal."""
    return [
        sum(context.gather(str(n), [one.bind()] * size)) if size else context.receive(str(n))
        for n, size in enumerate(sizes)
    ]


@task
async def at_once(context: TaskContext, sizes: list[int]) -> list[int]:
    async def branch(n, size):
        if size:
            return sum(await context.gather.aio(str(n), [one.bind()] * size))
        return await context.receive.aio(str(n))

    return await asyncio.gather(*(branch(n, size) for n, size in enumerate(sizes)))


@all_stores
def test_no_news_is_missed(store, stack):
    chance, started = random.Random(1), []
    systems = [stack(ActorSystem(store, node=node)) for node in "ab"]
    for system in systems:
        system.spawn(TaskWorker([one, in_turn, at_once]))
    for _ in range(30):
        sizes = chance.choices([0, 1, 1, 2, 3], k=4)
        call = chance.choice([in_turn, at_once]).bind(sizes)
        started.append((chance.choice(systems).enqueue(call), sizes))
    for ref, sizes in started:
        assert all(ref.send(str(n), 0) for n, size in enumerate(sizes) if not size)
    for ref, sizes in started:
        assert ref.result(timeout=20) == sizes
