"""Where one spot, tenant or field ends and the next begins."""

from typing import Any

import attrs
import pytest
from chats import Chat
from helpers import Gate, all_stores, each_kind_of_store, in_thread, until

from tickwright.actors import Log, Spot, remote
from tickwright.messages import SendToSpot, SpotNotFound


@attrs.define
class Notes(Spot):
    log: Log[str] = attrs.Factory(Log)
    given: dict[str, Any] = attrs.Factory(dict)

    @remote
    def keep(self, given: dict[str, Any]) -> dict[str, Any]:
        before, self.given = self.given, given
        return before


@all_stores
def test_a_successor_has_its_own_tenant_and_no_answer_of_its_predecessor(node, clock):
    a, gate = node("a", [Chat]), Gate()
    a.spots.ask("x", Chat.say.bind("old"), start=Chat(), tenant="globex", message_id="1")
    a.spots.start("sender", Chat(), tenant="acme")
    a.host.tell(SendToSpot("x", lambda chat: gate(None) or chat.context.stop()))
    gate.wait()
    secret = Chat.say.bind("secret")
    a.host.ask(SendToSpot("sender", lambda it: it.context.send("x", secret, start=Chat())))
    until(lambda: a._link.store.spots.look([("x", 0)])[0].letters)
    gate.open()
    clock.advance(1)
    assert a.spots.get("x").tenant == "acme" and a.spots.list(tenant="globex") == []
    assert a.spots.ask("x", Chat.say.bind("new"), message_id="1") == 2
    assert a.erase(tenant="acme")["spots"] == 2


@pytest.mark.parametrize("tag", ["$log", "$plain"])
def test_a_value_that_looks_like_a_log_stays_a_value(node, tag):
    a, given = node("a", [Notes]), {tag: {"name": "n2", "first": 2**63, "end": 3}}
    a.spots.ask("x", Notes.keep.bind(given), start=Notes())
    node("b", [Notes])
    a.spots.move("x", "b")
    assert a.spots.tails("x") == {"log": []}
    assert a.spots.ask("x", Notes.keep.bind({})) == given


@each_kind_of_store
def test_a_cancelled_task_answers_with_no_worker(node, clock):
    a = node("a", [Chat])
    a.spots.ask("x", Chat.prompt.bind("hi"), start=Chat())
    clock.advance(0)
    (waiting,) = a.backlog.find().tasks
    a.task(waiting.ref_id).cancel()
    assert "cancelled" in a.spots.ask("x", Chat.failures.bind())[0]


@all_stores
def test_an_outcome_that_another_has_taken_is_exported_and_erased(node, clock, store, tmp_path):
    a = node("a", [Chat])
    for tenant in ("acme", "globex"):
        a.spots.ask(tenant, Chat.prompt.bind("hi"), start=Chat(), tenant=tenant)
    clock.advance(0)
    inner = a._link.store
    for info in a.backlog.find().tasks:  # as by a node that dies before it delivers them
        inner.backlog.cancel(info.queue, f"{info.tenant}\t{info.key}", info.id, 1)
    for partition in range(inner.partitions):
        inner.journals.take_outcomes(partition)
    a.erase(tenant="acme")
    left = (it for n in range(inner.partitions) for it in inner.journals.all_outcomes(n))
    assert [it.key.partition("\t")[0] for step in left for it in step.values()] == ["globex"]
    a.transfer.export(tmp_path / "dump")
    assert "cancelled" in a.spots.ask("globex", Chat.failures.bind())[0]


@each_kind_of_store
def test_erasure_answers_a_waiting_ask_and_takes_mail_that_was_parked_for_them(node, clock):
    a = node("a", [Chat])
    a.spots.start("router", Chat())
    a.host.ask(SendToSpot("router", lambda it: it.context.send("nobody", "hi", tenant="acme")))
    a.spots.start("parked", Notes(), tenant="acme")
    clock.advance(1)
    asking = in_thread(a.spots.ask, "parked", "hello?", timeout=None)
    until(lambda: a._link.store.spots.look([("parked", 0)])[0].letters)
    assert a.erase(tenant="acme")["tasks"] == 1
    with pytest.raises(SpotNotFound, match="erased"):
        asking.result(10)
