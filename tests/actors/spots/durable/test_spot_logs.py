"""`Log`. Crashes at every step are the simulation's to try."""

import json
import random

import attrs
import pytest
from chats import Chat, Turn
from helpers import all_stores, each_kind_of_store
from inside import leftovers

from tickwright.actors import Log, Spot, SpotHost, remote
from tickwright.messages import (
    AbortRelocation,
    CaptureSpot,
    Deadlock,
    InvalidValue,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotState,
    StartSpot,
    Tick,
)


def numbers(*span):
    return [*map(str, range(*span))]


def run_in(node, id, function):
    return node.host.ask(SendToSpot(id, function))


def exported_items(system, path):
    system.transfer.export(path)
    lines = map(json.loads, path.read_text().splitlines())
    return [json.loads(it)["text"] for line in lines for it in line.get("items", ())]


@all_stores
def test_a_log_is_whole_after_a_move_a_sleep_and_a_deploy(node, clock):
    a, b = node("a", [Chat], sleep_after=5), node("b", [Chat], sleep_after=5)
    assert a.spots.ask("c", Chat.fill.bind(2500), start=Chat()) == 2500
    assert len(json.dumps(a.spots.checkpoint("c").fields)) < 200
    a.spots.move("c")
    assert a.spots.ask("c", Chat.say.bind("moved")) == 2501
    clock.advance(10)
    assert a.spots.get("c").asleep
    assert a.spots.tails("c", 1) == {"history": [{"role": "user", "text": "moved"}]}
    assert a.spots.ask("c", Chat.last.bind(2)) == [Turn("user", "2499"), Turn("user", "moved")]
    a.stop(), b.stop()
    assert node("c", [Chat]).spots.ask("c", Chat.texts.bind()) == [*numbers(2500), "moved"]


@each_kind_of_store
def test_a_log_reads_like_a_list_through_appends_trims_and_moves(node):
    a, _ = node("a", [Chat]), node("b", [Chat])
    chance, model = random.Random(1), []
    a.spots.start("c", Chat())
    for _ in range(60):
        match chance.choice(["fill", "fill", "trim", "move"]):
            case "fill":
                count = chance.choice([0, 1, 70, 300])
                model += numbers(len(model), len(model) + count)
                a.spots.tell("c", Chat.fill.bind(count))
            case "trim":
                del model[: (count := chance.choice([0, 1, 150, 10**6]))]
                a.spots.tell("c", Chat.trim.bind(count))
            case "move":
                a.spots.move("c")
        start, stop = chance.randint(-400, 400), chance.choice([None, chance.randint(-400, 400)])
        assert a.spots.ask("c", Chat.texts.bind(start, stop)) == model[start:stop]


@all_stores
def test_what_is_trimmed_replaced_or_stopped_leaves_the_store(node, clock, store, tmp_path):
    a = node("a", [Chat])
    a.spots.ask("c", Chat.fill.bind(3000), start=Chat())
    a.spots.ask("c", Chat.trim.bind(2998))
    assert exported_items(a, tmp_path / "dump") == ["2998", "2999"]
    run_in(a, "c", lambda it: setattr(it, "history", Log([Turn("user", "anew")])))
    assert exported_items(a, tmp_path / "dump") == ["anew"]
    a.spots.ask("c", Chat.fill.bind(3000), message_id="once")
    a.spots.stop("c")
    clock.advance(31)
    assert leftovers(store) == []
    assert a.spots.ask("c", Chat.texts.bind(), start=Chat()) == []


@each_kind_of_store
def test_a_turn_may_append_more_than_one_write_takes(node):
    a, _ = node("a", [Chat]), node("b", [Chat])
    a.spots.ask("c", Chat.fill.bind(12, 900_000), start=Chat(Log([Turn("user", "first")])))
    a.spots.move("c")
    assert a.spots.ask("c", Chat.texts.bind()) == ["first", *numbers(1, 13)]


@all_stores
def test_a_log_and_stored_answers_travel_in_an_export(node, new_system, new_store, tmp_path):
    a, path = node("a", [Chat]), tmp_path / "dump"
    a.spots.ask("c", Chat.fill.bind(2500), start=Chat(), tenant="acme")
    a.spots.ask("c", Chat.trim.bind(100), message_id="trim")
    a.transfer.export(path)
    between = new_system(new_store())
    assert between.transfer.load(path)["spot"] == 1
    between.transfer.export(path)
    b = node("b", [Chat], store=new_store())
    b.transfer.load(path)
    b.host.ask(Tick())
    assert b.spots.ask("c", Chat.trim.bind(100), message_id="trim", tenant="acme") == 2400
    b.spots.ask("c", Chat.say.bind("new"))
    assert set(b.transfer.load(path)) == {f"{it} that exists" for it in ("log", "answer", "spot")}
    assert b.spots.ask("c", Chat.texts.bind()) == [*numbers(100, 2500), "new"]


def test_a_log_travels_in_a_capture(node, new_system):
    a = node("a", [Chat])
    a.spots.ask("c", Chat.fill.bind(300), start=Chat())
    a.spots.ask("c", Chat.trim.bind(10))
    state = attrs.evolve(a.host.ask(CaptureSpot("c")), epoch=0)
    a.host.ask(AbortRelocation("c"))
    for _ in range(2):
        plain = new_system().spawn(SpotHost([Chat]))
        plain.ask(RestoreSpot(SpotState.from_json(state.to_json())))
        assert plain.ask(SendToSpot("c", Chat.texts.bind())) == numbers(10, 300)
        state = plain.ask(CaptureSpot("c"))


def test_an_item_that_cannot_be_stored_is_refused_at_once(node):
    a = node("a", [Chat])
    a.spots.start("c", Chat())
    for item, why in (Turn("user", object()), "no JSON form"), (Turn("", "x" * 2**21), "1 MiB"):
        with pytest.raises(InvalidValue, match=why):
            run_in(a, "c", lambda it, item=item: it.history.append(item))
    assert a.spots.ask("c", Chat.say.bind("fine")) == 1


def test_a_coroutine_must_await_its_reads(node):
    async def blocking(chat):
        return chat.history.tail(1)

    a = node("a", [Chat])
    a.spots.start("c", Chat())
    with pytest.raises(Deadlock, match=r"tail\.aio"):
        run_in(a, "c", blocking)


def test_a_list_becomes_a_log_and_older_code_keeps_one(node):
    @attrs.define
    class WithList(Spot):
        spot_type = "Chat"
        history: list[Turn] = attrs.Factory(list)

    @attrs.define
    class Without(Spot):
        spot_type = "Chat"
        count: int = 0

        @remote
        def add(self) -> None:
            self.count += 1

    with node("a", [WithList]) as a:
        a.spots.start("c", WithList([Turn("user", "old")]))
    with node("b", [Chat]) as b:
        b.spots.ask("c", Chat.say.bind("new"))
    with node("c", [Without]) as c:
        c.spots.ask("c", Without.add.bind())
    assert node("d", [Chat]).spots.ask("c", Chat.texts.bind()) == ["old", "new"]


def test_a_log_is_one_field_of_one_spot(node):
    @attrs.define
    class Nested(Spot):
        logs: dict[str, Log[int]] = attrs.Factory(dict)

    a, shared = node("a", [Chat, Nested]), Log()
    with pytest.raises(RelocationError, match="a field by itself"):
        a.spots.start("nested", Nested())
    a.host.ask(StartSpot("first", Chat(shared)))
    with pytest.raises(RelocationError, match="belongs to another spot"):
        a.host.ask(StartSpot("second", Chat(shared)))
