"""What a durable spot has said is stored, and its mail and timers keep the order of time."""

import asyncio
import threading

import attrs
import pytest
from accounts import Account, run_in
from helpers import Gate, all_stores, each_kind_of_store, in_thread, slow_on_each_store, until
from servers import Postgres, Proxy, Redis

from tickwright.actors import ActorSystem, Spot, SpotHost, every
from tickwright.messages import (
    GetStats,
    Missed,
    Refused,
    RelocationError,
    SendToSpot,
    SpotLost,
    TaskFinished,
)


@attrs.define
class Offer(Spot):
    """It expires after a minute, unless it has been approved."""

    state: str = "open"
    refusals: int = 0

    @every(60)
    def expire(self, tick):
        self.state = "expired" if self.state == "open" else self.state

    def on_message(self, message):
        if message == "approve" and self.state == "open":
            self.state = "approved"
        if message == "haggle":
            self.refusals += 1
            raise Refused("no")
        return message(self) if callable(message) else [self.state, self.refusals]


@pytest.fixture
def proxy(own_redis):
    with Proxy(own_redis.port) as proxy:
        yield proxy


@pytest.fixture
def cut_off(proxy):
    def cut_off():
        proxy.fault = lambda request: "before"

    return cut_off


def checkpoints(node):
    return node.host.ask(GetStats()).details["checkpoints"]


@pytest.mark.parametrize("through_the_store", [True, False])
def test_an_answer_and_a_refusal_outlast_their_node(
    own_redis, proxy, cut_off, node, clock, through_the_store
):
    a = node("a", [Offer], store=proxy.url, checkpoint=3600)
    a.spots.start("o", Offer())
    b = node("b", [Offer], store=own_redis.url)
    ask = b.spots.ask if through_the_store else lambda *mail: a.host.ask(SendToSpot(*mail))
    assert ask("o", "approve") == ["approved", 0]
    with pytest.raises(Refused):
        ask("o", "haggle")
    cut_off()
    clock.jump(120)
    clock.advance(20)
    assert (b.spots.locate("o"), b.spots.ask("o", "state")) == ("b", ["approved", 1])
    a.stop(0)


def test_nothing_leaves_while_the_store_takes_no_checkpoint(own_redis, proxy, node, clock):
    a, b = node("a", [Account], store=proxy.url), node("b", [], store=own_redis.url)
    a.spots.start("x", Account())

    def speak(spot):
        spot.heard.append("word")
        spot.context.broadcast("sure")
        spot.context.broadcast("frame", tentative=True)
        return "answer"

    with b.spots.watch("x") as values:
        proxy.fault = lambda request: "before" if b"word" in request else None
        asked = in_thread(run_in, a, "x", speak)
        assert next(iter(values)) == "frame"
        clock.advance(1)
        assert not asked.done()
        proxy.fault = lambda request: None
        clock.advance(3)
        assert (asked.result(20), next(iter(values))) == ("answer", "sure")


@each_kind_of_store
def test_a_stop_in_the_next_long_turn_forgets_no_answer(node, clock):
    a = node("a", [Offer], checkpoint=3600)
    a.spots.start("o", Offer())
    with Gate() as gate:
        assert a.spots.ask("o", "approve") == ["approved", 0]
        a.host.tell(SendToSpot("o", gate))
        gate.wait()
        assert a.stop(0.2).abandoned
    clock.jump(120)
    b = node("b", [Offer])
    clock.advance(2)
    assert b.spots.ask("o", "state") == ["approved", 0]


@all_stores
def test_a_spot_that_has_not_changed_writes_nothing(node):
    a = node("a", [Offer], checkpoint=3600)
    a.spots.ask("o", "approve", start=Offer())
    before = checkpoints(a)
    for _ in range(5):
        assert a.spots.ask("o", "state") == a.host.ask(SendToSpot("o", "state")) == ["approved", 0]
    assert checkpoints(a) == before


def test_spots_that_answer_together_share_a_write(proxy, node):
    a, ids, writes = node("a", [Offer], store=proxy.url), list(map(str, range(50))), []
    for id in ids:
        a.spots.start(id, Offer())
    turns = threading.Semaphore(0)

    def approve(spot):
        spot.state = "approved"
        turns.release()

    with Gate() as gate:
        proxy.fault = lambda request: b"approved" in request and (writes.append(1) or gate())
        asks = [in_thread(run_in, a, id, approve) for id in ids]
        assert all(turns.acquire(timeout=20) for _ in ids)
    assert [ask.result(20) for ask in asks] == [None] * 50 and len(writes) < 10


@all_stores
def test_threads_that_post_together_each_get_their_own_outcome(node):
    a = node("a", [Account])
    a.spots.start("x", Account())

    def tell(number):
        for step in range(10):
            a.spots.tell("x", [number, step])
        with pytest.raises(LookupError):
            a.spots.tell("nobody", number)

    for telling in [in_thread(tell, number) for number in range(20)]:
        telling.result(30)
    heard = sorted(a.spots.ask("x", "heard"), key=lambda pair: pair[0])
    assert heard == [[number, step] for number in range(20) for step in range(10)]


@all_stores
def test_so_do_coroutines(node):
    a = node("a", [Account])
    a.spots.start("x", Account())

    async def tell_all():
        calls = (a.spots.tell.aio("x" if number % 2 else "nobody", number) for number in range(20))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [isinstance(end, LookupError) for end in asyncio.run(tell_all())] == [True, False] * 10
    assert a.spots.ask("x", "heard") == list(range(1, 20, 2))


@each_kind_of_store
def test_an_ask_fails_at_once_and_names_the_field_that_cannot_be_stored(node):
    a, b = node("a", [Offer]), node("b", [])
    a.spots.start("o", Offer())
    with b.spots.watch("o") as values:
        with pytest.raises(RelocationError, match=r"'refusals'.*4,300 digits"):
            run_in(a, "o", lambda o: [setattr(o, "refusals", 10**5000), o.context.broadcast(1)])
        with pytest.raises(RelocationError, match="'refusals'"):
            b.spots.ask("o", "state")
        assert isinstance(next(iter(values)), Missed)
    assert "'refusals'" in str(a.health().problems)
    run_in(a, "o", lambda spot: setattr(spot, "refusals", 0))
    assert (b.spots.ask("o", "state"), a.health().ok) == (["open", 0], True)


def test_an_answer_is_the_state_of_its_own_turn(node):
    a = node("a", [Account])
    a.spots.start("x", Account(heard=[1]))
    answer = a.host.ask(SendToSpot("x", "heard"))
    a.spots.ask("x", 2)
    assert answer == [1]


@each_kind_of_store
@pytest.mark.parametrize(("sent_after", "end"), [(59, "approved"), (61, "expired")])
@pytest.mark.parametrize("sleep_after", [None, 1])
def test_waiting_mail_and_overdue_timers_go_in_order_of_time(
    node, clock, sent_after, end, sleep_after
):
    a, client = node("a", [Offer], sleep_after=sleep_after), node("client", [])
    a.spots.start("o", Offer())
    clock.advance(5)
    a.stop()
    clock.jump(sent_after - 5)
    client.spots.tell("o", "approve")
    clock.jump(30)
    node("b", [Offer])
    clock.advance(2)
    assert client.spots.ask("o", "state") == [end, 0]


def test_so_they_do_once_a_lease_has_lapsed(own_redis, proxy, cut_off, node, clock):
    a, client = node("a", [Offer], store=proxy.url), node("client", [], store=own_redis.url)
    a.spots.start("o", Offer())
    cut_off()
    clock.advance(30)
    client.spots.tell("o", "approve")
    clock.advance(60)
    proxy.fault = lambda request: None
    clock.advance(10)
    assert client.spots.ask("o", "state") == ["approved", 0]


@attrs.define
class Chat(Spot):
    results: list = attrs.Factory(list)

    def on_message(self, message):
        if isinstance(message, TaskFinished):
            self.results.append(message.result or repr(message.error))
        return message(self) if callable(message) else self.results


@each_kind_of_store
def test_a_tasks_result_that_is_ready_at_a_move_is_delivered(node, clock):
    async def finish_in_the_grace():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "paid for"

    a = node("a", [Chat])
    a.spots.start("c", Chat())
    run_in(a, "c", lambda spot: spot.context.start_task(finish_in_the_grace()) and None)
    b = node("b", [Chat])
    clock.advance(0)
    assert (a.spots.move("c"), b.spots.ask("c", "results")) == ("b", ["paid for"])


def test_three_days_with_a_sleeping_spot_cost_next_to_no_calls(proxy, node, clock):
    a = node("a", [Account], store=proxy.url, sleep_after=1, lease=86400)
    a.spots.start("x", Account())
    clock.advance(5)
    calls = proxy.fail_nth(-1, None)
    clock.advance(3 * 86400)
    assert len(calls) < 500 and a.spots.ask("x", "heard") == []


@attrs.define
class Sink(Spot):
    count: int = 0

    def on_message(self, message):
        if message == "shout":
            return "x" * 1_000_000
        self.count += message != "count"
        return self.count


@slow_on_each_store
def test_big_mail_and_big_answers_go_in_steps(node):
    a, client = node("a", [Sink]), node("client", [])
    ids = list(map(str, range(40)))
    client.spots.start_many({id: Sink() for id in ids})
    a.stop()
    for id in ids:
        client.spots.tell(id, "x" * 1_000_000)
    shouts = [in_thread(client.spots.ask, id, "shout", timeout=60) for id in ids]
    b = node("b", [Sink])
    assert {len(shout.result(60)) for shout in shouts} == {1_000_000}
    assert [client.spots.ask(id, "count") for id in ids] == [1] * 40 and b.health().ok


def test_a_turn_that_sends_to_thousands_needs_few_calls(proxy, node, clock):
    a, ids = node("a", [Account], store=proxy.url), list(map(str, range(2000)))
    a.spots.start_many({id: Account() for id in [*ids, "sender"]})
    clock.advance(2)
    calls = proxy.fail_nth(-1, None)
    run_in(a, "sender", lambda spot: [spot.context.send(id, "news") for id in ids])
    clock.advance(0)
    assert sum(b"news" in call for call in calls) < 200
    assert [a.spots.ask(id, "heard") for id in ids[::400]] == [["news"]] * 5


def lagging_redis(stack, folder):
    primary = stack(Redis(folder, "--repl-diskless-sync-delay", 0))

    def fork():
        replica = stack(Redis(folder, "--replicaof", "127.0.0.1", primary.port))
        until(lambda: replica.client.info()["master_link_status"] == "up")
        replica.client.replicaof("NO", "ONE")
        return replica

    return primary, fork


def lagging_postgres(stack, folder):
    def fork():
        (standby := stack(Postgres(standby_of=primary))).promote()
        return standby

    primary = stack(Postgres())
    return primary, fork


@pytest.mark.parametrize("servers", [lagging_redis, lagging_postgres])
def test_after_a_failover_that_lost_letters_a_spot_skips_no_new_one(servers, tmp_path, stack):
    primary, fork = servers(stack, tmp_path)
    proxy = stack(Proxy(primary.port))
    url = primary.url.replace(str(primary.port), str(proxy.port))
    system, lost = stack(ActorSystem(url)), []
    system.subscribe(lost.append, SpotLost)
    system.spawn(SpotHost([Account], durable=True))
    system.spots.ask("x", "kept", start=Account())
    standby = fork()
    for _ in range(3):
        system.spots.ask("x", "lost")
    primary.kill()
    until(lambda: "SpotHost" in str(system.health().problems))
    with ActorSystem(standby.url) as client:
        for word in "abcd":
            client.spots.tell("x", word)
        proxy.point_at(standby.port)
        assert client.spots.ask("x", "heard") == ["kept", *"abcd"] and len(lost) == 1
    system.stop()
