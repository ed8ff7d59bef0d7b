import asyncio
import itertools
import socket

import attrs
import pytest
from helpers import (
    Gate,
    Probe,
    advance_until_done,
    all_stores,
    each_kind_of_store,
    in_thread,
    until,
)
from rooms import Bid, Room
from servers import Proxy

from tickwright.actors import Actor, ActorSystem, ManualClock, Spot, SpotHost, every
from tickwright.messages import (
    AbortRelocation,
    ActorNotFound,
    CaptureSpot,
    CheckpointFailed,
    CommitRelocation,
    DeadLetter,
    Deadlock,
    DrainNode,
    DrainReport,
    GetStats,
    NodeNameTaken,
    NodeNotFound,
    Pause,
    Refused,
    RelayReport,
    RelocateSpot,
    RelocationError,
    RemoteError,
    RestoreSpot,
    SendToSpot,
    Shutdown,
    SpotExists,
    SpotLost,
    SpotNotFound,
    SpotParked,
    StartSpot,
    StopSpot,
    Tick,
    TimersRedefined,
)


def ticks(log, id="r"):
    return [(node, *what) for node, spot, what in log if spot == id and type(what) is tuple]


def homes(system):
    nodes = [spot.node for spot in system.spots.list()]
    return {node: nodes.count(node) for node in nodes}


@all_stores
def test_a_move_keeps_state_phase_and_mail(node, new_system, clock, log):
    a, b, client = node("a"), node("b"), new_system()
    a.host.ask(StartSpot("r", Room()))
    clock.advance(2.5)
    for number in range(600):
        client.spots.tell("r", number)
        if number == 300:
            assert a.host.ask(RelocateSpot("r", to="b")) == "b"
    clock.advance(1)
    assert client.spots.locate("r") == "b"
    assert b.host.ask(SendToSpot("r", lambda room: room.context.epoch)) == 2
    assert client.spots.ask("r", "state") == (3, list(range(600)))
    assert ticks(log) == [("a", 1, 1), ("a", 2, 2), ("b", 3, 3)]
    assert client.spots.move("r") == "a"
    with pytest.raises(SpotNotFound):
        b.host.ask(SendToSpot("r", "state"))


@all_stores
def test_start_ask_and_stop_from_any_process(node, new_system, log):
    a, b, spots = node("a"), node("b"), new_system().spots
    with pytest.raises(SpotNotFound):
        spots.tell("r", 1)
    assert spots.ask("r", "state", start=Room(score=5)) == (5, [])
    assert spots.start("r", Room(), if_exists="keep") is False
    for again in (
        lambda: spots.start("r", Room()),
        lambda: a.host.ask(StartSpot("r", Room())),
        lambda: b.host.ask(StartSpot("r", Room())),
    ):
        with pytest.raises(SpotExists):
            again()
    assert spots.start("{odd}\0\tid", Room())
    assert homes(a) == {"a": 1, "b": 1}
    first = spots.list(limit=1)
    assert [spot.id for spot in first + spots.list(after=first[0].id)] == ["r", "{odd}\0\tid"]
    spots.stop("r")
    assert (spots.locate("r"), log[-1][1:]) == (None, ("r", "stop"))
    with pytest.raises(Refused, match="negative"):
        spots.start("r", Room(score=-1))
    a.host.ask(StartSpot("r", Room()))
    assert spots.list()[0].epoch > first[0].epoch
    a.host.ask(StopSpot("r"))
    assert asyncio.run(spots.locate.aio("r")) is None


@each_kind_of_store
def test_of_many_starts_at_once_one_wins(node, log):
    nodes = [node(name) for name in "abc"]
    starts = [in_thread(system.host.ask, StartSpot("r", Room())) for system in nodes]
    starts += [in_thread(system.spots.start, "r", Room()) for system in nodes]
    errors = [type(start.exception(20)) for start in starts]
    assert (errors.count(SpotExists), [entry[2] for entry in log]) == (5, ["start"])


@each_kind_of_store
def test_messages_and_errors_cross_nodes(node, new_system, clock):
    a, spots = node("a"), new_system().spots
    spots.register(Bid)
    spots.start("r", Room())
    assert spots.ask("r", {"bids": [Bid(3)]}) == {"bids": [Bid(3)]}
    with pytest.raises(Refused) as refusal:
        spots.ask("r", "refuse")
    assert (refusal.value.reason, refusal.value.data) == ("no", Bid(1))
    with pytest.raises(RemoteError, match="KeyError: 'oops'"):
        spots.ask("r", "crash")
    with pytest.raises(Deadlock):
        a.spots.ask("r", "ask myself")
    stranger = attrs.make_class("Stranger", [])
    with pytest.raises(TypeError, match="messages="):
        spots.tell("r", stranger())
    spots.register(stranger)
    with pytest.raises(ValueError, match="Stranger"):
        spots.ask("r", stranger())
    clock.advance(0)
    assert "Stranger" in a.backlog.claim("tickwright.parked-mail", "r")[0].payload


@each_kind_of_store
def test_a_target_that_cannot_take_it(node, clock, log):
    other = attrs.make_class("Room", {"score": attrs.field(type=str)}, (Spot,))
    a, _, _ = node("a"), node("b", [other]), node("c", [])
    a.host.ask(StartSpot("r", Room()))
    for to, why in [("b", "refused it: field 'score'"), ("c", "no type Room"), ("d", "not alive")]:
        with pytest.raises(RelocationError, match=why):
            a.host.ask(RelocateSpot("r", to=to))
        clock.advance(1)
    assert ticks(log) == [("a", 1, 1), ("a", 2, 2), ("a", 3, 3)]


@each_kind_of_store
def test_a_move_takes_the_new_codes_declarations(system, node, clock, log, events):
    @attrs.define
    class Newer(Room):
        spot_type = "Room"
        level: int = 7

        @every(2)
        def step(self, tick):
            self.note((tick.delivery_index, self.level))

    old = node("old")
    system.spawn(SpotHost([Newer], durable=True, resources=log))
    old.host.ask(StartSpot("r", Room()))
    clock.advance(1)
    old.host.ask(RelocateSpot("r"))
    clock.advance(2)
    assert ticks(log) == [("old", 1, 1), ("a", 2, 7)]
    assert "period_ms" in events(TimersRedefined)[0].changes[0]


def test_own_mail_goes_before_the_move_or_follows_it(node):
    a, b = node("a"), node("b")
    a.host.ask(StartSpot("r", Room()))
    with Gate() as gate:
        a.host.tell(SendToSpot("r", gate))
        gate.wait()
        a.host.tell(SendToSpot("r", lambda room: room.heard.append("before")))
        a.host.tell(RelocateSpot("r", to="b"))
        a.host.tell(SendToSpot("r", "meanwhile"))
        until(lambda: a.host.ask(GetStats()).handled == 5)
    until(lambda: b.spots.locate("r") == "b")
    until(lambda: b.spots.ask("r", "state") == (0, ["before", "meanwhile"]))


def test_by_hand_a_durable_spot_gets_no_second_owner(node, new_system, clock, log):
    a, b, plain = node("a"), node("b"), new_system().spawn(SpotHost([Room], resources=log))
    a.host.ask(StartSpot("r", Room()))
    state = a.host.ask(CaptureSpot("r"))
    for host, command in [
        (b.host, RestoreSpot(state)),
        (plain, RestoreSpot(state)),
        (a.host, CommitRelocation("r")),
    ]:
        with pytest.raises(RelocationError, match="durable"):
            host.ask(command)
    a.host.ask(AbortRelocation("r"))
    plain.ask(StartSpot("s", Room()))
    b.host.ask(RestoreSpot(plain.ask(CaptureSpot("s"))))  # the way in, for one that wasn't durable
    clock.advance(1)
    assert (ticks(log), ticks(log, "s")) == ([("a", 1, 1)], [("b", 1, 1)])


@all_stores
def test_drain_levels_the_load_and_a_last_stop_releases(node, clock, log):
    a, b, c = node("a"), node("b"), node("c")
    for number in range(30):
        (a if number < 20 else b).host.ask(StartSpot(str(number), Room()))
    assert a.host.ask(DrainNode()) == DrainReport(moved=20, remaining=0)
    assert homes(a) == {"b": 15, "c": 15}
    with pytest.raises(RelocationError, match="draining"):
        a.host.ask(StartSpot("new", Room()))
    assert b.stop().abandoned == ()
    clock.advance(1.5)
    c.spots.tell("7", "last words")
    assert c.stop().abandoned == ()
    clock.advance(1)
    assert homes(a) == {None: 30}
    d = node("d")
    clock.advance(0.5)
    assert d.spots.ask("7", "state") == (3, ["last words"])
    assert ticks(log, "7") == [("c", 1, 1), ("d", 2, 2.5), ("d", 3, 3)]
    assert [what for _, _, what in log if type(what) is str] == ["start"] * 30


@all_stores
def test_a_checkpoint_that_will_not_decode_is_parked_intact(system, node, clock, events):
    first = node("first")
    first.spots.start("r", Room(score=4))
    first.stop()
    assert "type Room" in system.spots.list()[0].problem
    other = attrs.make_class("Room", {"score": attrs.field(type=str)}, (Spot,))
    system.spawn(SpotHost([other], durable=True))
    clock.advance(5)
    assert len(events(SpotParked)) == 1
    (parked,) = system.spots.list()
    assert parked.node is None and "field 'score'" in parked.problem
    system.spots.tell("r", "waiting")
    assert node("b").spots.ask("r", "state")[1] == ["waiting"]


def test_a_field_that_cannot_be_saved_is_reported(system, clock, events, log):
    host = system.spawn(SpotHost([Room], durable=True, resources=log))
    host.ask(StartSpot("r", Room()))
    with pytest.raises(RelocationError, match="'heard'"):
        host.ask(SendToSpot("r", lambda room: (room.heard.append(object()), room.context.save())))
    assert events(CheckpointFailed) and system.health().status == "degraded"
    host.ask(SendToSpot("r", lambda room: room.heard.clear()))
    host.ask(Tick())
    assert system.health().ok


@all_stores
def test_a_stall_past_the_lease_loses_nothing_if_nobody_took_over(node, clock, log):
    a, _ = node("a", checkpoint=3600), node("b")
    a.host.ask(StartSpot("r", Room()))
    clock.advance(1)
    clock.jump(60)
    clock.advance(1)
    assert ticks(log) == [("a", 1, 1), ("a", 2, 61), ("a", 3, 62)]


@pytest.fixture
def proxy(own_redis):
    with Proxy(own_redis.port) as proxy:
        yield proxy


def test_a_cut_off_node_stops_and_the_survivors_go_on(proxy, own_redis, node, clock, log):
    a, lost = node("a", store=proxy.url, checkpoint=3600), []
    a.subscribe(lost.append, SpotLost)
    for id in ["r", *"012345678"]:
        a.host.ask(StartSpot(id, Room()))
    b, _ = node("b", store=own_redis.url), node("c", store=own_redis.url)
    clock.advance(2.25)
    assert b.spots.ask("r", "save") == "save"
    b.spots.ask("r", "through the store")
    a.host.ask(SendToSpot("r", "in the process"))
    a.host.tell(SendToSpot("r", "never confirmed"))
    clock.advance(0)
    proxy.fault = lambda request: "before"
    clock.advance(9)
    assert a.health().status == "degraded"
    assert homes(b) == {"b": 5, "c": 5}
    heir = b.spots.locate("r")
    assert ticks(log)[7:] == [("a", 8, 8), (heir, 3, 10), (heir, 4, 11)]
    assert b.spots.ask("r", "state") == (4, ["save", "through the store", "in the process"])
    proxy.fault = lambda request: None
    clock.advance(3)
    assert (len(lost), a.host.ask(Tick()).spots, a.health().ok) == (10, 0, True)
    assert {node for node, _, _ in ticks(log)[8:]} == {heir}


def test_a_name_is_waited_out_or_refused(proxy, own_redis, node, clock):
    (first := node("a", store=proxy.url)).host.ask(StartSpot("r", Room()))
    rival = in_thread(node, "a", store=own_redis.url)
    cut_off_at = advance_until_done(clock, rival, step=0.05)
    assert isinstance(rival.exception(), NodeNameTaken)
    proxy.fault = lambda request: "before"
    second = in_thread(node, "a", store=own_redis.url)
    assert (advance_until_done(clock, second, step=0.05) - cut_off_at).total_seconds() >= 7
    assert second.result().spots.ask("r", 1) == 1
    assert first.stop(0.1).abandoned == ("spot 'r': its turns since the last checkpoint",)


def test_a_dead_process_whose_last_renewal_lands_late_is_no_rival(proxy, own_redis, node, clock):
    node("a", store=proxy.url).host.ask(StartSpot("r", Room()))
    clock.advance(0)  # the renewals of its start are over
    beat, on_their_way, tries = b"\r\nbeat\r\n", [], []

    def cut_off_at_a_renewal(request):
        if beat in request or on_their_way:
            on_their_way.append(request)
            return "before"

    def land_it_between_two_tries(request):
        if beat in request and b"Room" in request:  # the host's, which names its types
            tries.append(request)
            if len(tries) == 2:
                with socket.create_connection(("127.0.0.1", own_redis.port)) as connection:
                    connection.sendall(on_their_way[0])
                    connection.recv(1000)

    proxy.fault = cut_off_at_a_renewal
    clock.advance(2.5)
    renewed_at = clock.now()
    with Proxy(own_redis.port) as its_proxy:
        its_proxy.fault = land_it_between_two_tries
        starting = in_thread(node, "a", store=its_proxy.url)
        until(lambda: tries)  # however long its start takes, it meets the old lease
        started_at = advance_until_done(clock, starting, step=0.05)
        assert starting.result().spots.ask("r", 1) == 1
        assert (started_at - renewed_at).total_seconds() >= 10  # the renewal was waited out too
        starting.result().stop()


def test_a_target_that_is_too_slow(proxy, own_redis, node, clock, log):
    a, _ = node("a", store=own_redis.url), node("b", store=proxy.url)
    a.host.ask(StartSpot("r", Room()))
    clock.advance(0)
    proxy.fault = lambda request: "before"
    moving = in_thread(a.host.ask, RelocateSpot("r", to="b", timeout=2.5))
    until(lambda: a.host.ask(Tick()).captured)
    clock.advance(3)
    assert "did not take it in time" in str(moving.exception(10))
    proxy.fault = lambda request: None
    clock.advance(1)
    assert ticks(log) == [("a", 1, 2.5), ("a", 2, 3), ("a", 3, 4)]


def test_checkpoints_make_way_for_moves_but_not_for_ever(node, clock):
    a, b = node("a"), node("b")
    ids = [str(number) for number in range(500)]
    for id in [*ids, "stays"]:
        a.host.ask(StartSpot(id, Room()))
    saved = []
    for source, target in [(a, "b"), (b, "a")] * 3:
        for id in ids:
            source.host.tell(RelocateSpot(id, to=target))
        clock.advance(0)
        before = a.host.ask(GetStats()).details["checkpoints"]
        clock.advance(1)
        saved.append(a.host.ask(GetStats()).details["checkpoints"] > before)
    assert saved == [False, False, False, False, True, False]
    clock.advance(1)
    assert a.host.ask(GetStats()).details["checkpoints"] > before + 500


def test_moves_do_not_put_off_a_rare_checkpoint_by_its_whole_period(node, clock):
    a, b = node("a"), node("b", checkpoint=6)
    for number in range(500):
        a.host.ask(StartSpot(str(number), Room()))
    a.host.ask(DrainNode())
    clock.advance(7)
    assert b.host.ask(GetStats()).details["checkpoints"] == 500


def refuse_changes(proxy, but=0):
    """Returns the list of those that it has seen."""
    seen = []

    def fault(request):
        if b"\r\nchange\r\n" in request:
            seen.append(request)
            return "before" if len(seen) > but else None

    proxy.fault = fault
    return seen


def test_a_drain_does_not_blame_the_target_for_a_slow_source(proxy, own_redis, node, clock):
    a, _ = node("a", store=proxy.url), node("b", store=own_redis.url)
    a.host.ask(StartSpot("r", Room()))
    clock.advance(0)
    offers = refuse_changes(proxy)
    draining = in_thread(a.host.ask, DrainNode())
    until(lambda: offers)
    clock.advance(6)
    proxy.fault = lambda request: None
    advance_until_done(clock, draining, step=0.1)
    assert draining.result() == DrainReport(moved=1, remaining=0)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_drain_waits_for_a_target_while_it_takes_spots(proxy, own_redis, node, clock, recovers):
    a, _ = node("a", store=own_redis.url), node("b", store=proxy.url)
    for number in range(600):  # more than go in one write
        a.host.tell(StartSpot(str(number), Room()))
    a.host.ask(SendToSpot("599", "state"))
    clock.advance(0)
    refuse_changes(proxy)
    draining = in_thread(a.host.ask, DrainNode())
    until(lambda: a.host.ask(Tick()).captured == 600)
    clock.advance(2)
    refuse_changes(proxy, but=1)
    until(lambda: clock.advance(0.1) or "b" in homes(a))
    clock.advance(3)
    if recovers:
        proxy.fault = lambda request: None
    advance_until_done(clock, draining, step=0.1)
    assert draining.result() == (DrainReport(600, 0) if recovers else DrainReport(500, 100))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("side", ["a", "b"])
def test_each_store_call_of_a_move_fails_in_turn(proxy, own_redis, node, clock, log, side, when):
    a, b = (node(name, store=proxy.url if name == side else own_redis.url) for name in "ab")
    for failing in range(100):
        id = str(failing)
        a.host.ask(StartSpot(id, Room()))
        clock.advance(1)
        calls = proxy.fail_nth(failing, when)
        moving = in_thread(a.host.ask, RelocateSpot(id, to="b"))
        advance_until_done(clock, moving, step=0.01)
        proxy.fault = lambda request: None
        clock.advance(3)
        owner = "a" if moving.exception() else "b"
        runs = [in_thread(n.host.ask, SendToSpot(id, "state")).exception() is None for n in (a, b)]
        assert (a.spots.locate(id), runs) == (owner, [owner == "a", owner == "b"])
        seen = ticks(log, id)
        assert [index for _, index, _ in seen] == list(range(1, len(seen) + 1))
        assert seen[-1][0] == owner
        a.spots.stop(id)
        if len(calls) <= failing:
            break
    assert 3 <= failing < 99


@pytest.mark.parametrize("failing", range(2))
def test_mail_to_a_stopping_spot_outlives_a_lost_reply(
    proxy, own_redis, node, new_system, clock, failing
):
    a, spots, dead = node("a", store=proxy.url), new_system(own_redis.url).spots, []
    a.subscribe(dead.append, DeadLetter)
    a.host.ask(StartSpot("r", Room()))
    with Gate() as gate:
        a.host.tell(SendToSpot("r", lambda room: room.context.stop() or gate()))
        gate.wait()
        spots.tell("r", "too late")
        spots.tell("r", "one", start=Room())
        writes = itertools.count()
        proxy.fault = lambda sent: b"change" in sent and next(writes) == failing and "after"
    clock.advance(5)
    assert a.host.ask(SendToSpot("r", "state"))[1] == ["one"]
    assert [letter.message for letter in dead] == [SendToSpot("r", "too late")]


@all_stores
def test_control_and_the_list_of_nodes(node, new_system, clock):
    a, plain, client = node("a"), new_system(node="plain"), new_system()
    a.host.ask(StartSpot("r", Room()))
    plain.spawn(Probe(), name="probe")
    plain.timers.get("q", "k")
    clock.advance(3)
    first, second = client.nodes.list()
    assert (first.name, first.spots, first.spot_types, first.health.ok) == ("a", 1, ("Room",), True)
    assert (first.actors["spots"].details["spots"], list(second.actors)) == (1, ["probe"])
    assert client.nodes.ask("plain", "probe", Tick()) == 1
    client.nodes.ask("plain", "probe", Pause())
    assert client.nodes.ask("plain", "probe", GetStats()).paused
    assert client.nodes.ask("a", None, DrainNode()) == DrainReport(moved=0, remaining=1)
    assert client.nodes.ask("plain", "probe", Shutdown()).abandoned == ()
    with pytest.raises(ActorNotFound):
        client.nodes.ask("plain", "probe", Tick())
    plain.stop()
    with pytest.raises(NodeNotFound):
        client.nodes.ask("plain", "probe", Tick())


def test_the_report_of_any_concern_crosses_nodes(new_system, clock):
    class Reporting(Actor):
        def on_receive(self, message):
            return RelayReport(1, 0, more=False)

    far, client = new_system(node="far"), new_system()
    far.spawn(Reporting(), name="relay")
    far.timers.get("q", "k")
    clock.advance(0)
    assert client.nodes.ask("far", "relay", Tick()) == RelayReport(1, 0, more=False)


def test_a_store_clock_that_is_set_back_revives_no_lease(store):
    """Each node has a clock of its own, which is also the store's as that node sees it."""
    epochs, stalled, running = [], ManualClock(), ManualClock()

    @attrs.define
    class Beating(Spot):
        @every(0.1)
        def beat(self, tick):
            epochs.append(self.context.epoch)

    with (
        ActorSystem(store, node="a", clock=stalled) as a,
        ActorSystem(store, node="b", clock=running) as b,
    ):
        host = a.spawn(SpotHost([Beating], durable=True, lease=2, checkpoint=60))
        host.ask(StartSpot("s", Beating()))
        b.spawn(SpotHost([Beating], durable=True, lease=60))  # each renewal would clear a's away
        running.advance(5)
        assert set(epochs) == {2}
        stalled.jump(5)
        stalled.step_wall(-4.5)
        stalled.advance(1)
        assert set(epochs) == {2}
        a.stop(timeout=0)
