"""Children, watching, and proxies."""

import asyncio

import attrs
import pytest
from helpers import Gate, Probe, in_thread, until

from tickwright.actors import Actor, ActorSystem
from tickwright.messages import ActorStopped, Deadlock, GetStats, Refused, Shutdown, Terminated


@attrs.define
class Parent(Probe):
    options: dict = attrs.Factory(dict)
    children: list = attrs.field(factory=list, init=False)

    def on_start(self):
        super().on_start()
        for name in ("one", "two"):
            self.children.append(
                self.context.spawn(Probe(self.log, name), name=name, **self.options)
            )
            self.context.watch(self.children[-1])


STARTS, STOPS = ["start p", "start one", "start two"], ["stop two", "stop one", "stop p"]


def test_children_end_before_their_parent_restarts_or_ends(system, clock, log):
    parent = system.spawn(Parent(log, "p"))
    first = system.lookup("one")
    parent.tell(KeyError())
    clock.advance(0)
    assert log == [*STARTS, *STOPS, *STARTS]
    with pytest.raises(ActorStopped):
        first.ask(1)
    parent.ask(Shutdown())
    assert (log[9:], system.stats()) == (STOPS, {})


def test_at_a_stop_a_parent_still_has_its_children_for_its_mail(system, log):
    parent = system.spawn(Parent(log, "p"))
    with Gate() as gate:
        parent.tell(gate)
        parent.tell(lambda it: it.children[1].tell("last"))
        gate.wait()
        stopping = in_thread(system.stop)
        until(lambda: parent.ask(GetStats()).state == "stopping")
    assert (stopping.result(20).abandoned, log[3:]) == ((), ["last", *STOPS])


def test_a_child_restarts_alone_until_its_budget_fails_the_parent(system, clock, log):
    parent = system.spawn(Parent(log, "p", {"max_restarts": 1}))
    system.lookup("one").tell(KeyError())
    clock.advance(0)
    assert log[3:] == ["stop one", "start one"]
    system.lookup("one").tell(KeyError())
    clock.advance(1)
    stats = parent.ask(GetStats())
    assert stats.restarts == 1 and "child 'one' spent its restart budget" in stats.last_error
    assert [it for it in log if isinstance(it, str)][-3:] == STARTS and system.health().ok


def test_the_children_of_a_failed_start_are_ended(system, log):
    class Failing(Parent):
        def on_start(self):
            super().on_start()
            raise KeyError

    with pytest.raises(KeyError):
        system.spawn(Failing(log, "p"))
    assert (log[3:], system.stats()) == (STOPS[:2], {})


def test_a_child_that_asks_its_restarting_parent_does_not_hold_it_up(system, log):
    parent = system.spawn(Parent(log, "p"))
    with Gate() as gate:
        parent.tell(lambda _: (gate(), 1 / 0))
        gate.wait()
        asking = in_thread(system.lookup("one").ask, lambda _: parent.ask("hello"))
        until(lambda: parent.ask(GetStats()).mailbox_depth)
    assert type(asking.exception(5)) is Deadlock


def test_a_watcher_hears_once_of_the_end_behind_its_mail(system, clock, log):
    watcher = system.spawn(Probe(log), mailbox=1)
    stopping = system.spawn(Probe(), name="s")
    failing = system.spawn(Probe(), name="f", max_restarts=1)
    watcher.ask(lambda it: [it.context.watch(ref) for ref in (stopping, stopping, failing)])
    failing.tell(KeyError())
    clock.advance(0)
    with Gate() as gate:
        watcher.tell(gate)
        gate.wait()
        watcher.tell("its last words")
        stopping.ask(Shutdown())
    failing.tell(KeyError())
    clock.advance(1)
    watcher.ask(lambda it: it.context.watch(stopping))
    clock.advance(0)
    ended = Terminated("s", "stopped")
    assert log == ["its last words", ended, Terminated("f", "failed"), ended]


class Adder(Actor):
    total = 0

    def add(self, amount, *, timeout=0):
        if amount < 0:
            raise Refused("negative")
        self.total += amount + timeout
        return self.total

    async def later(self):
        return self.total

    def _hidden(self):
        pass


def test_a_proxy_calls_methods_as_messages(system):
    proxy = system.spawn(Adder()).proxy()
    assert (proxy.add(1), proxy.add(amount=1, timeout=2), proxy.later()) == (1, 4, 4)
    with pytest.raises(Refused):
        proxy.add(-1)
    assert asyncio.run(proxy.add.aio(1)) == 5
    with pytest.raises(TypeError):
        proxy.add("1")
    assert proxy.add(1) == 1, "it has restarted"
    assert dir(proxy) == ["add", "later"]
    assert not any(hasattr(proxy, name) for name in ("_hidden", "on_stop", "total", "context"))


def test_a_proxy_never_blocks_the_loop_that_it_needs():
    async def main():
        async with ActorSystem() as system:
            proxy = (await system.spawn.aio(Adder())).proxy()
            with pytest.raises(Deadlock):
                proxy.later()
            return await proxy.later.aio()

    assert asyncio.run(main()) == 0
