"""`context.send` and `context.publish`. Crashes at every step are the simulation's to try."""

import json
import random

import attrs
import pytest
from accounts import Account, payloads, run_in
from helpers import Gate, all_stores, each_kind_of_store, slow_on_each_store, until
from inside import receipts
from servers import Proxy

from tickwright.actors import ManualClock, ShardScanner, SpotHost
from tickwright.messages import (
    DeadLetter,
    InvalidValue,
    MailboxFull,
    Refused,
    SendToSpot,
    StartSpot,
    StopSpot,
    Tick,
)
from tickwright.stores.contract.spots import MAX_LETTERS

PARKED = "tickwright.parked-mail"
Stranger = attrs.make_class("Stranger", [])


@pytest.fixture
def a(node):
    a = node("a", [Account])
    a.spots.start("from", Account())
    return a


def flush(a):
    """Tasks go out ahead of messages, so the second shows that a round of both is over."""
    for _ in range(2):
        (id,) = a.spots.ask("from", ["publish", "flush"])
        until(lambda id=id: a.backlog.get("q", "flush", id))


@all_stores
def test_messages_and_tasks_arrive_once_and_in_order_over_moves(a, node, clock, store):
    node("b", [Account])
    keys = [f"key-{number}" for number in range(20)]
    for number in range(0, 30, 3):
        a.spots.tell("from", ["open", "to", number])
        a.spots.tell("from", ["send", "to", number + 1, number + 2])
        a.spots.move("from")
    ids = a.spots.ask("from", ["publish", *keys])
    a.spots.tell("from", ["send", "to", 30])
    clock.advance(3)
    assert a.spots.ask("to", "heard") == list(range(31))
    assert {task.id for task in a.backlog.list("q").tasks} == set(ids)
    assert sorted(payloads(a, "q")) == sorted(keys)
    assert receipts(store) and all(receipts(store)), "each must expire"


@each_kind_of_store
def test_an_absent_target_parks_the_message_and_holds_up_no_other(a, clock):
    seen = []
    a.subscribe(seen.append, DeadLetter)
    a.spots.start("to", Account())
    run_in(a, "from", lambda it: [it.context.send(to, 1) for to in ("nobody", "to")])
    clock.advance(2)
    assert a.spots.ask("to", "heard") == [1]
    assert [json.loads(letter)[-1] for letter in payloads(a, PARKED)] == [1]
    assert [event.message for event in seen] == [SendToSpot("nobody", 1)]


@slow_on_each_store
def test_a_full_mailbox_delays_only_its_own_mail(a, clock):
    a.spots.start_many({"slow": Account(), "quick": Account()})
    clock.advance(0)
    with Gate() as gate:
        a.host.tell(SendToSpot("slow", gate))
        gate.wait()
        for start in (0, MAX_LETTERS // 2):
            a.spots.ask("from", ["send", "slow", *range(start, start + MAX_LETTERS // 2)])
            flush(a)
        a.spots.ask("from", ["send", "slow", "late"])
        a.spots.ask("from", ["send", "quick", "early"])
        flush(a)
        assert a.spots.ask("quick", "heard") == ["early"]
        with pytest.raises(MailboxFull, match="still to deliver"):
            a.spots.ask("from", ["send", "slow", *["late"] * MAX_LETTERS])
    clock.advance(6)
    assert a.spots.ask("slow", "heard") == [*range(MAX_LETTERS), *["late"] * MAX_LETTERS]
    assert a.health().ok


@all_stores
def test_what_a_spot_sends_as_it_stops_is_delivered(a, clock):
    a.spots.start("to", Account())
    a.spots.start("last", Account(last_words=[["to", "bye"]]))
    a.spots.tell("last", ["send", "to", "hello"])
    a.spots.stop("last")
    assert a.spots.start("last", Account(last_words=[["to", "again"]]))
    a.host.ask(StopSpot("last"))
    assert a.spots.ask("to", "heard") == ["hello", "bye", "again"]


@each_kind_of_store
def test_mail_for_a_spot_that_is_stopping_is_parked_or_starts_the_next(a, clock):
    a.spots.start("to", Account(heard=["old"]))
    with Gate() as gate:
        a.host.tell(SendToSpot("to", lambda it: (gate(), it.context.stop())))
        gate.wait()
        a.spots.ask("from", ["send", "to", 1])
        a.spots.ask("from", ["open", "to", 2])
        a.spots.ask("from", ["send", "to", 3])
        flush(a)
    clock.advance(0)
    assert a.spots.ask("to", "heard") == [2, 3]
    assert [json.loads(letter)[-1] for letter in payloads(a, PARKED)] == [1]


@pytest.mark.parametrize("why", ["undecodable", "stopped"])
def test_a_message_is_parked_once_though_its_node_dies_right_after(
    node, new_system, own_redis, clock, why
):
    with Proxy(own_redis.port) as proxy, Gate() as gate:
        a = node("a", [Account], store=proxy.url)
        a.spots.start("to", Account())
        a.host.tell(SendToSpot("to", lambda it: (gate(), why == "stopped" and it.context.stop())))
        gate.wait()
        b = node("b", [Account], store=own_redis.url)
        b.host.ask(StartSpot("from", Account()))
        for _ in range(2):  # equal messages are not taken for repeats
            if why == "stopped":
                b.spots.ask("from", ["send", "to", 1])
            else:
                new_system(own_redis.url).spots.tell("to", Stranger())
        flush(b)
        proxy.fault = lambda request: len(payloads(b, PARKED)) == 2 and "before"
        gate.open()
        clock.advance(30)
        assert b.spots.locate("to") == (None if why == "stopped" else "b")
        assert len(payloads(b, PARKED)) == 2
        a.stop(0)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("call", range(1, 8))
def test_last_words_are_sent_once_wherever_the_node_is_cut_off(node, own_redis, clock, call, when):
    with Proxy(own_redis.port) as proxy:
        a = node("a", [Account], store=f"{proxy.url}?timeout=0.2")
        a.spots.start("last", Account(last_words=[["to", "bye"]]))
        b = node("b", [Account], store=own_redis.url)
        b.host.ask(StartSpot("to", Account()))
        clock.advance(0)
        proxy.fail_nth(call, when)
        b.spots.tell("last", ["send", "to", "hello"])
        b.spots.tell("last", "stop")
        clock.advance(0)
    clock.advance(15)
    assert [spot.id for spot in b.spots.list()] == ["to"]
    assert b.spots.ask("to", "heard") == ["hello", "bye"]
    a.stop(0)


def test_a_failed_start_sends_nothing(node, clock):
    class Stillborn(Account):
        def on_start(self):
            self.context.publish("q", "k")
            raise Refused("no")

    a = node("a", [Stillborn])
    with pytest.raises(Refused):
        a.spots.start("s", Stillborn())
    a.host.ask(Tick())
    assert payloads(a, "q") == []


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_task_that_the_store_refuses_is_parked(a, clock):
    long = [random.Random(seed).randbytes(500).hex() for seed in range(3)]

    def publish(spot):
        for queue, key, tenant in (("q", "a", ""), long, ("q", "b", "")):
            spot.context.publish(queue, key, 1, tenant=tenant)

    run_in(a, "from", publish)
    clock.advance(0)
    assert (payloads(a, "q"), len(payloads(a, PARKED))) == ([1, 1], 1)


def test_they_need_a_durable_spot_and_one_of_its_turns(a, new_system, clock):
    context = run_in(a, "from", lambda it: it.context)
    clock.advance(0)
    with pytest.raises(InvalidValue, match="handlers"):
        context.send("to", 1)
    host = new_system().spawn(SpotHost([Account]))
    host.ask(StartSpot("s", Account()))
    for message in (["send", "to", 1], ["publish", "k"]):
        with pytest.raises(InvalidValue, match="durable=True"):
            host.ask(SendToSpot("s", message))


@each_kind_of_store
@pytest.mark.parametrize(("part", "call"), [("spots", "forward"), ("relayed", "apply")])
def test_a_node_that_was_frozen_until_its_receipts_expired_repeats_nothing(
    node, new_system, clock, store, part, call
):
    frozen = node("frozen", [Account])
    for id in "xy":
        frozen.spots.start(id, Account())
    its_store = getattr(frozen._link.store, part)
    deliver, heir = getattr(its_store, call), new_system(clock=ManualClock())
    with Gate() as freeze:
        setattr(its_store, call, lambda *args: freeze() or deliver(*args))
        frozen.spots.tell("x", ["send", "y", "once"] if part == "spots" else ["publish", "once"])
        freeze.wait()
        heir.clock.jump(60)
        heir.spawn(SpotHost([Account], durable=True))
        heir.spawn(ShardScanner())
        heir.clock.advance(5)
        heir.spots.stop("x")
        for each in (heir.clock, clock):
            each.jump(8 * 86400)
        heir.clock.advance(30)
        heir.spots.ask("z", ["open", "w", 1], start=Account())
        heir.spots.stop("z")  # with whose receipt the store drops the expired one
        heir.clock.advance(2)
        assert len(receipts(store)) == 1
    clock.advance(0)
    heir.clock.advance(2)
    assert heir.spots.ask("y", "heard") + payloads(heir, "q") == ["once"]
    frozen.stop(0)
