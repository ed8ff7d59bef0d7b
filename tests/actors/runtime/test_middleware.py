"""Context managers around every kind of handler, and the headers that they add."""

import asyncio
import contextlib
import threading
from contextvars import ContextVar

import attrs
import pytest

from tickwright.actors import (
    Actor,
    ActorSystem,
    BacklogWorker,
    CaptureSweeper,
    ShardScanner,
    Spot,
    SpotHost,
    every,
)
from tickwright.messages import Entry, InvalidType, RetryAfter, Tick, Timer
from tickwright.stores import Folder

SCOPE = ContextVar("scope", default=None)


def here():
    with contextlib.suppress(RuntimeError):
        return asyncio.current_task()
    return threading.current_thread()


@contextlib.contextmanager
def scoped(work):
    token = SCOPE.set((work.kind, work.name, here()))
    yield
    SCOPE.reset(token)


@pytest.mark.parametrize("is_async", [False, True])
def test_it_is_around_each_kind_of_handler_where_that_runs(new_system, clock, tmp_path, is_async):
    seen, entered = [], []

    def plain(*_):
        kind, name, where = SCOPE.get()
        seen.append((kind, name, where is here()))

    async def awaiting(*_):
        await asyncio.sleep(0)
        plain()

    handler = awaiting if is_async else plain

    class Own(Actor):
        on_receive = handler

    @attrs.define
    class Room(Spot):
        on_start = on_message = handler

        @every(1)
        def tick(self, tick):
            return handler()

    def counted(work):
        entered.append(work.kind)
        return contextlib.nullcontext()

    (inbox := tmp_path / "inbox").mkdir()
    (file := inbox / "a.csv").touch()
    system = new_system(middleware=[counted, scoped])
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", handler))
    system.backlog.publish("q", "k")
    system.spawn(Own(), name="own").ask("hello")
    system.spawn(SpotHost([Room], durable=True))
    system.spots.ask("r", "hello", start=Room())
    system.spawn(CaptureSweeper(Folder(inbox, "*.csv", handler, settle=0), idle_after=0)).ask(
        Tick()
    )
    clock.advance(1)
    spot = [("spot", "r", True)] * 3
    assert sorted(seen) == [
        ("actor", "own", True),
        ("batch", "q", True),
        ("capture", str(file), True),
        *spot,
    ]
    assert is_async or sorted(entered) == [kind for kind, _, _ in sorted(seen)]


def test_the_first_is_outermost_and_each_sees_the_error(new_system, clock):
    log = []

    def layer(name):
        @contextlib.contextmanager
        def around(work):
            log.append((name, work.batch.key))
            try:
                yield
            except ZeroDivisionError as error:
                log.append((name, "saw it"))
                if name == "outer":
                    raise RetryAfter(60) from error
                raise

        return around

    system = new_system(middleware=[layer("outer"), layer("inner")])
    system.spawn(BacklogWorker("q", lambda batch: 1 / 0, attempts=1))
    system.backlog.publish("q", "k")
    clock.advance(59)
    assert log == [("outer", "k"), ("inner", "k"), ("inner", "saw it"), ("outer", "saw it")]
    assert system.backlog.dead("q") == []


def test_its_headers_are_those_of_the_callers_context(new_system):
    class Requests:
        def __call__(self, work):
            return contextlib.nullcontext()

        def headers(self):
            return {"request": SCOPE.get(), "by": "middleware"}

    async def request():
        SCOPE.set("r1")
        await system.backlog.publish.aio("q", "a", headers={"by": "caller"})
        await system.backlog.publish_many.aio([Entry("q", "b")])
        await system.timers.set.aio("q", "c", delay=1)
        await system.timers.set_many.aio([Timer("q", "d", delay=2)])

    system = new_system(middleware=[Requests()])
    asyncio.run(request())
    found = [each.headers for each in (*system.backlog.list("q"), *system.timers.list())]
    assert found == [{"request": "r1", "by": by} for by in ["caller"] + ["middleware"] * 3]


async def _async_layer(work):
    yield


@pytest.mark.parametrize(
    "given", [scoped, [None], [scoped.__wrapped__], [contextlib.asynccontextmanager(_async_layer)]]
)
def test_what_is_no_middleware_is_refused(given):
    with pytest.raises(InvalidType, match="middleware"):
        ActorSystem(middleware=given)
