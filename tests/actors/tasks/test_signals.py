"""What a workflow hears from outside: signals, and the ends of its children."""

import asyncio
import sqlite3
from collections import Counter
from datetime import timedelta
from decimal import Decimal

import attrs
import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread
from inside import leftovers
from servers import Proxy

from tickwright.actors import (
    ActorSystem,
    Outbox,
    OutboxRelay,
    Spot,
    SpotHost,
    TaskContext,
    TaskWorker,
    task,
)
from tickwright.messages import GiveUp, InvalidType, Pause, Resume, Shutdown, TaskFailed


@task(attempts=1)
def collect(context: TaskContext, count: int, timeout: float | None = None) -> list:
    got = []
    for _ in range(count):
        try:
            got.append(context.receive("item", timeout=timeout))
        except TimeoutError:
            got.append("late")
    return got


@all_stores
@pytest.mark.parametrize(
    "options", [{}, {"id": "mine", "tenant": "acme"}, {"delay": 5, "key": "k"}]
)
def test_signals_arrive_in_order_and_once(system, clock, store, options):
    ref = system.enqueue(collect.bind(3), **options)
    assert (
        ref.send("item", 1, id="a") and ref.send("other", {"x": 1}) and ref.send("item", 9, id="a")
    )
    assert [(each.name, each.value) for each in ref.info().signals] == [
        ("item", 1),
        ("other", {"x": 1}),
    ]
    worker = system.spawn(TaskWorker([collect]))
    clock.advance(timedelta(days=400))
    worker.ask(Pause())
    assert [(step.kind, step.state) for step in ref.steps()] == [
        ("receive", "done"),
        ("receive", "waiting"),
    ]
    for value in (2, 3, 4):
        assert system.task(ref.id).send("item", value) and ref.send("item", 9, id="a")
    worker.ask(Resume())
    clock.advance(0)
    assert (ref.result(), ref.send("item", 5)) == ([1, 2, 3], False)
    assert [each.value for each in ref.info().signals] == [{"x": 1}, 4]
    clock.advance(timedelta(days=8))
    clock.advance(timedelta(days=8))
    assert (leftovers(store), ref.send("item")) == ([], False)


def test_a_signal_must_be_json(system):
    with pytest.raises(InvalidType, match="the signal's value is not JSON"):
        system.enqueue(collect.bind(1)).send("item", object())


@each_kind_of_store
def test_a_signal_wins_if_it_was_stored_before_the_timeout(system, clock):
    worker = system.spawn(TaskWorker([collect]))
    in_time, too_late = system.enqueue_many([collect.bind(2, 60.0)] * 2)
    clock.advance(59)
    worker.ask(Shutdown())
    in_time.send("item", "just")
    clock.advance(2)
    too_late.send("item", "for the next")
    clock.advance(600)
    system.spawn(TaskWorker([collect]))
    clock.advance(60)
    assert (in_time.result(), too_late.result()) == (["just", "late"], ["late", "for the next"])


@all_stores
def test_a_signal_that_comes_as_a_workflow_lets_go_wakes_it(new_system):
    system = new_system(clock=None)

    @task
    def work(context: TaskContext) -> str:
        try:
            return context.receive("go")
        finally:
            gate()

    with Gate() as gate:
        system.spawn(TaskWorker([work]))
        ref = system.enqueue(work.bind())
        gate.wait()
        ref.send("go", "now")
    assert ref.result(timeout=20) == "now"


@all_stores
def test_no_signal_is_lost_among_racing_senders(new_system):
    system = new_system(clock=None)
    for node in (system, new_system(clock=None)):
        node.spawn(TaskWorker([collect]))
    ref = system.enqueue(collect.bind(60))
    for sender in [
        in_thread(lambda s=s: [ref.send("item", [s, n]) for n in range(20)]) for s in "abc"
    ]:
        assert all(sender.result())
    got = ref.result(timeout=60)
    assert [[n for by, n in got if by == sender] for sender in "abc"] == [list(range(20))] * 3


def test_a_race_of_two_waits_ends_with_the_first(system, clock):
    @task
    async def work(context: TaskContext) -> str:
        waits = {asyncio.create_task(context.receive.aio(name)) for name in ("yes", "no")}
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    system.spawn(TaskWorker([work]))
    ref = system.enqueue(work.bind())
    clock.advance(60)
    ref.send("no", "never")
    clock.advance(0)
    assert ref.result() == "never"


def test_a_unique_workflow_that_waits_has_started(system, clock):
    system.spawn(TaskWorker([collect]))
    first = system.enqueue(collect.bind(1), unique="u")
    clock.advance(0)
    assert system.enqueue(collect.bind(1), unique="u") != first


@attrs.define
class Sender(Spot):
    def on_message(self, id):
        self.context.enqueue(collect.bind(3), id=id)
        for value in (1, 2):
            self.context.signal(id, "item", value, queue="default")


@all_stores
def test_a_spot_and_an_outbox_send_signals(system, clock, tmp_path):
    outbox, db = Outbox(f"sqlite:///{tmp_path}/app.db"), sqlite3.connect(tmp_path / "app.db")
    outbox.create()
    for actor in (OutboxRelay(outbox), SpotHost([Sender], durable=True), TaskWorker([collect])):
        system.spawn(actor)
    system.spots.ask("sender", "mine", start=Sender())
    clock.advance(5)
    outbox.within(db).signal("mine", "item", "undone")
    db.rollback()
    outbox.within(db).signal("mine", "item", 3)
    db.commit()
    db.close()
    clock.advance(5)
    assert system.task("mine").result() == [1, 2, 3]


@pytest.fixture
def runs():
    return Counter()


@pytest.fixture
def tenth(runs):
    @task(queue="parts", keep=0, attempts=1)
    def tenth(context: TaskContext, n: int) -> Decimal:
        runs[n] += 1
        if n < 0 and runs[n] == 1:
            raise GiveUp("it is negative")
        assert (context.tenant, context.key, context.headers) == ("acme", None, {"a": "b"})
        return Decimal(n) / 10

    return tenth


@pytest.fixture
def start(system, clock, runs, tenth):
    @task(name="parent")
    def parent(context: TaskContext, numbers: list[int], forgiving: bool) -> list[Decimal | None]:
        runs["parent"] += 1
        calls = map(tenth.bind, numbers)
        results = context.gather("parts", calls, return_exceptions=forgiving)
        return [None if isinstance(each, TaskFailed) else each for each in results]

    def start(numbers, forgiving=False):
        system.spawn(TaskWorker([parent]))
        options = {"tenant": "acme", "key": "k", "headers": {"a": "b"}}
        ref = system.enqueue(parent.bind(list(numbers), forgiving), **options)
        clock.advance(0)
        return ref

    start.parent = parent
    return start


@all_stores
@pytest.mark.parametrize("count", [0, 1500])
def test_a_gather_starts_each_child_once_and_wakes_its_parent_once(
    system, clock, store, start, tenth, runs, count
):
    ref = start(range(count))
    system.spawn(TaskWorker([tenth]))
    clock.advance(0, timeout=120)
    assert ref.result() == [Decimal(n) / 10 for n in range(count)]
    assert runs == dict.fromkeys(range(count), 1) | {"parent": 1 + bool(count)}
    assert [(step.children, step.children_ended) for step in ref.steps()] == [(count, count)]
    clock.advance(3700)
    assert set(leftovers(store)) <= {"receipt"}


@each_kind_of_store
def test_a_dead_child_fails_its_gather_and_a_retry_starts_only_that_one_again(
    system, clock, start, tenth, runs
):
    system.spawn(TaskWorker([tenth]))
    strict, forgiving = start([1, -1, 2]), start([3, -3], forgiving=True)
    with pytest.raises(TaskFailed, match=r"TaskFailed: task .* is dead: it is negative"):
        strict.result()
    assert strict.retry()
    clock.advance(0)
    assert strict.result() == [Decimal("0.1"), Decimal("-0.1"), Decimal("0.2")]
    assert (forgiving.result(), [runs[n] for n in (1, -1, 2)]) == (
        [Decimal("0.3"), None],
        [1, 2, 1],
    )


@all_stores
@pytest.mark.parametrize("state", ["ready", "running"])
def test_a_parent_that_is_already_woken_hears_of_a_whole_gather(system, clock, tenth, state):
    @task
    async def both(context: TaskContext) -> list[list[Decimal]]:
        return await asyncio.gather(*(context.gather.aio(n, [tenth.bind(int(n))]) for n in "12"))

    worker = system.spawn(TaskWorker([both]))
    ref = system.enqueue(both.bind(), tenant="acme", headers={"a": "b"})
    clock.advance(0)
    worker.ask(Pause())
    if state == "running":
        clock.advance(timedelta(days=1))
        assert system.backlog.claim("default", lease=5)
    system.backlog.configure("parts", rate=(1, 1))  # so that the children end one by one
    system.spawn(TaskWorker([tenth]))
    clock.advance(2)
    worker.ask(Resume())
    clock.advance(60)
    assert ref.result(timeout=0) == [[Decimal("0.1")], [Decimal("0.2")]]


def test_a_child_that_ends_during_its_dead_parents_retry_is_counted(new_system, clock, own_redis):
    @task(queue="parts")
    def part():
        pass

    @task
    def parent(context: TaskContext) -> int:
        return len(context.gather("parts", [part.bind()] * 2, return_exceptions=True))

    near = new_system(own_redis.url)
    worker, ref = near.spawn(TaskWorker([parent])), near.enqueue(parent.bind())
    clock.advance(0)
    worker.ask(Pause())
    clock.advance(timedelta(days=1))
    near.backlog.fail(near.backlog.claim("default", attempts=1), "it has broken")
    worker.ask(Resume())
    first, second = near.backlog.list("parts")

    def end_a_child(request):
        if b"\r\nwrite\r\n" in request and near.backlog.cancel("parts", first.key, first.id):
            clock.advance(0)

    with Proxy(own_redis.port) as proxy, ActorSystem(proxy.url, clock=clock) as far:
        proxy.fault = end_a_child
        assert far.task(ref.id).retry()
    clock.advance(0)
    assert ref.steps()[0].children_ended == 1
    assert near.backlog.cancel("parts", second.key, second.id)
    clock.advance(0)
    assert ref.result(timeout=0) == 2


@all_stores
@pytest.mark.parametrize("end", ["cancel", "crash", "purge"])
def test_a_parent_hears_of_a_child_that_no_worker_has_ended(system, clock, start, end):
    ref = start([1], forgiving=True)
    (child,) = system.backlog.list("parts")
    if end == "cancel":
        system.backlog.cancel("parts", child.key, child.id, tenant="acme")
    elif end == "crash":
        for _ in range(3):
            system.backlog.claim("parts", lease=1, attempts=1)
            clock.advance(2)
    else:
        system.backlog.purge("parts", tenant="acme")
        clock.advance(timedelta(days=1))
    clock.advance(0)
    assert ref.result(timeout=0) == [None]


@all_stores
def test_a_child_whose_outcome_is_on_its_way_is_not_taken_for_gone(system, clock, start, tenth):
    system.backlog.pause("parts")
    ref = start([1])
    system.spawn(TaskWorker([tenth]))
    clock.advance(0)
    for name in system.stats():
        if name.endswith(": outcomes"):
            system.lookup(name).ask(Shutdown())
    system.backlog.resume("parts")
    clock.advance(timedelta(days=1))
    assert ref.result(timeout=0) == [Decimal("0.1")]


@all_stores
def test_a_cancel_reaches_children_and_theirs(system, clock, store, start):
    @task
    def top(context: TaskContext):
        context.gather("middle", [start.parent.bind([1, 2], False)] * 2)

    system.spawn(TaskWorker([top, start.parent]))
    ref = system.enqueue(top.bind())
    clock.advance(0)
    assert system.backlog.stats()["parts"].depth == 4 and ref.cancel()
    clock.advance(0)
    assert system.backlog.stats() == {}
    clock.advance(3700)
    assert set(leftovers(store)) <= {"receipt"}


@each_kind_of_store
def test_waiting_workflows_travel_in_an_export(
    system, new_system, new_store, clock, start, tenth, runs, tmp_path
):
    gathering, receiving = start([1, 2]), system.enqueue(collect.bind(2))
    system.backlog.configure("parts", rate=(1, 600))
    system.spawn(TaskWorker([tenth]))
    receiving.send("item", "before")
    system.spawn(TaskWorker([collect, start.parent]))
    clock.advance(30)
    system.transfer.export(tmp_path / "all.jsonl")
    system.stop()
    other = new_system(store=new_store())
    entries = other.transfer.load(tmp_path / "all.jsonl")["journal"]
    assert other.transfer.load(tmp_path / "all.jsonl")["journal that exists"] == entries
    other.spawn(TaskWorker([tenth, collect, start.parent]))
    other.task(receiving.id).send("item", "after")
    clock.advance(600)
    assert other.task(gathering.id).result(timeout=0) == [Decimal("0.1"), Decimal("0.2")]
    assert (other.task(receiving.id).result(), runs[1], runs[2]) == (["before", "after"], 1, 1)
