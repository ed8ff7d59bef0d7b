"""What a handler returns may be work that has not run yet."""

import asyncio
import inspect
from collections.abc import Awaitable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from ....messages import InvalidType
from ..waiting.waits import Steps

PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict})  # to save time
_LAZY: dict[type, str] = {
    GeneratorType: "a generator",
    AsyncGeneratorType: "an async generator",
    map: "a lazy map",
}


def work_left_in(result: object, *, futures: bool = False) -> Steps[None] | None:
    """A coroutine that finishes what a handler has returned, or None if there is nothing to do.

    A future runs by itself, and is waited for only with `futures`. Raises `InvalidType` for a
    generator, as nothing says how to run one.
    """
    if type(result) in PLAIN or not must_await(result, futures=futures):
        return None
    return _finish(result, futures)


def must_await(result: Any, *, futures: bool) -> bool:
    if inspect.isawaitable(result):
        return futures or not asyncio.isfuture(result)
    if (kind := _LAZY.get(type(result))) is not None:  # pyright: ignore[reportUnknownArgumentType]
        raise InvalidType(
            f"the handler returned {kind}, whose work would never run: "
            "do that work in the handler itself"
        )
    return False


async def _finish(result: Any, futures: bool) -> None:
    """An `async def` may return another's coroutine, for want of an `await`."""
    awaitable: Awaitable[Any] = result
    while must_await(awaitable := await awaitable, futures=futures):
        pass
