"""The host's context managers, around each of its handlers."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any

from ...messages import InvalidType, Work, checks

Layer = Callable[[Work], contextlib.AbstractContextManager[Any]]


class Middleware:
    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = tuple(checks.several("middleware", layers))
        for layer in self.layers:
            if inspect.isgeneratorfunction(layer):
                raise InvalidType(f"middleware {layer!r} needs @contextlib.contextmanager")
            if not callable(layer) or _is_async(layer):
                raise InvalidType(
                    f"a middleware must return a plain context manager, not be {layer!r}"
                )
        self._header_sources: list[Any] = [it for it in self.layers if hasattr(it, "headers")]

    def headers(self) -> dict[str, str]:
        """Those to add to a task that the calling code sets or publishes."""
        headers: dict[str, str] = {}
        for source in self._header_sources:
            headers.update(source.headers() or {})
        return headers

    @contextlib.contextmanager
    def around(self, work: Work) -> Generator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer(work))
            yield

    @contextlib.asynccontextmanager
    async def around_coroutine(self, work: Work) -> AsyncGenerator[None]:
        """A layer that has a method of this name gives an async context manager with it."""
        async with contextlib.AsyncExitStack() as stack:
            for layer in self.layers:
                if its_own := getattr(layer, "around_coroutine", None):
                    await stack.enter_async_context(its_own(work))
                else:
                    stack.enter_context(layer(work))
            yield

    def call(
        self,
        work: Work,
        handler: Callable[..., Any],
        *args: Any,
        wait: Callable[[Any], Any] | None = None,
    ) -> Any:
        """What the handler returns. A coroutine gets the layers around it in its own task.

        If a plain handler returns one, they are entered a second time, unless it can `wait` here.
        """
        if inspect.iscoroutinefunction(handler):
            return self.awaiting(work, lambda: handler(*args))
        result = None
        with self.around(work):
            result = handler(*args)
            if wait and inspect.iscoroutine(result):
                coroutine, result = result, None
                result = wait(coroutine)
        return self.awaiting(work, lambda: result) if inspect.iscoroutine(result) else result

    async def awaiting(self, work: Work, start: Callable[[], Any]) -> Any:
        async with self.around_coroutine(work):
            return await start()


def _is_async(layer: Callable[..., Any]) -> bool:
    function = inspect.unwrap(layer)
    return inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function)
