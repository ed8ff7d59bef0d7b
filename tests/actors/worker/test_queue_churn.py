"""A process that goes through ever new queues doesn't remember them all."""

import gc
import re
import threading
import types

import pytest
from helpers import all_stores

from tickwright.actors import BacklogWorker
from tickwright.messages import Entry, Shutdown

QUEUES = 400


def strings_held_by(root):
    seen, to_visit = set(), [root]
    while to_visit:
        held = to_visit.pop()
        if isinstance(held, str):
            yield held
        elif id(held) not in seen and not isinstance(held, type | types.ModuleType):
            seen.add(id(held))
            if isinstance(held, dict):
                to_visit += list(held)  # the collector passes over keys that are text
            if isinstance(held, types.FunctionType):
                to_visit += held.__closure__ or ()
            else:
                to_visit += gc.get_referents(held)


@all_stores
@pytest.mark.thorough
@pytest.mark.parametrize("rate", [None, (1, 60)], ids=["plain", "throttled"])
def test_queues_that_are_long_gone_are_forgotten(new_system, rate):
    system = new_system(clock=None)  # as a worker on a ManualClock claims one key at a time
    for number in range(QUEUES):
        queue, has_run = f"queue-{number}", threading.Event()
        system.backlog.configure(queue, rate=rate)
        system.backlog.publish_many(Entry(queue, key) for key in "abcd")
        worker = system.spawn(BacklogWorker(queue, lambda _, it=has_run: it.set(), concurrency=4))
        assert has_run.wait(30)
        worker.ask(Shutdown())

    held = {
        int(it[1]) for text in strings_held_by(system) if (it := re.search(r"queue-(\d+)", text))
    }
    assert not held & set(range(100))
