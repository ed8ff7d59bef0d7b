"""The host's context managers, around each of its handlers."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from ....messages import InvalidType, Work, checks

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

    def around_step(self, name: str) -> contextlib.AbstractContextManager[object]:
        """A layer that has a method `around_step` gives a context manager for a workflow's step."""
        layers: list[Any] = [layer for layer in self.layers if hasattr(layer, "around_step")]
        if not layers:
            return contextlib.nullcontext()
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.around_step(name))
            return stack.pop_all()

    def run(self, work: Work, handler: Callable[[], Any], depth: int = 0) -> Any:
        """What the handler returns, or None if a layer has swallowed its error."""
        if depth == len(self.layers):
            return handler()
        with _Layer(self.layers[depth](work)):
            return self.run(work, handler, depth + 1)
        return None

    async def awaiting(self, work: Work, start: Callable[[], Any], depth: int = 0) -> Any:
        """A layer that has a method `around_coroutine` gives an async context manager with it."""
        if depth == len(self.layers):
            return await start()
        if its_own := getattr(self.layers[depth], "around_coroutine", None):
            async with _Layer(its_own(work)):
                return await self.awaiting(work, start, depth + 1)
        else:
            with _Layer(self.layers[depth](work)):
                return await self.awaiting(work, start, depth + 1)
        return None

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

        def call_plain() -> Any:
            result = handler(*args)
            return wait(result) if wait and inspect.iscoroutine(result) else result

        result = self.run(work, call_plain)
        return self.awaiting(work, lambda: result) if inspect.iscoroutine(result) else result


class _Layer:
    """Lets an exception that can't be changed pass through a context manager.

    `contextlib` sets attributes of the exceptions that pass through it. A frozen dataclass answers
    that with an error of its own, which would take its place.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> None:
        if not hasattr(self._manager, "__exit__"):
            raise InvalidType(f"a middleware must return a context manager, not {self._manager!r}")
        self._manager.__enter__()

    def __exit__(self, *raised: Any) -> bool:
        try:
            return self._manager.__exit__(*raised)
        except Exception as failure:
            if (frozen := _frozen_behind(failure)) is None:
                raise
        return _pass_on(frozen, raised[1])

    async def __aenter__(self) -> None:
        await self._manager.__aenter__()

    async def __aexit__(self, *raised: Any) -> bool:
        try:
            return await self._manager.__aexit__(*raised)
        except Exception as failure:
            if (frozen := _frozen_behind(failure)) is None:
                raise
        return _pass_on(frozen, raised[1])


def _frozen_behind(failure: Exception) -> BaseException | None:
    """The exception that `contextlib` has failed to change, if that is what `failure` says."""
    frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)]
    is_refusal = any(
        caller.f_globals.get("__name__") == "contextlib" and callee.f_code.co_name == "__setattr__"
        for caller, callee in itertools.pairwise(frames)
    )
    return failure.__context__ if is_refusal else None


def _pass_on(frozen: BaseException, handlers_own: BaseException | None) -> bool:
    if frozen is not handlers_own:
        raise frozen
    return False


def _is_async(layer: Callable[..., Any]) -> bool:
    function = inspect.unwrap(layer)
    return inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function)
