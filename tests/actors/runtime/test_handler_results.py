"""What a handler returns is run or refused, and what it leaves in its context goes with it."""

import asyncio
import contextvars

import attrs
import pytest
from helpers import Probe

from tickwright.actors import BacklogWorker, CaptureSweeper, Spot, SpotHost, every
from tickwright.messages import (
    ActorFailed,
    BatchFailed,
    DeadLetter,
    Entry,
    SendToSpot,
    SpotHandlerFailed,
    StartSpot,
    Tick,
    TimerHandlerFailed,
)
from tickwright.stores import Folder

tenant = contextvars.ContextVar("tenant", default=None)


class Awaitable:
    def __init__(self, log):
        self.log = log

    def __await__(self):
        return work(self.log).__await__()


async def work(log):
    await asyncio.sleep(0)
    log.append("ran")


async def without_await(log):
    return work(log)


def generator(log):
    yield log.append("ran")


async def async_generator(log):
    yield log.append("ran")


async def generator_from_a_coroutine(log):
    return generator(log)


@attrs.define
class Caller(Spot):
    """Calls its host's resource."""

    @every(1)
    def step(self, tick):
        return self.context.resources()

    def on_message(self, message):
        return self.context.resources()


# Each has `function` called a few times, and returns the errors that were reported.


def in_worker(system, clock, events, tmp_path, function):
    system.backlog.publish_many(Entry("q", key) for key in "abc")
    system.spawn(BacklogWorker("q", lambda batch: function(), concurrency=1))
    clock.advance(0)
    failures = [event.error for event in events(BatchFailed)]
    assert sum(queue.depth for queue in system.backlog.stats().values()) == len(failures)
    return failures


def in_async_worker(system, clock, events, tmp_path, function):
    async def handle(batch):
        return function()

    system.backlog.publish_many(Entry("q", key) for key in "abc")
    system.spawn(BacklogWorker("q", handle, concurrency=1))
    return [event.error for event in events(BatchFailed)]


def in_folder(system, clock, events, tmp_path, function):
    for name in "abc":
        (tmp_path / f"{name}.csv").touch()
    folder = Folder(tmp_path, "*.csv", lambda path: function(), settle=0)
    report = system.spawn(CaptureSweeper(folder, idle_after=0)).ask(Tick())
    assert report.captured == (0 if report.errors else 3)
    return report.errors


def in_tick(system, clock, events, tmp_path, function):
    host = system.spawn(SpotHost([Caller], resources=function, threads=1))
    for name in "abc":
        host.ask(StartSpot(name, Caller()))
    clock.advance(1)
    return [event.error for event in events(TimerHandlerFailed)]


def in_letter(system, clock, events, tmp_path, function):
    system.spawn(SpotHost([Caller], resources=function, threads=1, durable=True))
    for name in "abc":
        system.spots.tell(name, None, start=Caller())
    return [event.error for event in events(SpotHandlerFailed)]


def in_actor(system, clock, events, tmp_path, function):
    ref = system.spawn(Probe())
    for _ in range(3):
        ref.tell(lambda _: function())
    return [event.error for event in events(ActorFailed)]


PLACES = [in_worker, in_async_worker, in_folder, in_tick, in_letter, in_actor]


@pytest.fixture(params=PLACES)
def call(request, system, clock, events, tmp_path):
    return lambda function: request.param(system, clock, events, tmp_path, function)


@pytest.mark.parametrize("make", [Awaitable, work, without_await])
def test_an_awaitable_is_run(call, log, make):
    assert not call(lambda: make(log))
    assert log == ["ran"] * 3


@pytest.mark.parametrize(
    "make",
    [generator, async_generator, generator_from_a_coroutine, lambda log: map(log.append, "x")],
)
def test_what_is_lazy_fails_visibly(call, log, make):
    errors = call(lambda: make(log))
    assert errors and all("would never run" in error for error in errors)
    assert log == []


def test_a_worker_waits_for_the_task_that_it_is_given(system, events):
    async def fail():
        raise KeyError("in the task")

    async def handle(batch):
        return asyncio.create_task(fail())

    system.backlog.publish("q", "k")
    system.spawn(BacklogWorker("q", handle))
    assert [event.error for event in events(BatchFailed)] == ["KeyError: 'in the task'"]


def test_an_asker_takes_a_generator(system, log):
    host = system.spawn(SpotHost([Caller], resources=lambda: generator(log)))
    host.ask(StartSpot("r", Caller()))
    list(host.ask(SendToSpot("r", None)))
    list(system.spawn(Probe()).ask(lambda _: generator(log)))
    assert log == ["ran", "ran"]


@pytest.mark.parametrize("manner", ["plain", "async"])
def test_no_handler_sees_the_context_of_the_one_before(call, log, manner):
    def plain():
        log.append(tenant.get())
        tenant.set("somebody")

    async def awaiting():
        plain()

    assert not call(plain if manner == "plain" else awaiting)
    assert log == [None] * 3


def test_nor_does_a_subscriber(system, clock, log):
    system.subscribe(lambda _: log.append(tenant.get()) or tenant.set("somebody"), DeadLetter)
    host = system.spawn(SpotHost([Caller]))
    for _ in range(2):
        host.tell(SendToSpot("nobody", None))
    clock.advance(0)
    assert log == [None, None]


def test_an_actor_keeps_what_it_set_at_its_start(system):
    class Tenanted(Probe):
        def on_start(self):
            tenant.set("mine")

    ref = system.spawn(Tenanted())
    ref.ask(lambda _: tenant.set("for one message"))
    assert ref.ask(lambda _: tenant.get()) == "mine"
