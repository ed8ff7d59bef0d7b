"""One measurement of one side, in that side's own environment: `SIDE MEASURE STORE COUNT`.

A side has `open(store)`, `waiting()` and what its measures need, plain or `async`:
`set(key, delay)`, `set_async`, `set_many(keys, delay)`, `publish(key)`, `publish_many(keys)`, and
`work(job, at_once)`, which starts to call `job(key)` and returns. Each measurement checks that its
work was done. measure.cjs does the same for Node.
"""

import asyncio
import importlib
import inspect
import logging
import os
import sys
import time

HOUR = 3600
SPIN = 0.05  # seconds of CPU
AT_ONCE = 100  # for handlers that wait


async def call(function, *args):
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


async def one_by_one(side, keys, delay):
    if inspect.iscoroutinefunction(side.set):
        for key in keys:
            await side.set(key, delay)
    else:
        for key in keys:
            side.set(key, delay)


async def in_bulk(side, keys, delay):
    if hasattr(side, "set_many"):
        await call(side.set_many, keys, delay)
    else:
        await one_by_one(side, keys, delay)


async def concurrently(side, keys, delay):
    async def some(keys):
        for key in keys:
            await getattr(side, "set_async", side.set)(key, delay)

    await asyncio.gather(*(some(keys[start::50]) for start in range(50)))


async def published(side, keys, _):
    await call(side.publish_many, keys)


async def storing(side, measure, keys):
    how = {"bulk": in_bulk, "concurrent": concurrently, "publish": published}
    began = time.perf_counter()
    await how.get(measure, one_by_one)(side, keys, HOUR)
    took = time.perf_counter() - began
    assert await call(side.waiting) == len(keys)
    return [len(keys) / took]


async def draining(side, measure, keys):
    """From the first call of a handler until the store is empty."""
    done, began = [], []

    def note(key):
        done.append(key)
        if not began:
            began.append(time.perf_counter())

    def wait(key):
        note(key)
        time.sleep(0.01)

    async def wait_async(key):
        note(key)
        await asyncio.sleep(0.01)

    if measure == "timers":
        await in_bulk(side, keys, 1)
        await asyncio.sleep(1.1)
    else:
        await call(side.publish_many, keys)
    job = {"wait": wait, "wait_async": wait_async}.get(measure, note)
    await call(side.work, job, None if job is note else AT_ONCE)
    while len(done) < len(keys) or await call(getattr(side, "is_busy", side.waiting)):
        await asyncio.sleep(0.005)
    took = time.perf_counter() - began[0]
    assert sorted(done) == sorted(keys) and await call(side.waiting) == 0
    return [len(keys) / took]


async def speaking(side, _, keys):
    """200 a second. Each job says when it was published."""
    began = time.monotonic()
    for number in range(len(keys)):
        await asyncio.sleep(began + number / 200 - time.monotonic())
        await call(side.publish, repr(time.time()))
    return []


async def listening(side, _, keys):
    """The median and the p99 in milliseconds, but for the first tenth."""
    waits = []
    await call(side.work, lambda key: waits.append(time.time() - float(key)), None)
    print("ready", flush=True)
    while len(waits) < len(keys):
        await asyncio.sleep(0.1)
    waits = sorted(waits[len(waits) // 10 :])
    return [waits[int(len(waits) * share)] * 1000 for share in (0.5, 0.99)]


async def in_processes(side, measure, keys):
    """`start(count, seconds)` has so many tasks spin for so long. The first fifth warms up."""
    await call(side.start, len(keys), SPIN * (measure == "spin"))
    while (warm := await call(side.finished)) < len(keys) // 5:
        await asyncio.sleep(0.005)
    began = time.perf_counter()
    while await call(side.finished) < len(keys):
        await asyncio.sleep(0.01)
    took = time.perf_counter() - began
    await call(side.stop)
    return [(len(keys) - warm) / took]


async def with_steps(side, measure, keys):
    """Workflows of five steps a second. Or for one long one, the milliseconds of a step."""
    steps, times = 2000 if measure == "steps" else 5, []
    await call(
        side.start_workflows, keys, steps, lambda _: times.append(time.perf_counter()), AT_ONCE
    )
    while len(times) < steps * len(keys) or await call(getattr(side, "is_busy", side.waiting)):
        await asyncio.sleep(0.005)
    took = time.perf_counter() - times[0]
    assert len(times) == steps * len(keys) and await call(side.waiting) == 0
    return [(times[-1] - times[0]) / steps * 1000 if measure == "steps" else len(keys) / took]


MEASURES = {
    **dict.fromkeys(["workflows", "plain_workflows", "steps"], with_steps),
    **dict.fromkeys(["process", "spin"], in_processes),
    **dict.fromkeys(["set", "bulk", "concurrent", "publish"], storing),
    **dict.fromkeys(["timers", "drain", "wait", "wait_async"], draining),
    "speak": speaking,
    "listen": listening,
}


async def main(side, measure, store, count):
    await call(side.open, store)
    keys = [f"chat:{number}" for number in range(int(count))]
    print(*await MEASURES[measure](side, measure, keys), flush=True)
    os._exit(0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    side = importlib.import_module(f"with_{sys.argv[1]}").Side()
    getattr(side, "run", asyncio.run)(main(side, *sys.argv[2:]))
