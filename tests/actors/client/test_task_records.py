"""What a task's record holds, and what dead letters and one tenant's limits do to its key."""

import json
from datetime import timedelta

import attrs
import pytest
from helpers import all_stores, each_kind_of_store
from inside import leftovers

from tickwright.actors import BacklogWorker, Spot
from tickwright.messages import Entry, GiveUp, InvalidValue, QueueSettings, TenantLimits


@pytest.fixture
def backlog(system):
    return system.backlog


def publish(backlog, *ids, key="k", tenant=""):
    backlog.publish_many(Entry("q", key, id=id, tenant=tenant) for id in ids)


def kill_first(backlog, progress=None):
    batch = backlog.claim("q", "k", limit=1)
    if progress is not None:
        batch.progress(batch[0], progress)
    backlog.fail(batch, GiveUp("never"))


def drain(backlog):
    ids = []
    while batch := backlog.claim("q"):
        ids += (task.id for task in batch)
        backlog.ack(batch)
    return ids


@all_stores
def test_a_task_tells_of_its_last_attempts(new_system, clock):
    a, b = (new_system(node=name).backlog for name in ("a", 'b "é"'))
    a.configure("q", keep_done=600)
    publish(a, "tried")
    publish(a, "plain", key="other")
    began = clock.now()
    for attempt in range(12):
        batch = a.claim("q", "k", attempts=99)
        clock.jump(1)
        try:
            raise KeyError(attempt)
        except KeyError as error:
            a.fail(batch, error, delay=0)
    claimed = b.claim("q"), b.claim("q")
    clock.jump(2)
    for batch in claimed:
        b.ack(batch)

    *failures, success = a.get("q", "k", "tried").history
    assert [(it.node, it.error) for it in failures] == [
        ("a", f"KeyError: {n}") for n in range(3, 12)
    ]
    assert [bool(it.traceback) for it in failures] == [False] * 8 + [True]
    assert failures[0].started_at == began + timedelta(seconds=3)
    assert (success.node, success.error) == ('b "é"', None)
    assert success.ended_at - success.started_at == timedelta(seconds=2)
    assert a.get("q", "other", "plain").history == (success,)


@all_stores
def test_a_retried_task_goes_first_and_keeps_its_progress(backlog):
    publish(backlog, *"abcd")
    kill_first(backlog, progress={"page": 7})
    kill_first(backlog)
    assert [task.progress for task in backlog.dead("q")] == [{"page": 7}, None]
    assert backlog.retry("q") == 2
    batch = backlog.claim("q")
    assert ([task.id for task in batch], batch.attempt) == (list("abcd"), 1)
    assert batch[0].progress == {"page": 7}


@all_stores
def test_a_retried_task_waits_for_the_batch_that_runs(backlog):
    publish(backlog, *"abc")
    kill_first(backlog)
    running = backlog.claim("q", limit=1)
    assert (backlog.retry("q"), backlog.claim("q")) == (1, None)
    assert backlog.ack(running) == 2
    assert drain(backlog) == ["a", "c"]


@all_stores
@pytest.mark.parametrize(
    ("let_go", "then"),
    [
        (lambda backlog: backlog.retry("q"), "abc"),
        (lambda backlog: backlog.discard("q"), "bc"),
        (lambda backlog: backlog.configure("q", on_dead="go_on"), "bc"),
    ],
    ids=["retry", "discard", "go_on"],
)
def test_a_dead_letter_holds_its_key(backlog, clock, let_go, then):
    backlog.configure("q", on_dead="hold")
    publish(backlog, "a", "b")
    kill_first(backlog)
    publish(backlog, "c")
    publish(backlog, "x", key="other")
    clock.jump(86400)
    assert drain(backlog) == ["x"] and backlog.claim("q", "k") is None
    let_go(backlog)
    assert drain(backlog) == list(then)


@all_stores
def test_a_key_that_is_held_while_it_is_empty_holds_later_tasks(system, backlog, clock, store):
    backlog.configure("q", on_dead="hold")
    ran = []
    system.spawn(BacklogWorker("q", lambda batch: ran.append(1 / batch[0].payload), attempts=1))
    backlog.publish("q", "k", 0)
    clock.advance(0)
    backlog.publish("q", "k", 2)
    clock.advance(60)
    assert ran == [] and backlog.discard("q") == 1
    clock.advance(0)
    assert ran == [0.5]
    backlog.publish("q", "k", 0)
    clock.advance(0)
    assert backlog.purge(tenant="") == 1 and set(leftovers(store)) <= {"queue-settings"}


@all_stores
def test_one_tenant_has_its_own_limits(backlog, clock):
    backlog.configure("q", tenant_running=1)
    backlog.configure("q", tenant="big", running=3)
    backlog.configure("q", tenant="slow", running=9, rate=(2, 60))
    for tenant in ("", "big", "slow"):
        backlog.publish_many(Entry("q", str(n), tenant=tenant) for n in range(5))

    def claim_all():
        return sorted(batch.tenant for batch in iter(lambda: backlog.claim("q"), None))

    assert claim_all() == ["", *["big"] * 3, *["slow"] * 2]
    clock.jump(61)
    assert claim_all() == ["slow"] * 2
    backlog.configure("q", tenant="big", running=4)
    assert claim_all() == ["big"]
    backlog.configure("q", tenant="big", running=None)
    own = {"slow": TenantLimits(rate=(2, 60), running=9)}
    assert backlog.settings("q") == QueueSettings(tenant_running=1, tenant_limits=own)


def test_settings_that_make_no_sense_are_refused(backlog):
    with pytest.raises(InvalidValue, match="its own rate and running, but not fair"):
        backlog.configure("q", tenant="t", fair=True)
    with pytest.raises(InvalidValue, match="on_dead"):
        backlog.configure("q", on_dead="stop")
    assert backlog.all_settings() == {}


@each_kind_of_store
def test_an_export_has_whole_records(system, backlog, new_system, new_store, clock, tmp_path):
    backlog.configure("q", keep_done=9000, on_dead="hold")
    backlog.configure("q", tenant="t", running=2)
    publish(backlog, "dead", "held")
    kill_first(backlog, progress=1)
    publish(backlog, "done", "retrying", "cancelled", key="other")
    backlog.cancel("q", "other", "cancelled")
    batch = backlog.claim("q")
    batch.done(batch[0], result={"a": 1})
    batch.progress(batch[1], 0.5)
    backlog.fail(batch, "once", delay=0)
    system.transfer.export(path := tmp_path / "all.jsonl")

    other = new_system(new_store())
    counts = {"entry": 2, "dead": 1, "done": 1, "cancelled": 1}
    assert other.transfer.load(path) == {"queue": 1, **counts}
    clock.jump(3600)
    assert other.transfer.load(path) == {
        f"{kind} that exists": count for kind, count in {"queue": 1, **counts}.items()
    }
    assert other.backlog.settings("q") == backlog.settings("q")
    assert set(other.backlog.list("q")) == set(backlog.list("q"))
    batch = other.backlog.claim("q")
    assert (batch[0].id, batch[0].progress, batch.attempt) == ("retrying", 0.5, 2)
    assert other.backlog.claim("q") is None, "the dead letter still holds its key"


@attrs.define
class Sender(Spot):
    def on_message(self, message):
        self.context.publish("q", "k", message)


@each_kind_of_store
def test_what_a_spot_has_delivered_is_not_exported_again(node, new_store, clock, tmp_path):
    source = node("a", [Sender])
    source.spots.ask("s", "once", start=Sender())
    clock.advance(0)
    assert drain(source.backlog) != []
    source.transfer.export(path := tmp_path / "all.jsonl")
    (spot,) = (line for line in map(json.loads, path.read_text().splitlines()) if "state" in line)
    assert '"sender"' in spot["state"]
    target = node("b", [Sender], store=new_store())
    target.transfer.load(path)
    clock.advance(30)
    target.spots.ask("s", "later")
    clock.advance(0)
    assert [task.payload for task in target.backlog.list("q")] == ["later"]
