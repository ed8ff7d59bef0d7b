"""`@remote`, `message_id`, tenants, and what reaches a spot or its watchers from outside."""

from decimal import Decimal
from uuid import uuid4

import attrs
import pytest
from chats import Chat, Turn, complete
from helpers import Gate, all_stores, each_kind_of_store, in_thread, until
from inside import leftovers

from tickwright.actors import Actor, ShardScanner, Spot, SpotHost, TaskWorker, remote, task
from tickwright.messages import (
    CaptureSpot,
    CommitRelocation,
    DeadLetter,
    GetStats,
    InvalidType,
    InvalidValue,
    Refused,
    RemoteCall,
    RemoteError,
    RestoreSpot,
    SendToSpot,
    StartSpot,
    TickwrightError,
)

PARKED = "tickwright.parked-mail"


@attrs.define
class NewChat(Chat):
    spot_type = "Chat"

    @remote
    def shout(self, text: str) -> int:
        return self.say(text.upper())

    @remote
    def say(self, text: str, times: int = 1) -> int:
        return super().say(text * times)


@attrs.define
class Other(Spot):
    @remote
    def ring(self) -> None: ...


def run_in(node, id, function):
    return node.host.ask(SendToSpot(id, function))


@each_kind_of_store
def test_arguments_and_results_travel_by_their_annotations(node, new_system):
    a, client, order = node("a", [Chat]), new_system(), uuid4()
    call = Chat.price.bind(order, each=Decimal("0.10"))
    expected = {order: (Decimal("0.20"), 2)}
    assert client.spots.ask("c", call, start=Chat()) == expected
    assert a.spots.ask("c", call) == a.host.ask(SendToSpot("c", call)) == expected
    assert client.nodes.ask("a", None, SendToSpot("c", call)) == expected
    assert Chat().say("plainly") == 1


def test_a_bad_call_is_refused_where_it_is_made():
    with pytest.raises(InvalidType, match=r"Chat\.say.*'text'"):
        Chat.say.bind()
    with pytest.raises(InvalidValue, match="the argument 'order'"):
        Chat.price.bind("no uuid")
    with pytest.raises(InvalidType, match="method"):
        remote(staticmethod(len))


@pytest.mark.parametrize("name", ["secret", "on_stop", "__init__", "history", "context"])
def test_a_message_reaches_no_other_method(node, name):
    a = node("a", [Chat])
    a.spots.start("c", Chat())
    with pytest.raises(InvalidValue, match=f"no @remote method {name!r}"):
        a.spots.ask("c", RemoteCall("Forged", name, "{}"))
    assert until(a.backlog.stats)[PARKED].depth == 1


def test_a_call_for_another_type_is_parked_and_holds_nothing_up(node):
    a = node("a", [Chat])
    with pytest.raises(InvalidValue, match="for a spot of the type 'Other'"):
        a.spots.ask("c", Other.ring.bind(), start=Chat())
    assert a.spots.ask("c", Chat.say.bind("on")) == 1


@each_kind_of_store
@pytest.mark.parametrize("call", [NewChat.shout.bind("bb"), NewChat.say.bind("B", times=2)])
def test_a_call_that_old_nodes_do_not_know_waits_for_a_newer_one(node, clock, call):
    a, _ = node("a", [Chat]), node("b", [Chat])
    a.spots.ask("c", Chat.say.bind("A"), start=Chat())
    a.spots.tell("c", call)
    asked = in_thread(a.spots.ask, "c", Chat.say.bind("C"))
    clock.advance(5)
    epoch = a.spots.get("c").epoch
    clock.advance(5)
    assert "waits for a node that can handle its next message" in a.spots.get("c").problem
    assert a.spots.get("c").epoch == epoch and not asked.done()
    node("new", [NewChat])
    clock.advance(2)
    assert asked.result(20) == 3
    assert a.spots.ask("c", Chat.texts.bind()) == ["A", "BB", "C"]


@all_stores
def test_a_message_id_counts_once_for_an_hour_through_moves_and_sleeps(node, clock, store):
    a, _ = node("a", [Chat], sleep_after=5), node("b", [Chat], sleep_after=5)

    def say(id):
        return a.spots.ask("c", Chat.say.bind(id), start=Chat(), message_id=id)

    for _ in range(3):
        a.spots.tell("c", Chat.say.bind("told"), start=Chat(), message_id="told")
    assert [say("one"), say("one"), say("told"), say("two")] == [2, 2, 1, 3]
    a.spots.move("c")
    assert say("one") == 2
    clock.advance(3590)
    assert [say("one"), say("two")] == [2, 3]
    assert a.spots.ask("other", Chat.say.bind("x"), start=Chat(), message_id="one") == 1
    clock.advance(3700)
    assert not any("answer" in each for each in leftovers(store))
    assert say("one") == 4


def test_a_repeat_gets_the_first_refusal_error_or_reading(node):
    a = node("a", [Chat])
    a.spots.start("c", Chat())
    for _ in range(2):
        assert a.spots.ask("c", Chat.texts.bind(), message_id="read") == []
        with pytest.raises(Refused) as refusal:
            a.spots.ask("c", Chat.say.bind("refuse"), message_id="r")
        with pytest.raises(KeyError, match="2"):
            a.spots.ask("c", Chat.say.bind("crash"), message_id="c")
        assert refusal.value.data == 1
    with pytest.raises(InvalidValue, match="must not be empty"):
        a.spots.tell("c", 1, message_id="")


@each_kind_of_store
def test_repeats_that_wait_behind_the_first_count_once(node):
    a = node("a", [Chat])
    a.spots.start("c", Chat())
    with Gate() as gate:
        a.host.tell(SendToSpot("c", gate))
        gate.wait()
        for number in range(600):
            a.spots.tell("c", Chat.say.bind("x"), message_id=str(number % 7))
    assert a.spots.ask("c", Chat.fill.bind(0)) == 7


@all_stores
def test_a_tasks_outcome_comes_back_typed_through_a_sleep_and_a_deploy(node, new_system, clock):
    with node("a", [Chat], sleep_after=5) as a:
        for text in ("hello", "fail"):
            a.spots.ask("c", Chat.prompt.bind(text), start=Chat())
        cancelled = a.spots.ask("c", Chat.prompt.bind("later", 1000))
        clock.advance(10)
        assert a.spots.get("c").asleep and a.task(cancelled).cancel()
    new_system().spawn(TaskWorker([complete]))
    b = node("b", [Chat])
    clock.advance(5)
    assert b.spots.ask("c", Chat.last.bind(9)) == [Turn("model", "HELLO")]
    failures = b.spots.ask("c", Chat.failures.bind())
    assert sorted(it.rpartition(" is ")[2] for it in failures) == ["cancelled", "dead: no answer"]
    b.backlog.retry("models")
    clock.advance(5)
    assert b.spots.ask("c", Chat.failures.bind()) == failures


def test_a_reply_goes_without_a_name_that_could_join_another_task(node):
    a = node("a", [Chat])
    a.spots.start("c", Chat())
    with pytest.raises(InvalidValue, match="without id and unique"):
        run_in(a, "c", lambda it: it.context.enqueue(complete.bind(""), reply="x", unique="u"))


@each_kind_of_store
def test_what_a_spot_starts_sends_or_enqueues_inherits_its_tenant(node, clock):
    def act(chat):
        context = chat.context
        context.send("child", Chat.say.bind("hi"), start=Chat())
        context.send("shared", Chat.say.bind("hi"))
        context.send("theirs", Chat.say.bind("leak"))
        context.send("theirs", Chat.say.bind("meant"), tenant="globex")
        context.publish("q", "k")
        context.enqueue(complete.bind("x"))
        context.set_timer("q", "soon", delay=10, payload=1)
        context.set_timer(complete.bind("y"), "daily", every=86400)
        return context.tenant

    a = node("a", [Chat])
    a.spawn(ShardScanner())
    for id, tenant in ("c", "acme"), ("shared", ""), ("theirs", "globex"):
        a.spots.start(id, Chat(), tenant=tenant)
    assert run_in(a, "c", act) == "acme"
    clock.advance(9)
    assert [timer.key for timer in a.timers.list(tenant="acme").timers] == ["soon", "daily"]
    clock.advance(1)
    assert [spot.id for spot in a.spots.list(tenant="acme")] == ["c", "child"]
    assert a.spots.ask("shared", Chat.texts.bind()) == ["hi"]
    assert a.spots.ask("theirs", Chat.texts.bind()) == ["meant"]
    for queue, count in ("q", 2), ("models", 1), (PARKED, 1):
        assert a.backlog.tenants(queue) == {"acme": count}


@all_stores
def test_a_call_that_names_another_tenant_is_refused(node):
    a, tenant = node("a", [Chat, Other]), "a\tc{m}e"
    a.spots.ask("c", Chat.say.bind("ours"), start=Chat(), tenant=tenant)
    for other in ("globex", ""):
        for send in (a.spots.ask, a.spots.tell):
            with pytest.raises(Refused, match="another tenant"):
                send("c", Chat.say.bind("theirs"), start=Chat(), tenant=other)
    with pytest.raises(Refused, match="another tenant"):
        a.spots.start("c", Chat(), tenant="globex", if_exists="keep")
    assert a.spots.ask("c", Chat.texts.bind()) == ["ours"]
    a.spots.start_many({f"o{n}": Other() for n in range(5)}, tenant=tenant)
    a.spots.start("plain", Other())

    def ids(**filters):
        return [spot.id for spot in a.spots.list(**filters)]

    assert ids(tenant=tenant, type=Other, limit=2, after="o0") == ["o1", "o2"]
    assert (ids(type="Chat"), ids(tenant=""), ids(tenant="nobody")) == (["c"], ["plain"], [])
    assert a.spots.get("c").tenant == tenant


@all_stores
def test_a_task_broadcasts_in_order_and_stores_no_mail(node, new_system, store, clock):
    @task
    def stream():
        for number in range(500):
            worker.spots.broadcast("c", number)

    a, worker = node("a", [Chat]), new_system()
    a.spots.start("c", Chat())
    worker.spawn(TaskWorker([stream]))
    clock.advance(2)
    with new_system().spots.watch("c") as watch:
        worker.enqueue(stream.bind())
        assert [next(watch) for _ in range(500)] == [*range(500)]
    assert not {"spot_mail", "letters"} & {*leftovers(store)}


@attrs.frozen
class Add:
    amount: Decimal


@attrs.define
class Till(Actor):
    total: Decimal = attrs.field(default=Decimal(0), init=False)

    def on_receive(self, message):
        self.total += message.amount
        return Add(self.total)

    @remote
    async def turns(self, count: int) -> list[Turn]:
        return [Turn("till", str(self.total))] * count

    def empty(self):
        self.total = Decimal(0)


@each_kind_of_store
def test_another_process_asks_an_actor_anything(new_system):
    a, client = new_system(node="a"), new_system()
    for each in (a, client):
        each.nodes.register(Add)
    till = a.spawn(Till(), name="till")
    until(a.nodes.list)
    assert client.nodes.ask("a", "till", Add(Decimal(2))) == Add(Decimal(2))
    expected = [Turn("till", "2")]
    assert client.nodes.ask("a", "till", Till.turns.bind(1)) == expected
    assert till.ask(Till.turns.bind(1)) == expected
    with pytest.raises(TickwrightError, match="no @remote method 'empty'"):
        client.nodes.ask("a", "till", RemoteCall("", "empty", "{}"))
    assert client.nodes.ask("a", "till", GetStats()).restarts == 0


@each_kind_of_store
def test_another_process_relocates_a_spot_by_hand(new_system):
    a, b, client, lost = new_system(node="a"), new_system(node="b"), new_system(), []
    source, target = (each.spawn(SpotHost([Chat]), name="spots") for each in (a, b))
    until(lambda: len(a.nodes.list()) == len(b.nodes.list()) == 2)
    a.subscribe(lost.append, DeadLetter)
    source.ask(StartSpot("c", Chat()))
    source.ask(SendToSpot("c", Chat.fill.bind(3, 900_000)))
    state = client.nodes.ask("a", "spots", CaptureSpot("c"))
    source.tell(SendToSpot("c", Chat.say.bind("held")))
    client.nodes.ask("b", "spots", RestoreSpot(state))
    for held in client.nodes.ask("a", "spots", CommitRelocation("c")):
        client.nodes.ask("b", "spots", SendToSpot("c", held))
    assert target.ask(SendToSpot("c", Chat.texts.bind())) == ["0", "1", "2", "held"]

    source.ask(StartSpot("d", Chat()))
    client.nodes.ask("a", "spots", CaptureSpot("d"))
    source.tell(SendToSpot("d", len))
    with pytest.raises(RemoteError, match="can't cross nodes"):
        client.nodes.ask("a", "spots", CommitRelocation("d"))
    assert until(lambda: lost)[0].message == SendToSpot("d", len)
