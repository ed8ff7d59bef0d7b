"""Handlers that hang, or outlast their lease."""

import contextlib
import dataclasses
import threading

import pytest
from helpers import Gate, all_stores, until

from tickwright.actors import BacklogWorker
from tickwright.messages import Entry


@pytest.fixture
def system(new_system):
    return new_system(clock=None)


def test_a_handler_past_its_timeout_gives_up_its_place_and_keeps_its_key(system):
    ran = []
    with Gate() as gate:

        def handle(batch):
            ran.append((batch.key, batch.attempt))
            if batch.key.startswith("hung") and batch.attempt == 1:
                gate()

        system.backlog.publish_many(Entry("q", f"hung{number}") for number in range(8))
        system.spawn(BacklogWorker("q", handle, timeout=0.05, backoff=0.01))
        until(lambda: len(ran) == 8)
        system.backlog.publish("q", "other")
        until(lambda: ("other", 1) in ran and "past their timeout: 8" in str(system.health()))
        assert (len(ran), system.health().status) == (9, "degraded")
    until(lambda: not system.backlog.stats() and system.health().ok)


def test_past_64_hung_handlers_no_thread_is_added_and_health_has_failed(system):
    threads = set()
    with Gate() as gate:

        def handle(batch):
            threads.add(threading.get_ident())
            gate()

        system.backlog.publish_many(Entry("q", str(number)) for number in range(100))
        system.spawn(BacklogWorker("q", handle, timeout=0.02, backoff=0.01))
        until(lambda: "past their timeout: 72" in str(system.health()))
        assert (system.health().status, len(threads)) == ("failed", 64 + 8)
    until(lambda: not system.backlog.stats() and system.health().ok)


@all_stores
@pytest.mark.parametrize("meanwhile", ["it was claimed again", "it was given up as dead"])
def test_work_that_is_finished_after_its_lease_ends_as_done(new_system, clock, meanwhile):
    slow, backlog = new_system(), new_system().backlog
    backlog.configure("q", keep_done=3600)
    id = backlog.publish("q", "k")
    with Gate() as gate:

        def handle(batch):
            gate()
            batch.done(batch[0], result="finished")
            until(lambda: slow.stats()["worker"].details["lost"])  # as that mark was refused

        slow.spawn(BacklogWorker("q", handle, lease=10, attempts=1), name="worker")
        gate.wait()
        later = new_system(clock=type(clock)())
        for _ in range(5 if "dead" in meanwhile else 1):
            later.clock.jump(11)
            later.backlog.claim("q", lease=10, attempts=2)
        assert len(backlog.dead("q")) == ("dead" in meanwhile)
    clock.advance(12)
    task = backlog.get("q", "k", id)
    assert (task.state, task.result, len(backlog.dead("q"))) == ("done", "finished", 0)


@dataclasses.dataclass(frozen=True)
class Declined(Exception):
    code: int


def decline(batch):
    raise Declined(51)


async def decline_async(batch):
    decline(batch)


@pytest.mark.parametrize("handler", [decline, decline_async])
def test_a_frozen_exception_passes_through_middleware_as_it_is(new_system, clock, handler):
    system = new_system(middleware=[lambda work: contextlib.nullcontext()])
    system.spawn(BacklogWorker("q", handler, attempts=1))
    system.backlog.publish("q", "k")
    clock.advance(1)
    assert [task.error for task in system.backlog.dead("q")] == ["Declined: 51"]
