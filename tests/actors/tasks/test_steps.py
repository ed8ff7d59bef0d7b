"""A workflow's steps and sleeps."""

import asyncio
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import functions
import pytest
from helpers import Gate, all_stores, each_kind_of_store, in_thread, until
from inside import leftovers
from servers import Proxy

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, task
from tickwright.messages import (
    GiveUp,
    InvalidValue,
    RetryAfter,
    Shutdown,
    StepFailed,
    TaskFailed,
    TaskNotFound,
)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def start(system, clock):
    def start(workflow, *args, **options):
        system.spawn(TaskWorker([workflow]))
        ref = system.enqueue(workflow.bind(*args), **options)
        clock.advance(0)
        return ref

    return start


def states(ref):
    return [(step.name, step.state) for step in ref.steps()]


@all_stores
def test_a_stored_step_never_runs_again_and_a_sleep_holds_only_its_key(
    system, clock, store, start, ran
):
    def price(n) -> Decimal:
        ran.append(n)
        return Decimal(n) / 10

    @task
    def order(context: TaskContext, count: int) -> Decimal:
        total = Decimal(0)
        for n in range(count):
            total += context.step("price", price, n=n + 1)
            try:
                context.sleep("rest", timedelta(days=1))
            except Exception:
                ran.append("swallowed")
        return total

    ref, began = start(order, 3, key="k"), clock.now()
    behind = system.enqueue(order.bind(0), key="k")
    clock.advance(timedelta(hours=36))
    assert states(ref) == [
        ("price", "done"),
        ("rest", "done"),
        ("price", "done"),
        ("rest", "waiting"),
    ]
    info, queue = ref.info(), system.backlog.stats()["default"]
    assert (info.state, info.attempts, info.due_at) == ("waiting", 0, began + timedelta(days=2))
    assert (queue.leased_keys, queue.oldest_task_age, behind.info().state) == (0, 0, "waiting")
    clock.advance(timedelta(hours=36))
    assert (ref.result(), behind.result(), ran) == (Decimal("0.6"), 0, [1, 2, 3])
    assert (ref.info().attempts, ref.steps()[0].result) == (1, "0.1")
    clock.advance(3700)
    assert leftovers(store) == []
    with pytest.raises(TaskNotFound):
        ref.steps()


def test_a_step_is_any_callable_and_gives_its_decoded_result_at_once(start, ran):
    class Till:
        def count(self) -> "list[Decimal]":
            return [Decimal(1)]

        __call__ = count

    async def later() -> tuple[int, ...]:
        return (1, 2)

    @task
    def work(context: TaskContext):
        made = {"a": [1]}
        callables = [Till().count, Till(), functools.partial(Till.count, Till()), later, Decimal]
        ran.extend(context.step("any", each) for each in callables)
        ran.append(context.step("task", functions.add, 1))
        ran.append(context.step("copy", lambda: made) is made)

    start(work).result()
    assert ran == [[Decimal(1)]] * 3 + [(1, 2), Decimal(0), 2, False]


@each_kind_of_store
def test_a_deploy_may_add_remove_and_reorder_steps(system, clock, ran):
    def version(*names):
        def work(context: TaskContext):
            for name in names:
                if name == "rest":
                    context.sleep(name, 60)
                else:
                    context.step(name, ran.append, name)

        return task(name="work")(work)

    old = system.spawn(TaskWorker([first := version("a", "b", "c", "rest", "z")]))
    ref = system.enqueue(first.bind())
    clock.advance(30)
    old.ask(Shutdown())
    system.spawn(TaskWorker([version("c", "new", "a", "rest", "z")]))
    clock.advance(30)
    assert (ref.result(), ran) == (None, ["a", "b", "c", "new", "z"])


@each_kind_of_store
def test_attempts_count_for_each_step_and_a_failure_is_stored(clock, start, ran):
    def flaky(name, failures):
        ran.append(name)
        if ran.count(name) <= failures:
            raise ConnectionError(name)

    def put_off():
        ran.append("p")
        if ran.count("p") < 5:
            raise RetryAfter(1)

    @task(attempts=3, backoff=10)
    def work(context: TaskContext) -> list[str]:
        context.step("one", flaky, "1", 2)
        context.step("two", flaky, "2", 2)
        context.step("put off", put_off)
        try:
            context.step("three", flaky, "3", 9)
        except StepFailed as failure:
            context.sleep("rest", 5)
            return [failure.step, failure.error]

    ref = start(work)
    clock.advance(7)
    assert (ran, states(ref), ref.steps()[0].error) == (
        ["1"],
        [("one", "retrying")],
        "ConnectionError: 1",
    )
    clock.advance(600)
    assert (ref.result(), "".join(ran)) == (["three", "ConnectionError: 3"], "111222ppppp333")


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (GiveUp("no card"), "GiveUp: no card"),
        (KeyError("not retried"), "KeyError"),
        (object(), "its result can't be stored"),
        ("x" * 2**20, "over 1 MiB"),
    ],
    ids=["gives up", "not retried", "odd result", "big result"],
)
def test_some_steps_fail_at_once(clock, start, ran, outcome, words):
    def once():
        ran.append(1)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @task(retry_on=OSError)
    def work(context: TaskContext):
        context.step("once", once)

    ref = start(work)
    clock.advance(600)
    with pytest.raises(TaskFailed, match=f"step 'once' has failed: .*{words}"):
        ref.result()
    assert (ran, states(ref)) == ([1], [("once", "failed")])


@each_kind_of_store
@pytest.mark.parametrize("compensates", [False, True])
def test_a_retry_begins_at_the_failed_step_unless_later_ones_were_stored(
    system, clock, start, ran, compensates
):
    def ship():
        ran.append("ship")
        if ran.count("ship") == 1:
            raise GiveUp("no van")

    @task
    def work(context: TaskContext):
        context.step("charge", ran.append, "charge")
        try:
            context.step("ship", ship)
        except StepFailed:
            if compensates:
                context.step("refund", ran.append, "refund")
            raise

    ref = start(work)
    assert (ref.info().state, ref.info().attempts) == ("dead", 1)
    if compensates:
        for retry in (ref.retry, lambda: system.backlog.retry("default")):
            with pytest.raises(InvalidValue, match=r"since its step 'ship' failed.*start_over"):
                retry()
    assert system.backlog.retry("default", start_over=compensates) == 1
    clock.advance(0)
    assert (ref.result(), ref.retry()) == (None, False)
    assert ran == ["charge", "ship", *["refund", "charge"] * compensates, "ship"]


async def _nested(context):
    await context.step.aio("outer", context.step.aio, "inner", int)


async def _blocking(context):
    context.sleep("rest", 1)


async def _same_name(context):
    await asyncio.gather(*(context.step.aio("item", int) for _ in range(2)))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (_nested, "within the step 'outer': call it from the task's function"),
        (_blocking, r"write await context\.sleep\.aio"),
        (_same_name, "put the item into the name"),
    ],
)
def test_a_misuse_says_what_to_do(start, misuse, words):
    @task
    async def work(context: TaskContext):
        await misuse(context)

    with pytest.raises(TaskFailed, match=words):
        start(work).result(timeout=0)


@each_kind_of_store
@pytest.mark.parametrize("manner", ["gather", "group", "threads"])
def test_branches_let_go_only_once_each_running_step_is_stored(clock, start, ran, manner):
    def slow(name):
        threading.Event().wait(0.1)
        ran.append(name)
        return name

    async def branch(context, name, seconds):
        try:
            await context.sleep.aio(f"rest:{name}", seconds)
            return await context.step.aio(f"slow:{name}", slow, name)
        except Exception:
            ran.append("swallowed")

    async def awaiting(context: TaskContext) -> list[str]:
        branches = [branch(context, *each) for each in (("a", 60), ("b", 0), ("c", 30))]
        if manner == "gather":
            return await asyncio.gather(*branches)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in branches]
        return [each.result() for each in tasks]

    def threaded(context: TaskContext) -> list[str]:
        began = threading.Event()
        with ThreadPoolExecutor() as pool:
            b = pool.submit(context.step, "b", lambda: began.set() or slow("b"))
            b.add_done_callback(lambda _: began.set())
            began.wait()
            context.sleep("rest:c", 30)
            c = context.step("c", slow, "c")
            context.sleep("rest:a", 30)
            return [context.step("a", slow, "a"), b.result(), c]

    ref = start(task(name="work")(threaded if manner == "threads" else awaiting))
    assert (ran, ref.info().state) == (["b"], "waiting")
    clock.advance(30)
    assert ran == ["b", "c"]
    clock.advance(30)
    assert (ref.result(), ran) == (["a", "b", "c"], ["b", "c", "a"])


def test_a_finally_stores_no_step_while_its_workflow_lets_go(clock, start, ran):
    @task
    def work(context: TaskContext):
        try:
            context.sleep("rest", clock.now() + timedelta(seconds=60))
        finally:
            context.step("release", ran.append, clock.now())

    ref, began = start(work), clock.now()
    clock.advance(90)
    assert (ref.result(), ran) == (None, [began + timedelta(seconds=60)])


@each_kind_of_store
@pytest.mark.parametrize("end", ["cancel", "purge", "takeover"])
def test_a_holder_that_has_lost_its_lease_stores_no_step(system, clock, store, ran, end):
    @task
    def work(context: TaskContext):
        try:
            context.step("first", gate)
            context.step("second", ran.append, "second")
        finally:
            ran.append("left")

    with Gate() as gate:
        system.spawn(TaskWorker([work]))
        ref = system.enqueue(work.bind())
        gate.wait()
        if end == "cancel":
            ref.cancel()
        elif end == "purge":
            system.backlog.purge(tenant="")
        else:  # a pass of the worker's may renew the lease between the jump and the claim
            taken = until(lambda: clock.jump(13) or system.backlog.claim("default", lease=600))
            assert taken.attempt >= 2
    until(lambda: ran)
    assert ran == ["left"] and "journal_entries" not in leftovers(store)
    assert end == "purge" or ref.steps() == []


@each_kind_of_store
def test_a_stop_ends_a_workflow_between_two_steps(new_system, ran):
    @task(attempts=1)
    def work(context: TaskContext):
        context.step("first", lambda: ran.append(1) or until(lambda: context.stopping))
        context.step("second", ran.append, 2)

    one, other = new_system(clock=None), new_system(clock=None)
    one.spawn(TaskWorker([work]))
    ref = other.enqueue(work.bind())
    until(lambda: ran)
    assert (one.stop().abandoned, ran) == ((), [1])
    other.spawn(TaskWorker([work]))
    assert (ref.result(), ran) == (None, [1, 2])


def test_a_step_outlasts_an_outage(stack, own_redis, ran):
    proxy, refused = stack(Proxy(own_redis.port)), []

    def refuse_some(request):
        if b"\r\nadd\r\n" in request and len(refused) < 4:
            refused.append(1)
            return ("before", "after")[len(refused) % 2]

    @task(attempts=1)
    def work(context: TaskContext) -> int:
        return context.step("only", lambda: ran.append(1) or 7)

    proxy.fault, system = refuse_some, stack(ActorSystem(proxy.url))
    system.spawn(TaskWorker([work]))
    ref = system.enqueue(work.bind())
    assert (ref.result(timeout=20), ran, len(refused), len(ref.steps())) == (7, [1], 4, 1)


@all_stores
def test_long_and_big_journals_are_read_whole_and_go_with_their_tasks(system, clock, store, ran):
    @task(keep=10)
    async def work(context: TaskContext, count: int, size: int) -> int:
        total = 0
        for n in range(count):
            total += len(await context.step.aio("part", part, n, size))
        await context.sleep.aio("rest", 1)
        return total

    async def part(n, size):
        ran.append(n)
        return "x" * size

    shapes = [(1100, 1), (4, 700_000), (3, 1), (3, 400_000)]
    refs = system.enqueue_many([work.bind(*shape) for shape in shapes])
    system.spawn(TaskWorker([work]))
    clock.advance(1, timeout=120)
    assert [ref.result() for ref in refs] == [count * size for count, size in shapes]
    assert len(ran) == 1110
    clock.advance(60)
    assert leftovers(store) == []


@each_kind_of_store
@pytest.mark.parametrize("end", ["cancel", "discard", "purge"])
def test_a_journal_goes_however_its_task_does(system, clock, store, start, end):
    @task(attempts=1)
    def work(context: TaskContext, is_last: bool):
        if not is_last:
            context.step("first", int)
            context.sleep("rest", 60)
            raise KeyError

    ref = start(work, False, key="k", tenant="acme")
    behind = system.enqueue(work.bind(True), key="k", tenant="acme")
    if end == "cancel":
        assert ref.cancel()
        clock.advance(0)
        assert behind.info().state == "done"
    elif end == "discard":
        clock.advance(60)
        assert system.backlog.discard("default") == 1
    else:
        assert system.backlog.purge(tenant="acme") == 2 and leftovers(store) == []
    clock.advance(3700)
    assert leftovers(store) == []


def test_a_workflow_runs_in_a_child_process(system, clock):
    system.spawn(TaskWorker([functions]))
    ref = system.enqueue(functions.workflow_in_a_child.bind())
    clock.advance(90)
    ref.send("go", "on")
    in_thread(clock.advance, 0).result()
    pid, *rest = ref.result()
    assert pid != os.getpid() and rest == ["on", [2, 3]]
