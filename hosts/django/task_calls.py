"""Calls a task's function, and tells when this node's version of it can't take the call."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from asgiref.sync import async_to_sync
from django.tasks import Task

from ...actors.client.backlog.batches import Held
from .task_records import Call


def misfit(task: Task[..., Any], call: Call, *, of_wrapped: bool = False) -> str | None:
    """Why the arguments don't fit, if they don't. A decorator may change them on their way."""
    try:
        signature = inspect.signature(task.func, follow_wrapped=of_wrapped)
        signature.bind(*[None] * task.takes_context, *call.args, **call.kwargs)
    except TypeError as error:
        return str(error)
    return None


def misfit_behind_decorator(task: Task[..., Any], call: Call, error: BaseException) -> str | None:
    """Likewise, if that is what `error` came of: the function itself was never entered."""
    code = getattr(inspect.unwrap(task.func), "__code__", None)
    frames = traceback.walk_tb(error.__traceback__)
    if type(error) is not TypeError or any(frame.f_code is code for frame, _ in frames):
        return None
    return misfit(task, call, of_wrapped=True) if "argument" in str(error) else None


def call_task(task: Task[..., Any], held: Held, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A coroutine is cancelled if its batch is called off. Its queries run on this thread."""
    if not inspect.iscoroutinefunction(task.func):
        return task.call(*args, **kwargs)
    is_called_off = False
    cancel: Callable[[], object] = bool

    def call_off() -> None:
        nonlocal is_called_off
        is_called_off = True
        with contextlib.suppress(RuntimeError):  # its loop has closed
            cancel()

    async def run() -> Any:
        nonlocal cancel
        loop, running = asyncio.get_running_loop(), asyncio.current_task()
        assert running is not None
        cancel = lambda: loop.call_soon_threadsafe(running.cancel)  # noqa: E731
        if is_called_off:
            raise asyncio.CancelledError
        return await task.acall(*args, **kwargs)

    held.on_call_off += (call_off,)
    return async_to_sync(run)()
