import pytest
from helpers import all_stores
from inside import damage, leftovers

from tickwright.messages import ClaimLost, Entry, QueueStats

pytestmark = all_stores


@pytest.fixture
def backlog(system):
    return system.backlog


def publish(backlog, key, *payloads, **options):
    return backlog.publish_many(Entry("q", key, payload, **options) for payload in payloads)


def payloads(tasks):
    return [task.payload for task in tasks]


def drain(backlog):
    order = []
    while batch := backlog.claim("q"):
        order.append(batch.key)
        backlog.ack(batch)
    return order


def test_a_batch_is_closed_and_its_key_is_held(backlog, store, clock):
    id = backlog.publish("q", "k", 1, kind="upsert", seq=-3)
    publish(backlog, "k", 2, 3)
    batch = backlog.claim("q", limit=2)
    assert (batch.queue, batch.key, batch.attempt, payloads(batch)) == ("q", "k", 1, [1, 2])
    first = batch[0]
    assert (first.id, first.kind, first.seq, first.set_at) == (id, "upsert", -3, clock.now())
    publish(backlog, "k", 4)
    assert backlog.claim("q") is backlog.claim("q", "k") is backlog.claim("other") is None
    assert backlog.stats() == {"q": QueueStats(depth=4, leased_keys=1, dead=0, oldest_age=0)}
    assert backlog.ack(batch, [batch[1]]) == backlog.ack(batch, [batch[1]]) == 3
    assert backlog.ack(batch) == 2
    following = backlog.claim("q", "k")
    assert (payloads(following), following.attempt) == ([3, 4], 1)
    assert following.fence > batch.fence
    assert backlog.ack(following) == 0
    assert leftovers(store) == []


def test_priority_then_the_longest_waiting(backlog, clock):
    for key, priority in [("a", 0), ("b", -1), ("c", 5), ("d", 0), ("e", 5), ("f", 0), ("f", 9)]:
        publish(backlog, key, None, priority=priority)
        clock.jump(1)
    assert backlog.stats()["q"].oldest_age == pytest.approx(7)
    assert drain(backlog) == list("fceadb")


def test_a_busy_key_takes_turns_and_loses_a_spent_priority(backlog, clock):
    publish(backlog, "busy", 1, priority=9)
    publish(backlog, "busy", 2)
    publish(backlog, "other", 3)
    clock.jump(1)
    backlog.ack(backlog.claim("q", limit=1))
    assert drain(backlog) == ["other", "busy"]


def test_an_expired_lease_is_recovered_first_and_fences_its_holder(backlog, clock):
    publish(backlog, "k", 1, 2)
    stale = backlog.claim("q", lease=10)
    publish(backlog, "k", 3, 4)
    clock.jump(11)
    backlog.touch(stale)  # nobody has taken over yet
    clock.jump(9)
    assert backlog.claim("q") is None
    publish(backlog, "urgent", None, priority=100)
    clock.jump(1)
    fresh = backlog.claim("q")
    assert (payloads(fresh), fresh.attempt, fresh[0].id) == ([1], 2, stale[0].id)
    for call in (backlog.touch, backlog.ack, backlog.fail):
        with pytest.raises(ClaimLost):
            call(stale)
    assert backlog.ack(fresh) == 3
    seen = []
    while batch := backlog.claim("q", "k"):
        seen.append((payloads(batch), batch.attempt))
        backlog.ack(batch)
    assert seen == [([2], 2), ([3, 4], 1)]


def test_dead_letters(backlog, clock, store):
    ids = publish(backlog, "k", "bad", "worse", "good", tenant="t")
    while backlog.stats()["q"].depth:
        batch = backlog.claim("q", attempts=1)
        backlog.ack(batch) if payloads(batch) == ["good"] else backlog.fail(batch, KeyError("x\n"))
        clock.jump(5)
    bad, worse = backlog.dead("q")
    assert (bad.id, bad.tenant, bad.key, bad.error) == (ids[0], "t", "k", r"KeyError: 'x\n'")
    assert backlog.dead("q", tenant="other") == []
    assert backlog.retry("q", worse) == backlog.discard("q", [bad.id]) == 1
    batch = backlog.claim("q")
    assert (batch[0].id, batch.attempt, backlog.ack(batch)) == (ids[1], 1, 0)
    assert leftovers(store) == []


def test_leases_that_keep_running_out_spend_the_attempts(system, backlog, clock):
    system.timers.set("q", "k", delay=0)
    system.timers.flush("q", "k")
    seen = []
    while batch := backlog.claim("q", lease=1):
        seen.append((batch.attempt, batch[0].id))
        clock.jump(1)
    (dead,) = backlog.dead("q")
    assert seen == [(attempt, dead.id) for attempt in (1, 2, 3, 4)]
    assert "lease ran out" in dead.error
    assert backlog.retry("q") == 1
    assert backlog.claim("q")[0].id == dead.id


def test_an_id_is_published_once_in_ten_minutes(backlog, clock):
    publish(backlog, "k", 1, 2, id="same")
    backlog.ack(backlog.claim("q"))
    clock.jump(599)
    publish(backlog, "k", 3, id="same")
    clock.jump(1)
    publish(backlog, "k", 4, id="same")
    assert [(task.id, task.payload) for task in backlog.claim("q")] == [("same", 4)]


def test_purge(system, backlog, store):
    for tenant in ("a", "a*", "ab"):
        for queue in ("q", "r"):
            system.timers.set(queue, "k", delay=9, tenant=tenant)
            backlog.publish(queue, "k", tenant=tenant)
    backlog.fail(backlog.claim("r", "k", tenant="a", attempts=1))
    held = backlog.claim("q", "k", tenant="a")
    assert backlog.purge(tenant="a") == 4
    with pytest.raises(ClaimLost):
        backlog.ack(held)
    assert backlog.purge("q", "k", tenant="a*") == backlog.purge("r", tenant="a*") == 2
    assert backlog.purge(key="k", tenant="ab") == 4
    assert leftovers(store) == []


def test_any_string_is_a_name(system, backlog):
    names = [
        "",
        ":",
        "{a}",
        "}",
        "\0",
        "a\tb",
        "\\t",
        "\n",
        "'; --",
        "%*",
        "鍵🔑",
        "\ud800",
        "é" * 512,
    ]
    for name in names:
        for queue, tenant, key in ((name, "x", "x"), ("x", name, "x"), ("x", "x", name)):
            system.timers.set(queue, key, tenant=tenant, name=name, delay=9, payload=[name])
    assert len(system.timers.list()) == 3 * len(names)
    for timer in system.timers.list():
        where = {"queue": timer.queue, "key": timer.key, "tenant": timer.tenant}
        assert timer.payload == [timer.name]
        assert system.timers.flush(**where, name=timer.name)
        backlog.publish(**where, payload=[timer.name], kind=timer.name, id=timer.name or "id")
        batch = backlog.claim(timer.queue)
        assert {field: getattr(batch, field) for field in where} == where
        assert [(task.kind, task.payload) for task in batch] == [(timer.name, [timer.name])] * 2
        backlog.ack(batch, [batch[0]])
        backlog.fail(batch, delay=0)
        backlog.fail(backlog.claim(timer.queue, attempts=1), timer.name)
        (dead,) = backlog.dead(**where)
        assert (dead.id, dead.error) == (timer.name or "id", timer.name)


def test_payloads_come_back_exactly(backlog):
    values = [[], {}, 2**70, 0.1 + 0.2, 1700000000123456, "null", "x" * (2**20 - 2), {"a": [None]}]
    publish(backlog, "k", *values)
    assert repr(payloads(backlog.claim("q"))) == repr(values)


@pytest.mark.parametrize("garbage", [b"{", b"\xff\x00\n", b'"\xff"'])
def test_what_cannot_be_decoded_is_parked_with_its_bytes(system, backlog, store, garbage):
    system.timers.set("q", "k", delay=1, payload="victim")
    publish(backlog, "k", "before", "victim", "after")
    damage(store, b'"victim"', garbage)
    assert system.timers.get("q", "k").payload == garbage
    system.timers.flush("q", "k")
    batch = backlog.claim("q")
    assert (payloads(batch), backlog.ack(batch)) == (["before", "after"], 0)
    assert [task.payload.endswith(garbage) for task in backlog.dead("q")] == [True, True]
    assert "can't be decoded" in backlog.dead("q")[0].error


def test_large_bulks(backlog):
    backlog.publish_many(Entry("q", str(n % 6000), n) for n in range(12_000))
    assert payloads(backlog.claim("q", "5")) == [5, 6005]
    assert backlog.purge(tenant="") == 12_000
