"""For web hosts: a lifespan for ASGI, and middleware that feeds `system.idle`."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Iterator
from typing import Any

from ..actors.runtime.waiting.waits import Blocking
from ..actors.system import ActorSystem
from ..messages import checks


def lifespan(
    system: ActorSystem, setup: Callable[[ActorSystem], Any], *, timeout: checks.Duration = 10.0
) -> Callable[[Any], contextlib.AbstractAsyncContextManager[None]]:
    """For `FastAPI(lifespan=...)` and Starlette: enters the system, and has `setup` spawn actors.

    A plain `setup` runs on a thread, as `spawn` may wait. `timeout` is that of the stop.
    """
    checks.function("setup", setup)
    checks.seconds("timeout", timeout, zero=True)

    @contextlib.asynccontextmanager
    async def run(_app: Any) -> AsyncGenerator[None]:
        async with system:
            try:
                result = await Blocking(lambda: setup(system)).aio()
                if inspect.isawaitable(result):
                    await result
                yield
            finally:
                await system.stop.aio(timeout)

    return run


class _Middleware:
    def __init__(
        self, app: Callable[..., Any], system: ActorSystem, *, exclude: Collection[str] = ()
    ) -> None:
        self.app = app
        self._idle = checks.instance("system", system, ActorSystem).idle
        self._exclude = frozenset([exclude] if isinstance(exclude, str) else exclude)


class AsgiMiddleware(_Middleware):
    """Wraps an ASGI `app`, and tells `system.idle` of its HTTP requests and open WebSockets.

    The paths in `exclude` don't count.
    """

    async def __call__(
        self,
        scope: Any,
        receive: Callable[[], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        counts = scope["type"] in ("http", "websocket") and self._exclude.isdisjoint(_paths(scope))
        with self._idle.busy() if counts else contextlib.nullcontext():
            await self.app(scope, receive, send)


def _paths(scope: Any) -> tuple[str, str]:
    """As the server has it, and as the application's routes do."""
    return scope["path"], scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


class WsgiMiddleware(_Middleware):
    """Wraps a WSGI `app`, and tells `system.idle` of each request until its response has ended.

    The paths in `exclude` don't count.
    """

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ.get("PATH_INFO") in self._exclude:
            return self.app(environ, start_response)
        with contextlib.ExitStack() as request:
            request.enter_context(self._idle.busy())
            body = self.app(environ, start_response)
            wrapper = environ.get("wsgi.file_wrapper")
            if type(body) in (list, wrapper):  # the host's work is done, and the server looks at it
                return body
            return _Body(body, request.pop_all().close)


class _Body:
    def __init__(self, body: Iterable[bytes], end: Callable[[], None]) -> None:
        self._body = body
        self._end = end

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:  # noqa: UP028 (`yield from` would close the body a second time)
            yield chunk
        self._end()  # a test client may never call `close`

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            self._end()
