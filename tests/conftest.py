import threading

import pytest

from tickwright.actors import ActorSystem, ManualClock


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(5)  # one that a test had abandoned, and has since let go
        assert not thread.is_alive(), f"{thread.name} was left running"


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def new_system(clock, tmp_path):
    """Makes systems on one store and one clock, and stops them."""
    systems = []

    def make(store=f"sqlite:///{tmp_path}/tickwright.db", **options):
        systems.append(ActorSystem(store, **{"clock": clock} | options).start())
        return systems[-1]

    yield make
    for system in reversed(systems):
        system.stop(5)


@pytest.fixture
def system(new_system):
    return new_system(node="a")


@pytest.fixture
def events(system, clock):
    """`events(Kind)` lists those so far, once the work in flight is done."""
    seen = []
    system.subscribe(seen.append)

    def of_kind(kind):
        clock.advance(0)
        return [event for event in seen if isinstance(event, kind)]

    return of_kind
