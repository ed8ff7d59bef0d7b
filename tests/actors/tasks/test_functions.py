"""Function tasks: their values, their options and their refs."""

import asyncio
import dataclasses
import enum
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import attrs
import functions
import pydantic
import pytest
from functions import add
from helpers import Gate, all_stores, each_kind_of_store, in_thread, until
from inside import leftovers

from tickwright.actors import TaskContext, TaskWorker, task
from tickwright.messages import (
    AskTimeout,
    GiveUp,
    InvalidType,
    InvalidValue,
    Pause,
    Resume,
    RetryAfter,
    TaskFailed,
    TaskNotFound,
    Tick,
    WorkReport,
)


class Size(enum.Enum):
    SMALL = "s"


@attrs.frozen
class Line:
    price: Decimal


@dataclasses.dataclass
class Parcel:
    id: UUID


class Customer(pydantic.BaseModel):
    born: date


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(system, ran):
    @task(name="note")
    def note(value: object = None) -> None:
        ran.append(value)

    return note


@all_stores
def test_a_call_runs_and_its_result_is_kept_for_an_hour(system, new_system, clock, store):
    system.spawn(TaskWorker([functions.add]))
    ref = system.enqueue(add.bind(2, b=3))
    clock.advance(0)
    assert (ref.result(), add(2, 3)) == (5, 5)
    info = new_system().task(ref.id).info()
    assert (info.kind, info.state, info.payload) == ("functions.add", "done", {"a": 2, "b": 3})
    clock.advance(3590)
    assert ref.result() == 5
    clock.advance(60)
    with pytest.raises(TaskNotFound):
        ref.result()
    assert (ref.info(), leftovers(store)) == (None, [])


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (UUID, UUID(int=7)),
        (Decimal, Decimal("9.50")),
        (datetime, datetime(2027, 1, 2, 3, tzinfo=UTC)),
        (Size, Size.SMALL),
        (list[Line], [Line(Decimal("0.1"))]),
        (Parcel, Parcel(UUID(int=1))),
        (Customer, Customer(born=date(1990, 1, 1))),
        (Line | Parcel | None, Parcel(UUID(int=2))),
        (int | str, "7"),
        (dict[int, tuple[int, ...]], {1: (2, 3)}),
    ],
)
def test_values_come_back_as_they_went(system, clock, ran, hint, value):
    @task
    def echo(given: hint, *more: hint, **named: hint) -> hint:
        ran.extend([given, *more, *named.values()])
        return given

    system.spawn(TaskWorker([echo]))
    ref = system.enqueue(echo.bind(value, value, other=value))
    clock.advance(0)
    assert [(type(it), it) for it in (*ran, ref.result())] == [(type(value), value)] * 4


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: add.bind("2"), InvalidValue, "functions.add: the argument 'a'"),
        (lambda: add.bind(1, c=2), InvalidType, "'c'"),
        (lambda: add.bind(), InvalidType, "'a'"),
        (lambda: task(retries=3), InvalidType, "no option 'retries'"),
        (lambda: task(attempts=0)(lambda: 0), InvalidValue, "attempts"),
        (lambda: task(cron="61 * * * *")(lambda: 0), InvalidValue, "cron"),
        (lambda: task(process=True)(lambda: 0), InvalidValue, "top level of a module"),
        (lambda: task(print), InvalidType, "plain or async function"),
        (lambda: TaskWorker([print]), InvalidType, "must have @task"),
        (lambda: TaskWorker([]), InvalidValue, "needs a function"),
        (lambda: TaskWorker([add, task(name=add.name)(lambda: 0)]), InvalidValue, "two tasks"),
        (lambda: TaskWorker([task(every=1)(lambda a: 0)]), InvalidType, "'a'"),
    ],
)
def test_a_mistake_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_mistake_in_enqueue_is_named(system):
    with pytest.raises(InvalidType, match=r"write add\.bind"):
        system.enqueue(add)
    with pytest.raises(InvalidType, match="no option 'countdown'"):
        system.enqueue(add.bind(1), countdown=3)
    with pytest.raises(InvalidType, match="only with enqueue"):
        system.enqueue_many([add.bind(1)], unique="a")
    assert not system.backlog.stats()


@each_kind_of_store
def test_a_context_tells_of_its_task(system, clock, ran):
    @task(backoff=1)
    async def work(context: TaskContext, n: int) -> int:
        ran.append(
            (context.id, context.attempt, context.key, context.tenant, context.last_progress)
        )
        context.progress(context.attempt)
        await asyncio.sleep(0)
        return n // (context.attempt - 1) + int(context.headers["add"])

    system.spawn(TaskWorker([work]))
    keyed = system.enqueue(work.bind(4), key="a~b/c", tenant="acme", headers={"add": "1"})
    clock.advance(5)
    keyless = system.enqueue(work.bind(6), headers={"add": "0"})
    clock.advance(5)
    assert (keyed.result(), keyless.result(), system.task(keyed.id)) == (5, 6, keyed)
    assert ran[:3] == [
        (keyed.id, 1, "a~b/c", "acme", None),
        (keyed.id, 2, "a~b/c", "acme", 1),
        (keyless.id, 1, None, "", None),
    ]


@each_kind_of_store
def test_each_function_has_its_own_attempts_and_no_failure_repeats_another_task(system, clock, ran):
    def failing(name, error, **options):
        def fail():
            ran.append(name)
            raise error

        return task(name=name, **options)(fail)

    tasks = [
        failing("thrice", KeyError("a"), attempts=3),
        failing("once", KeyError("b"), attempts=1),
        failing("not retried", KeyError("c"), retry_on=(OSError, TimeoutError)),
        failing("gives up", GiveUp("no such order")),
    ]
    system.spawn(TaskWorker(tasks))
    refs = system.enqueue_many([each.bind() for each in tasks], key="k")
    clock.advance(600)
    assert ran == ["thrice"] * 3 + ["once", "not retried", "gives up"]
    with pytest.raises(TaskFailed, match="of gives up is dead: no such order") as failure:
        refs[3].result()
    assert (failure.value.info.attempts, len(system.backlog.dead("default"))) == (1, 4)


def test_retry_after_spends_no_attempt_and_an_unstorable_result_is_not_retried(system, clock, ran):
    @task(attempts=2)
    def work() -> int:
        ran.append(1)
        if len(ran) < 4:
            raise RetryAfter(10)
        return object()

    system.spawn(TaskWorker([work]))
    ref = system.enqueue(work.bind())
    clock.advance(600)
    with pytest.raises(TaskFailed, match="its result can't be stored"):
        ref.result()
    assert len(ran) == 4


def test_a_timeout_is_a_functions_own(new_system):
    system = new_system(clock=None)

    @task(timeout=0.05, attempts=1)
    async def slow():
        await asyncio.Event().wait()

    system.spawn(TaskWorker([slow, add]))
    with pytest.raises(TaskFailed, match=r"took more than 0\.05 s"):
        system.enqueue(slow.bind()).result()
    assert system.enqueue(add.bind(1)).result() == 2


@all_stores
def test_a_delayed_task_joins_its_key_when_it_is_due(system, clock, note, ran):
    system.spawn(TaskWorker([note]))
    late = system.enqueue(note.bind("late"), key="k", delay=60)
    later = system.enqueue(note.bind("later"), at=clock.now() + timedelta(seconds=90))
    never = system.enqueue(note.bind("never"), delay=60)
    system.enqueue(note.bind("now"), key="k")
    clock.advance(59)
    assert (ran, late.info().state, never.cancel(), never.cancel()) == (
        ["now"],
        "waiting",
        True,
        False,
    )
    with pytest.raises(AskTimeout, match="still waiting"):
        late.result(timeout=0)
    clock.advance(60)
    assert (ran, late.result(), later.info().state) == (["now", "late", "later"], None, "done")
    with pytest.raises(TaskFailed, match="is cancelled"):
        never.result()


@all_stores
def test_an_id_holds_until_seven_days_after_the_end(system, clock, store, note, ran):
    system.spawn(TaskWorker([note]))
    first = system.enqueue(note.bind(1), id="order:7", key="a", delay=5)
    assert system.enqueue(note.bind(2), id="order:7", key="b") == first
    other = system.enqueue(note.bind(3), id="order:7", tenant="acme")
    clock.advance(timedelta(days=6, hours=23))
    assert system.enqueue(note.bind(4), id="order:7") == system.task("order:7") == first != other
    assert system.task("order:7", queue="default", tenant="acme").info().payload == {"value": 3}
    clock.advance(timedelta(hours=2))
    system.enqueue(note.bind(5), id="order:7")
    clock.advance(timedelta(days=15))
    clock.advance(timedelta(days=1))
    assert (ran, leftovers(store)) == ([3, 1, 5], [])


@all_stores
@pytest.mark.parametrize("option", ["id", "unique"])
def test_racing_callers_add_one_task(new_system, note, option):
    systems, barrier = [new_system(clock=None) for _ in range(4)], threading.Barrier(4)

    def enqueue(system, key):
        barrier.wait()
        return [system.enqueue(note.bind(), key=key, **{option: str(n)}) for n in range(10)]

    racing = [in_thread(enqueue, system, str(n)) for n, system in enumerate(systems)]
    first, *others = [each.result() for each in racing]
    assert others == [first] * 3 and systems[0].backlog.stats()["default"].depth == 10


@all_stores
def test_a_unique_task_takes_one_more_once_it_has_started(new_system, ran):
    system = new_system(clock=None)
    with Gate() as gate:

        @task
        def sync(n: int) -> int:
            gate()
            ran.append(n)
            return n

        first = system.enqueue(sync.bind(1), unique="sync:7")
        assert system.enqueue(sync.bind(2), unique="sync:7") == first
        system.spawn(TaskWorker([sync]))
        gate.wait()
        second = system.enqueue(sync.bind(3), unique="sync:7")
        assert system.enqueue(sync.bind(4), unique="sync:7") == second != first
        assert second.info().state == "waiting"
    assert (second.result(), ran) == (3, [1, 3])


@each_kind_of_store
def test_a_cancel_reaches_a_running_task(new_system):
    system, began, told = new_system(clock=None), threading.Event(), threading.Event()

    @task
    def work(context: TaskContext):
        began.set()
        until(lambda: context.lost)
        told.set()

    system.spawn(TaskWorker([work]))
    ref = system.enqueue(work.bind())
    began.wait()
    assert ref.cancel() and told.wait(10) and ref.info().state == "cancelled"


def test_the_calls_can_be_awaited(new_system):
    async def main():
        async with new_system(clock=None) as system:
            await system.spawn.aio(TaskWorker([functions], queues=["default"]))
            refs = await system.enqueue_many.aio([add.bind(1), add.bind(2)])
            refs.append(await system.enqueue.aio(add.bind(3), id="a"))
            return [await ref.result.aio() for ref in refs]

    assert asyncio.run(main()) == [2, 3, 4]


def test_concurrency_is_for_all_queues_and_none_starves(new_system, ran):
    system, lock, running, most = new_system(clock=None), threading.Lock(), [], []

    def in_queue(name):
        def work():
            with lock:
                running.append(name)
                most.append(len(running))
            ran.append(name)
            threading.Event().wait(0.001)
            running.pop()

        return task(name=name, queue=name)(work)

    busy, quiet = in_queue("busy"), in_queue("quiet")
    system.enqueue_many(busy.bind() for _ in range(300))
    system.enqueue_many(quiet.bind() for _ in range(5))
    system.spawn(TaskWorker([busy, quiet], concurrency=3))
    until(lambda: len(ran) == 305)
    assert max(most) <= 3 and "quiet" not in ran[200:]


def test_a_worker_takes_control_messages(system, clock, note, ran):
    worker = system.spawn(TaskWorker([note]))
    worker.ask(Pause())
    system.enqueue(note.bind(1))
    clock.advance(10)
    assert (ran, worker.ask(Tick()), ran) == ([1], WorkReport(1, 1), [1])
    system.enqueue(note.bind(2))
    worker.ask(Resume())
    clock.advance(0)
    assert ran == [1, 2]


@all_stores
def test_a_quick_drain_keeps_each_task_as_its_function_says(system, clock, store):
    usual = [task(name=name)(lambda n: n if n % 100 == 0 else None) for name in "ab"]
    brief = task(name="brief", keep=10)(lambda n: None)

    @task
    async def awaited(n):
        await asyncio.sleep(0)

    kinds = [*usual, *usual, brief, awaited, *usual]
    refs = system.enqueue_many(kinds[n % 8].bind(n) for n in range(1200))
    system.spawn(TaskWorker([*usual, brief, awaited]))
    clock.advance(60)
    assert [bool(ref.info()) for ref in refs] == [n % 8 != 4 for n in range(1200)]
    assert [refs[n].result() for n in (1000, 1001)] == [1000, None]
    clock.advance(3600)
    assert leftovers(store) == []
