"""One measurement of one side, in that side's own environment: `SIDE MEASURE STORE COUNT`.

A side has `open`, `set(key, delay)`, `waiting()` and `drain(done, count)`, and may have `bulk` and
`set_async`. Its methods may be plain or `async`. Each measurement checks that the work was done.
"""

import asyncio
import importlib
import inspect
import logging
import sys
import time

HOUR = 3600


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
    if hasattr(side, "bulk"):
        await call(side.bulk, keys, delay)
    else:
        await one_by_one(side, keys, delay)


async def concurrently(side, keys, delay):
    async def some(keys):
        for key in keys:
            await getattr(side, "set_async", side.set)(key, delay)

    await asyncio.gather(*(some(keys[start::50]) for start in range(50)))


async def main(name, measure, store, count):
    side = importlib.import_module(f"with_{name}").Side()
    await call(side.open, store)
    keys = [f"chat:{number}" for number in range(int(count))]
    assert await call(side.waiting) == 0
    if measure == "drain":
        await in_bulk(side, keys, 1)
        await asyncio.sleep(1.1)
        done = []
        began = time.perf_counter()
        ended = await call(side.drain, done, len(keys))
        assert sorted(done) == sorted(keys) and await call(side.waiting) == 0
    else:
        if measure == "reset":
            await in_bulk(side, keys, HOUR)
        how = {"bulk": in_bulk, "concurrent": concurrently}.get(measure, one_by_one)
        began = time.perf_counter()
        await how(side, keys, HOUR)
        ended = time.perf_counter()
        assert await call(side.waiting) == len(keys)
    print(len(keys) / (ended - began))
    if hasattr(side, "close"):
        await call(side.close)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    asyncio.run(main(*sys.argv[1:]))
