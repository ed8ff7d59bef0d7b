import asyncio
import logging
import threading
from queue import SimpleQueue

import pytest
from helpers import Gate, Probe, in_thread, run_python

from tickwright.actors import Actor, ActorSystem
from tickwright.messages import (
    ActorFailed,
    ActorStopped,
    AskTimeout,
    DeadLetter,
    Deadlock,
    Shutdown,
    StopReport,
)


class Awaiting(Actor):
    async def on_receive(self, message):
        await asyncio.sleep(0)
        return await message(self) if callable(message) else asyncio.get_running_loop()


def test_stop_goes_in_reverse_and_leaves_no_thread():
    before, log = threading.enumerate(), []
    with ActorSystem() as system:
        system.subscribe(lambda event: None)
        refs = [system.spawn(Probe(log, label), tick=3600) for label in "abc"]
        system.spawn(Awaiting()).ask("loop")
        system.spawn(Probe()).tell(Shutdown())
        refs[2].tell("mail")
    assert log[3:] == ["mail", "stop c", "stop b", "stop a"]
    assert threading.enumerate() == before
    assert system.stop() == StopReport()
    assert system.health().status == "stopped"
    with pytest.raises(ActorStopped):
        system.spawn(Probe())


def test_a_stuck_actor_is_named_and_the_others_still_stop(system):
    log = []
    system.spawn(Probe(log, "first"))
    with Gate() as gate:
        asked = in_thread(system.spawn(Probe(), name="stuck").ask, gate, timeout=None)
        gate.wait()
        report = system.stop(0.1)
        assert report.abandoned == ("stuck: handling Gate (thread tickwright-stuck)",)
        assert system.stop() == report
        assert isinstance(asked.exception(10), ActorStopped)
    assert log == ["start first", "stop first"]


def test_a_handler_can_stop_the_system(system):
    log = []
    assert system.spawn(Probe(log, "p")).ask(lambda _: system.stop()) == StopReport()
    assert system.stop() == StopReport()
    assert log == ["start p", "stop p"]


@pytest.mark.parametrize("ending", ["", "system.stop(0.05)"])
def test_a_handler_that_never_returns_lets_the_process_exit(ending):
    result = run_python(f"""
        import threading
        from tickwright.actors import Actor, ActorSystem

        class Stuck(Actor):
            def on_receive(self, message):
                threading.Event().wait()

        system = ActorSystem()
        system.spawn(Stuck()).tell("hang")
        {ending}
    """)
    assert result.returncode == 0
    assert "Stuck: handling str" in result.stderr


def test_an_import_starts_nothing_and_an_unused_store_makes_no_file(tmp_path):
    code = """
        import logging, sys, threading
        from tickwright.actors import Actor, ActorSystem

        assert threading.active_count() == 1 and not logging.getLogger("tickwright").handlers
        with ActorSystem() as system:
            system.spawn(Actor())
        unused = {"redis", "rich", "typer", "cattrs", "tickwright.stores.tables"}
        assert not unused & sys.modules.keys()
    """
    assert run_python(code, cwd=tmp_path).stderr == ""
    assert list(tmp_path.iterdir()) == []


def test_asks_that_could_only_deadlock(system, clock):
    a, b, c = system.spawn(Probe()), system.spawn(Probe()), system.spawn(Awaiting())
    for ref, message in [
        (a, lambda _: a.ask(1)),
        (a, lambda _: a.ask(Shutdown())),
        (a, lambda _: b.ask(lambda _: a.ask(1))),
        (a, lambda _: clock.advance(1)),
        (c, lambda _: c.ask.aio(1)),
    ]:
        with pytest.raises(Deadlock):
            ref.ask(message, timeout=None)
    assert a.ask(lambda _: b.ask(1)) == 1


def test_coroutines_share_the_hosts_loop(clock):
    async def main():
        async with ActorSystem(clock=clock) as system:
            ref = await system.spawn.aio(Awaiting())
            assert await ref.ask.aio("loop") is asyncio.get_running_loop()
            assert system.spawn(Probe()).ask("needs no loop") == 1
            for call in (lambda: ref.ask("loop"), system.stop, lambda: clock.advance(1)):
                with pytest.raises(Deadlock, match="aio"):
                    call()
            await clock.advance.aio(1)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


def test_stop_cancels_a_coroutine_at_the_deadline(system):
    seen = SimpleQueue()

    async def hang(_):
        try:
            seen.put("started")
            await asyncio.Event().wait()
        finally:
            seen.put("cancelled")

    system.spawn(Awaiting(), name="w").tell(hang)
    assert seen.get(timeout=10) == "started"
    assert "w (cancelled)" in system.stop(0.01).abandoned
    assert seen.get(timeout=10) == "cancelled"


def test_bad_subscribers_harm_nobody(system, caplog):
    seen = SimpleQueue()

    async def note(event):
        seen.put(event)

    with Gate() as gate:
        system.subscribe(gate)
        system.subscribe(lambda event: 1 / 0)
        system.subscribe(seen.put, DeadLetter)
        cancel = system.subscribe(note, ActorFailed)
        ref = system.spawn(Probe(), name="p")
        ref.tell(ValueError("bad"))
        assert seen.get(timeout=10) == ActorFailed("p", "ValueError", "bad")
        cancel()
        ref.tell(ValueError("worse"))
        assert system.stop(0.5).abandoned == ("subscriber Gate (thread tickwright-events)",)
    assert seen.empty()
    logged = {record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR}
    assert logged == {ValueError, ZeroDivisionError}


def test_one_clock_drives_several_systems(new_system, clock):
    log = []
    for period in (2, 3):
        new_system().spawn(Probe(log), tick=period)
    start = clock.now()
    clock.advance(6)
    assert [(tick.now - start).seconds for tick in log] == [2, 3, 4, 6, 6]


def test_advance_does_not_wait_for_ever(system, clock):
    with Gate() as gate:
        system.spawn(Probe()).tell(gate)
        with pytest.raises(AskTimeout, match="handler"):
            clock.advance(1, timeout=0.01)


def test_names(system):
    assert [system.spawn(Probe()).name for _ in range(2)] == ["Probe", "Probe-2"]
    with pytest.raises(ValueError, match="already running"):
        system.spawn(Probe(), name="Probe")
    assert ActorSystem().node != ActorSystem().node
