"""What `help()`, an editor, a subclass and a mock see of the public API."""

import asyncio
import functools
import inspect
import pydoc
import re
from unittest import mock

import attrs
import pytest

from tickwright import actors, messages, stores
from tickwright.actors import Actor, ActorRef, ActorSystem, Backlog, Timers
from tickwright.actors.client.connection.watches import Watch
from tickwright.actors.client.outbox.outbox import OutboxCalls
from tickwright.actors.spots.spot import SpotContext, SpotTimers


def public_members():
    """Each with its title, and whether users call it."""
    system = ActorSystem()
    given = [
        Watch,
        SpotTimers,
        SpotContext,
        ActorRef,
        actors.Supervisor,
        actors.Context,
        OutboxCalls,
    ]
    given += [actors.Call, actors.TaskContext, actors.TaskRef]
    given += [
        type(part)
        for name, part in vars(system).items()
        if name not in ("node", "clock") and name[0] != "_" and part is not None
    ]
    exported = [
        getattr(layer, name) for layer in (messages, stores, actors) for name in layer.__all__
    ]
    for each in dict.fromkeys([*given, *filter(callable, exported)]):
        is_value = each.__module__.startswith("tickwright.messages") or (
            each.__module__.startswith("tickwright.stores")
            and (attrs.has(each) or hasattr(each, "_fields"))
        )
        yield each.__name__, each, each not in given and not is_value
        for base in getattr(each, "__mro__", ()):
            for name in vars(base) if base.__module__.startswith("tickwright") else ():
                member = getattr(each, name, None)
                if inspect.isbuiltin(member):
                    continue
                is_property = isinstance(member, property | functools.cached_property)
                if name[0] != "_" and (inspect.isroutine(member) or is_property):
                    yield f"{each.__name__}.{name}", member, not is_property


def test_each_docstring_names_what_its_call_takes():
    members, lacking = list(public_members()), {}
    for title, member, is_called in members:
        parameters = inspect.signature(member).parameters.values() if is_called else ()
        names = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - {"self", "args"}
        text = member.__doc__ if inspect.isclass(member) else inspect.getdoc(member)
        if missing := names - set(re.findall(r"\w+", text or "")):
            lacking[title] = missing
        if not text:
            lacking[title] = "a docstring"
    assert len(members) > 200 and lacking == {}


def test_help_shows_twins_as_methods():
    system = ActorSystem()
    text = pydoc.render_doc(system.timers, renderer=pydoc.plaintext)
    assert "cancel(self, queue: str, key: str, *, name: str = 'timer', tenant: str = '')" in text
    assert "A task that has already fired is not recalled." in text and "twin object" not in text
    for call in (system.timers.cancel, system.timers.cancel.aio):
        assert list(inspect.signature(call).parameters) == ["queue", "key", "name", "tenant"]
        assert (call.__name__, call.__doc__) == ("cancel", Timers.cancel.__doc__)
    assert inspect.iscoroutinefunction(system.timers.cancel.aio)
    assert not inspect.iscoroutinefunction(system.timers.cancel)


@pytest.mark.parametrize("as_mixin", [False, True])
def test_a_subclass_overrides_a_twin_for_every_call(as_mixin):
    names = []

    class Counting(*[ActorSystem] * (not as_mixin)):
        def spawn(self, actor, **options):
            names.append(options["name"])
            return super().spawn(actor, **options)

    class System(Counting, ActorSystem):
        pass

    with System() as system:
        system.spawn(Actor(), name="a")
        system.spawn(Actor(), name="b")
        asyncio.run(system.spawn.aio(Actor(), name="c"))
        assert names == list(system.stats()) == ["a", "b", "c"]


@pytest.mark.parametrize("of_instance", [False, True])
def test_autospec_knows_a_twin(of_instance):
    spec = ActorSystem().backlog if of_instance else Backlog
    backlog = mock.create_autospec(spec, instance=not of_instance)
    backlog.publish.return_value = "id"
    assert backlog.publish("q", "k", priority=1) == "id"
    backlog.publish.assert_called_once_with("q", "k", priority=1)
    with pytest.raises(TypeError):
        backlog.publish("q", "k", priorty=1)
    asyncio.run(backlog.publish.aio("q", "k"))
    backlog.publish.aio.assert_awaited_once_with("q", "k")


def test_autospec_knows_the_parts_of_a_system():
    system = mock.create_autospec(ActorSystem, instance=True)
    system.timers.set("q", "k", delay=1)
    system.timers.set.assert_called_once_with("q", "k", delay=1)
    with pytest.raises(TypeError):
        system.backlog.publish("q")


def test_a_twin_is_like_a_bound_method():
    timers, others = ActorSystem().timers, ActorSystem().timers
    assert len({timers.set, timers.set, timers.get, others.set}) == 3
    assert timers.set.__self__ is timers and "delay: Duration" in inspect.getsource(timers.set)
    assert "await `set.aio`" in pydoc.render_doc(timers.set, renderer=pydoc.plaintext)


def test_a_twin_can_be_patched_and_restored():
    with ActorSystem("sqlite:///:memory:") as system:
        system.timers.set("q", "real", delay=60)
        with mock.patch.object(Timers, "set", autospec=True) as set:
            system.timers.set("q", "patched", delay=60)
        set.assert_called_once_with(system.timers, "q", "patched", delay=60)
        with mock.patch.object(system.timers, "set", autospec=True) as set:
            system.timers.set("q", "patched", delay=60)
        set.assert_called_once_with("q", "patched", delay=60)
        system.timers.set("q", "restored", delay=61)
        assert [timer.key for timer in system.timers.list()] == ["real", "restored"]
