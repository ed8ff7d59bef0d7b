"""What a task waits for, how to find it, and what is wrong."""

from datetime import timedelta

import pytest
from helpers import Probe, all_stores, command, each_kind_of_store
from rooms import Room
from web import bury

from tickwright.actors import BacklogWorker, SpotHost, TaskContext, TaskWorker, task
from tickwright.messages import DrainNode, Entry, InvalidValue, RetryAfter, UndrainNode


@task(queue="idle")
def part(n: int) -> int:
    return n


def decline():
    raise ConnectionError("the bank is down")


@task(queue="flows", backoff=600)
def flow(context: TaskContext, how: str) -> None:
    match how:
        case "sleep":
            context.sleep("rest", 60)
        case "receive":
            context.receive("paid")
        case "receive in time":
            context.receive("paid", timeout=90)
        case "gather":
            context.gather("parts", [part.bind(n) for n in range(30)])
        case "fail":
            context.step("charge", decline)


@pytest.fixture
def why(system, clock):
    def why(info):
        return info.waits_for, info.next_at and round((info.next_at - clock.now()).total_seconds())

    return why


@all_stores
def test_each_reason_and_which_comes_first(system, clock, why):
    backlog = system.backlog

    def reasons(key="k", tenant="t"):
        listed = backlog.list("q", key=key, tenant=tenant)
        gotten = [backlog.get("q", key, it.id, tenant=tenant) for it in listed]
        assert [*map(why, listed)] == [*map(why, gotten)]
        return [*map(why, listed)]

    backlog.publish_many([Entry("q", "k", tenant="t")] * 2)
    assert reasons() == [("worker", None), ("key", None)]
    batch = backlog.claim("q", limit=1)
    assert reasons() == [(None, None), ("key", None)]
    backlog.fail(batch, delay=30)
    assert reasons() == [("backoff", 30), ("key", None)]
    for whose in ({}, {"tenant": "t"}):
        backlog.pause("q", **whose)
        assert reasons() == [("pause", None)] * 2
        backlog.resume("q", **whose)
    clock.advance(30)
    assert reasons()[0] == ("worker", None)

    backlog.configure("q", tenant_running=1, on_dead="hold")
    batch = backlog.claim("q", limit=1, attempts=2)
    backlog.publish_many([Entry("q", "other", tenant="t"), Entry("q", "other", tenant="u")])
    assert reasons("other") == [("running_limit", None)]
    assert reasons("other", "u") == [("worker", None)]
    backlog.fail(batch)
    assert reasons() == [("key", None), (None, None)]  # the second is the dead letter

    backlog.configure("q", rate=(1, 60))
    whose = backlog.claim("q").tenant
    clock.advance(10)
    assert reasons("other", "u" if whose == "t" else "t") == [("rate", 50)]


@all_stores
def test_what_a_function_or_a_workflow_waits_for(system, clock, why):
    delayed = system.enqueue(part.bind(1), delay=20)
    assert why(delayed.info()) == ("time", 20)
    system.spawn(TaskWorker([flow]))
    ways = ("sleep", "receive", "receive in time", "gather")
    refs = [system.enqueue(flow.bind(how)) for how in ways]
    failing = system.enqueue(flow.bind("fail"))
    clock.advance(0)
    assert [why(ref.info()) for ref in refs] == [
        *(("time", 60), ("signal", None), ("signal", 90), ("children", None))
    ]
    info = failing.info()
    assert info.waits_for == "backoff" and info.next_at == failing.steps()[0].due_at
    assert system.task(info.ref_id) == failing
    children = [system.task(id).info() for id in refs[3].steps()[0].child_ids]
    assert [(it.payload, it.waits_for) for it in children] == [
        ({"n": n}, "worker") for n in range(20)
    ]


@each_kind_of_store
def test_a_step_has_its_own_times(system, clock):
    @task(name="slow")
    def slow(context: TaskContext) -> None:
        context.step("first", clock.jump, 2)
        clock.jump(1)
        context.step("second", clock.jump, 3)

    system.spawn(TaskWorker([slow]))
    began, ref = clock.now(), system.enqueue(slow.bind())
    clock.advance(0)
    times = [(it.started_at - began, it.ended_at - began) for it in ref.steps()]
    assert [(start.seconds, end.seconds) for start, end in times] == [(0, 2), (3, 6)]


@each_kind_of_store
def test_a_function_that_no_node_has_waits_for_a_worker(system, clock):
    system.spawn(TaskWorker([flow], queues=["idle"]))
    ref = system.enqueue(part.bind(1))
    clock.advance(0.5)
    assert ref.info().waits_for == "worker"


@all_stores
def test_a_key_is_found_in_every_queue_and_as_a_timer(system):
    backlog = system.backlog
    bury(system, "webhooks", "order:7", "boom", tenant="acme")
    backlog.configure("kept", keep_done=60)
    backlog.publish("kept", "order:7%", tenant="acme")
    backlog.ack(backlog.claim("kept"))
    for tenant, key in ("acme", "order:7"), ("acme", "order:8"), ("acme2", "order:7"), ("", "é7"):
        backlog.publish("emails", key, tenant=tenant)
        system.timers.set("reminders", key + "0", delay=60, tenant=tenant)
    delayed = system.enqueue(part.bind(1), key="order:7", tenant="acme", delay=5)

    def found(**wanted):
        pages = [backlog.find(**wanted, limit=1)]
        while pages[-1].next:
            pages.append(backlog.find(**wanted, limit=1, after=pages[-1].next))
        paged = [(it.queue, it.key) for page in pages for it in (*page.tasks, *page.timers)]
        whole = backlog.find(**wanted)
        assert whole.next is None and len(paged) == len(whole.tasks) + len(whole.timers)
        return sorted(paged)

    exact = [("emails", "order:7"), ("idle", "order:7"), ("webhooks", "order:7")]
    assert found(tenant="acme", key="order:7") == exact
    longer = [("kept", "order:7%"), ("reminders", "order:70")]
    assert found(tenant="acme", prefix="order:7") == sorted(exact + longer)
    assert found(tenant="acme", prefix="order:7%") == longer[:1]
    assert found(prefix="é") == [("emails", "é7"), ("reminders", "é70")]
    assert found(tenant="acme", state="dead") == [("webhooks", "order:7")]
    assert len(found(tenant="acme")) == 7 and len(found(queue="emails")) == 4
    (timer,) = backlog.find(tenant="acme", key="order:7").timers
    assert (timer.function, system.task(timer.ref_id)) == (part.name, delayed)
    for wrong in ({"key": "a", "prefix": "a"}, {"after": "rubbish"}, {"after": "[1, 2]"}):
        with pytest.raises(InvalidValue):
            backlog.find(**wrong)


@all_stores
def test_a_prefix_finds_its_keys_whatever_follows_it(system):
    keys = ["José", "José\\notes", "José\n", "José/é", "José" + "\U0010ffff" * 250]
    for key in [*keys, "Jos\\xe9", "Josef"]:
        system.backlog.publish("q", key)
        system.timers.set("q", key, delay=60)
    pages = [system.backlog.find(prefix="José", limit=2)]
    while pages[-1].next:
        pages.append(system.backlog.find(prefix="José", limit=2, after=pages[-1].next))
    found = [it.key for page in pages for it in (*page.tasks, *page.timers)]
    assert sorted(found) == sorted(keys * 2)


@all_stores
def test_timers_by_name_and_the_repeating_ones(system):
    timers = system.timers
    timers.set("q", "a", name="trial-ends", delay=1)
    timers.set("q", "b", every=2)
    timers.set("r", "c", name="trial-ends", cron="@daily")
    assert [it.key for it in timers.list(name="trial-ends")] == ["a", "c"]
    first = timers.list(repeating=True, limit=1)
    assert [it.key for it in (*first, *timers.list(repeating=True, after=first.next))] == ["b", "c"]


def told(system):
    """Of the store, as `health()` must have it too."""
    found = [it for it in system.problems() if it.kind != "node"]
    assert system.health().problems == tuple(str(it) for it in found if it.severity != "notice")
    return [(it.severity, str(it)) for it in found]


@all_stores
@pytest.mark.parametrize(
    ("hold_back", "why"),
    [
        (lambda backlog: backlog.pause("q"), "it is paused"),
        (lambda backlog: backlog.pause("q", tenant="t"), "a tenant of it is paused"),
        (lambda backlog: backlog.configure("q", rate=(1, 86400)), "its limits hold it back"),
    ],
    ids=["queue", "tenant", "rate"],
)
def test_a_queue_that_is_held_back_for_hours(system, clock, hold_back, why):
    hold_back(system.backlog)
    system.backlog.publish_many(Entry("q", str(n), tenant="t") for n in range(3))
    system.spawn(BacklogWorker("q", lambda batch: None))
    clock.advance(600)
    assert told(system) == []
    clock.advance(timedelta(hours=6))
    ((severity, text),) = told(system)
    assert severity == "warning" and "'q' has fallen behind" in text and text.endswith(why)


@all_stores
def test_a_queue_without_a_worker_is_first_a_notice(system, clock):
    system.backlog.publish("q", "k")
    system.backlog.fail(system.backlog.claim("q"), delay=10)
    for seconds, expected in (20, []), (40, ["notice"]), (300, ["urgent"]):
        clock.advance(seconds)
        assert [severity for severity, _ in told(system)] == expected


@all_stores
def test_failing_tasks_and_dead_letters_have_their_commonest_error(system, clock):
    def call(batch):
        raise TimeoutError("odd one" if batch.key == "0" else "no answer")

    for n in range(19):
        bury(system, "emails", str(n), "bounced" if n > 1 else "the oldest")
    system.backlog.publish_many(Entry("hooks", str(n)) for n in range(200))
    system.enqueue_many([flow.bind("fail")] * 10 + [flow.bind("sleep")] * 510)
    system.spawn(BacklogWorker("hooks", call, backoff=600))
    system.spawn(TaskWorker([flow]))
    clock.advance(1)
    assert told(system) == [
        ("warning", "10 failing tasks in queue 'flows': ConnectionError: the bank is down"),
        ("warning", "200 failing tasks in queue 'hooks': 199 of 200 have TimeoutError: no answer"),
        ("notice", "19 dead letters in queue 'emails': 17 of 19 have bounced"),
    ]
    assert "no answer" in system.problems()[1].example.traceback

    clock.jump(timedelta(days=3))
    system.backlog.retry("emails")
    assert not [it for it in system.problems() if it.subject == "emails"]


@all_stores
def test_neither_a_dead_workers_lease_nor_an_idle_pause_hides_a_delay(system, clock):
    backlog = system.backlog
    backlog.pause("slow", tenant="idle")
    backlog.publish_many([Entry("left", "k"), Entry("slow", "a"), Entry("slow", "b")])
    backlog.claim("left", lease=60), backlog.claim("slow", lease=9999)
    clock.advance(600)
    assert [text.partition(": it has")[0] for _, text in told(system)] == [
        "no worker takes the queue 'left'",
        "queue 'slow' has fallen behind",
    ]


def test_an_actor_that_keeps_restarting(system, new_system, clock, store):
    fragile = system.spawn(Probe(), name="fragile")
    for _ in range(3):
        assert system.health().ok
        fragile.tell(KeyError("oops"))
        clock.advance(15)
    assert system.health().problems == ("fragile keeps restarting: KeyError: 'oops'",)
    system.backlog.stats()
    clock.advance(0)
    assert (
        [*map(str, new_system().problems())]
        == [*map(str, system.problems())]
        == ["node a is degraded: fragile keeps restarting: KeyError: 'oops'"]
    )
    clock.advance(300)
    assert system.health().ok and system.problems() == []


@each_kind_of_store
def test_a_drain_is_undone(node, clock):
    a = node("a")
    assert a.nodes.ask("a", None, DrainNode()).moved == 0
    clock.advance(0)
    a.spots.start("r", Room())
    assert a.spots.locate("r") is None
    a.nodes.ask("a", None, UndrainNode())
    clock.advance(1)
    assert a.spots.locate("r") == "a" and not a.nodes.list()[0].draining


def test_the_command_undoes_a_drain(new_system, store):
    a = new_system(node="a", clock=None)
    a.spawn(SpotHost([Room], durable=True, resources=[]))
    a.nodes.ask("a", None, DrainNode())
    assert "takes spots again" in command("drain", "a", "--undo", "--store", store).stdout
    assert a.spots.start("r", Room()) and a.spots.locate("r") == "a"


@all_stores
def test_a_cancelled_task_takes_its_retry_after_with_it(system, clock):
    ran = []

    def handle(batch):
        if batch[0].id == "later":
            raise RetryAfter(86400)
        ran.append(batch[0].id)

    system.spawn(BacklogWorker("q", handle, batch=1))
    system.backlog.publish_many(Entry("q", "k", id=id) for id in ("later", "next"))
    clock.advance(1)
    assert system.backlog.get("q", "k", "later").waits_for == "backoff"
    system.backlog.cancel("q", "k", "later")
    clock.advance(0)
    assert ran == ["next"]
