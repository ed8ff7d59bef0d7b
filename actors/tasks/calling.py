"""Calls a task's function, in a node or in a child process, and sees its workflow to its end."""

# pyright: reportPrivateUsage=false

import asyncio
from collections.abc import Callable
from typing import Any

from ...messages import GiveUp, InvalidValue
from ..client.calls.results import ResultType
from ..client.tasks.context import TaskContext
from ..client.tasks.signatures import Arguments
from ..runtime.execution.results import must_await
from ..runtime.waiting.waits import run_awaiting, run_blocking


def call_with(context: TaskContext, function: Callable[..., Any], arguments: Arguments) -> Any:
    """What it returns may have to be `awaited`."""
    args, kwargs = arguments
    try:
        returned = function(context, *args, **kwargs)
    except BaseException as error:
        if context._run:
            run_blocking(context._run.end(error))
        raise
    if context._run and not must_await(returned, futures=True):
        run_blocking(context._run.end(None))
    return returned


async def awaited(context: TaskContext | None, returned: Any) -> Any:
    if context:
        context._root = asyncio.current_task()
    try:
        while must_await(returned, futures=True):
            returned = await returned
    except BaseException as error:
        if context and context._run:
            await run_awaiting(context._run.end(error))
        raise
    if context and context._run:
        await run_awaiting(context._run.end(None))
    return returned


def encoded_result(result_type: ResultType, returned: Any) -> Any:
    try:
        return result_type.encode(returned)
    except InvalidValue as error:
        raise GiveUp(str(error)) from None  # its work is done, and must not be done again
