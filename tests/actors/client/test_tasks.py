"""Single tasks: looking at them, waiting for them, cancelling them, and what is kept."""

import asyncio
from datetime import timedelta
from queue import SimpleQueue

import pytest
from helpers import all_stores, each_kind_of_store, in_thread, until
from inside import damage, has_history, leftovers

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import (
    AskTimeout,
    Entry,
    GiveUp,
    InvalidType,
    InvalidValue,
    LeaseLost,
    QueueMinute,
    TaskNotFound,
    Timer,
)

HEADERS = {"request": "r1", "é\t": "\0\ud800"}


@pytest.fixture
def backlog(system):
    system.backlog.configure("q", keep_done=3600)
    return system.backlog


def listed(backlog, **options):
    tasks, after = [], None
    while True:
        page = backlog.list("q", after=after, **options)
        assert len(page) <= options.get("limit", 100)
        tasks, after = [*tasks, *page.tasks], page.next
        if after is None:
            return tasks


@all_stores
def test_a_task_can_be_followed_through_its_life(backlog, clock):
    def shown():
        task = backlog.get("q", "k\n", id, tenant="t")
        assert (task.queue, task.tenant, task.key, task.id) == ("q", "t", "k\n", id)
        assert (task.payload, task.kind, task.priority, task.headers) == ([1], "a", 3, HEADERS)
        assert listed(backlog) == listed(backlog, state=task.state, tenant="t") == [task]
        return task.state, task.attempts, task.error, task.result

    id = backlog.publish(
        "q", "k\n", [1], kind="a", tenant="t", priority=3, headers=HEADERS, id="é\t"
    )
    assert shown() == ("waiting", 0, None, None)
    batch = backlog.claim("q")
    assert shown() == ("running", 1, None, None) and batch[0].headers == HEADERS
    backlog.fail(batch, "no luck", delay=0)
    assert shown() == ("retrying", 1, "no luck", None)
    backlog.fail(backlog.claim("q"), GiveUp("never"))
    assert shown() == ("dead", 2, "never", None) and backlog.dead("q")[0].headers == HEADERS
    backlog.retry("q")
    batch = backlog.claim("q")
    batch.done(batch[0], result=0)
    backlog.ack(batch)
    assert shown() == ("done", 1, None, 0)
    assert backlog.get("q", "k\n", id) is backlog.get("q", "k\n", "é", tenant="t") is None
    clock.jump(3600)
    assert backlog.get("q", "k\n", id, tenant="t") is None and listed(backlog) == []


@all_stores
@pytest.mark.parametrize("payload", [None, "x" * 10_000])
def test_a_timers_headers_and_id_reach_its_task(system, backlog, payload):
    system.timers.set("q", "k", delay=1, payload=payload, headers=HEADERS)
    timer = system.timers.get("q", "k")
    system.timers.flush("q", "k")
    (waiting,) = listed(backlog)
    backlog.ack(batch := backlog.claim("q"))
    done = backlog.get("q", "k", waiting.id)
    assert {(repr(each.headers), each.payload) for each in (timer, waiting, batch[0], done)} == {
        (repr(HEADERS), payload)
    }
    assert (batch[0].id, done.state) == (waiting.id, "done")


@pytest.mark.parametrize(
    ("headers", "error"),
    [({"a": 1}, InvalidType), ([], InvalidType), ({"a": "x" * 9000}, InvalidValue)],
)
def test_bad_headers_are_refused(system, headers, error):
    with pytest.raises(error, match="headers"):
        system.backlog.publish("q", "k", headers=headers)
    with pytest.raises(error, match="headers"):
        system.timers.set_many([Timer("q", "k", delay=1, headers=headers)])


@all_stores
def test_pages_have_each_task_once_and_a_keys_in_order(backlog):
    backlog.publish_many(Entry("q", f"k{n % 300}", n, tenant=f"t{n % 3}") for n in range(900))
    ids = backlog.publish_many(Entry("q", "long", n) for n in range(900, 3400))
    for how in ["ack"] * 30 + ["die"] * 20 + ["hold"] * 10:
        batch = backlog.claim("q", attempts=1) if how == "die" else backlog.claim("q", limit=2)
        {"ack": backlog.ack, "die": backlog.fail, "hold": len}[how](batch)
    assert sorted(task.payload for task in listed(backlog, limit=77)) == list(range(3400))
    counts = [len(listed(backlog, state=state, limit=7)) for state in ("done", "dead", "running")]
    assert counts == [60, 20, 20]
    assert sorted(task.payload for task in listed(backlog, tenant="t1")) == list(range(1, 900, 3))
    waiting = [task.payload for task in listed(backlog, key="long", state="waiting", limit=1000)]
    assert len(waiting) > 2400 and waiting == sorted(waiting)
    assert backlog.get("q", "long", ids[-1]).payload == 3399


@each_kind_of_store
def test_paging_passes_over_no_task_while_others_leave(backlog):
    backlog.publish_many(Entry("q", f"k{n % 200}", n) for n in range(1000))
    seen, page = set(), backlog.list("q", state="waiting", limit=30)
    while page.next:
        seen |= {task.payload for task in page}
        for _ in range(9):
            backlog.ack(backlog.claim("q", limit=2))
        page = backlog.list("q", state="waiting", limit=30, after=page.next)
    assert (
        seen | {task.payload for task in page}
        >= {task.payload for task in listed(backlog, state="waiting")}
        != set()
    )


@each_kind_of_store
@pytest.mark.parametrize(
    "after", ["", "x", "[9, null]", "[0, [1]]", '[0, [0, ["x", 1, 2, 3]]]', "[0, [{}, {}]]"]
)
def test_a_strange_cursor_is_refused(backlog, after):
    with pytest.raises(InvalidValue, match="after must be"):
        backlog.list("q", after=after)


@each_kind_of_store
def test_a_damaged_task_is_listed_with_its_bytes(backlog, store):
    backlog.publish("q", "k", "victim")
    damage(store, b'"victim"', b"\xff{")
    assert [task.payload.endswith(b"\xff{") for task in listed(backlog)] == [True]


@all_stores
def test_a_waiting_task_is_cancelled_once(backlog, store):
    ids = backlog.publish_many(Entry("q", "k", n) for n in range(4))
    backlog.fail(backlog.claim("q", limit=1), delay=3600)
    assert [backlog.cancel("q", "k", id) for id in (ids[2], ids[2], "unknown", "")] == [True] + [
        False
    ] * 3
    assert backlog.claim("q") is None
    assert backlog.cancel("q", "k", ids[0])
    batch = backlog.claim("q")
    assert ([task.payload for task in batch], batch.attempt) == ([1, 3], 1)
    backlog.ack(batch)
    assert not backlog.cancel("q", "k", ids[1])
    assert [backlog.get("q", "k", id).state for id in ids] == ["cancelled", "done"] * 2
    assert (backlog.purge(tenant=""), set(leftovers(store)) - {"queue-settings"}) == (0, set())


@all_stores
@pytest.mark.parametrize("how", ["returns", "raises", "is async", "hears no wake-up"])
def test_a_running_task_is_cancelled_from_another_node(new_system, how):
    system, batches, lost = new_system(clock=None), SimpleQueue(), []
    # A system on a ManualClock sends no wake-up to other processes.
    operator = new_system(**{} if how == "hears no wake-up" else {"clock": None}).backlog

    def handle(batch):
        batches.put(batch)
        if len(batch) == 3:
            batch.done(batch[0])
            until(lambda: batch.lost)
            assert how != "raises"

    async def awaiting(batch):
        batches.put(batch)
        batch.done(batch[0])
        await asyncio.sleep(60 * (len(batch) == 3))

    system.subscribe(lost.append, LeaseLost)
    ids = system.backlog.publish_many(Entry("q", "k", n) for n in range(3))
    system.spawn(BacklogWorker("q", awaiting if how == "is async" else handle, attempts=2))
    batches.get(timeout=20)
    assert operator.cancel("q", "k", ids[1])
    again = batches.get(timeout=5)
    assert ([task.payload for task in again], again.attempt, lost) == ([2], 1, [])


@all_stores
def test_a_cancel_holds_if_the_holder_dies(backlog, clock):
    ids = backlog.publish_many(Entry("q", "k", n) for n in range(3))
    backlog.claim("q", lease=5)
    assert backlog.cancel("q", "k", ids[0]) and backlog.claim("q") is None
    clock.jump(5)
    batch = backlog.claim("q")
    assert ([task.payload for task in batch], batch.attempt) == ([1, 2], 1)


@each_kind_of_store
def test_waiting_for_a_task(new_system, backlog):
    id = backlog.publish("q", "k")
    with pytest.raises(AskTimeout, match="still waiting"):
        backlog.wait("q", "k", id, timeout=0)
    with pytest.raises(TaskNotFound):
        backlog.wait("q", "k", "unknown")
    with pytest.raises(InvalidValue, match="keep_done"):
        backlog.wait("other", "k", id)
    waiting = in_thread(asyncio.run, backlog.wait.aio("q", "k", id))
    new_system().spawn(BacklogWorker("q", lambda batch: batch.done(batch[0], result=7)))
    assert (waiting.result().state, waiting.result().result) == ("done", 7)


@all_stores
def test_history_counts_by_the_minute(system, backlog, clock):
    began = clock.now()
    backlog.publish_many(Entry("q", "k", id=id) for id in "aabc")
    clock.jump(3700)
    system.timers.set("q", "t", delay=0)
    system.timers.flush("q", "t")
    backlog.fail(backlog.claim("q", "k"), delay=0)
    backlog.fail(backlog.claim("q", "k", attempts=2))
    backlog.ack(backlog.claim("q", "k"))
    backlog.retry("q")
    later = QueueMinute(began + timedelta(minutes=61), published=1, done=1, failed=2, dead=1)
    assert backlog.history("q", since=began) == [QueueMinute(began, 3, 0, 0, 0), later]
    assert backlog.history("q", since=clock.now()) == [later] and backlog.history("other") == []


@all_stores
@pytest.mark.parametrize("actor", [ShardScanner, lambda: BacklogWorker("other", print)])
def test_what_is_kept_cleans_up_after_itself(system, backlog, clock, store, actor):
    backlog.configure("q", tenant_rate=(5000, 60), tenant_running=9)
    backlog.publish_many(Entry("q", "k") for _ in range(2500))
    while batch := backlog.claim("q", limit=1000):
        backlog.ack(batch)
    system.spawn(actor())
    clock.advance(3590)
    assert {"ended_tasks", "kept-tasks"} & set(leftovers(store))
    clock.advance(20)
    assert set(leftovers(store)) <= {"queue-settings"} and has_history(store)
    clock.advance(7 * 86400 + 10)
    assert not has_history(store)


@each_kind_of_store
def test_an_export_has_settings_headers_and_tracebacks(
    system, backlog, new_system, new_store, clock, tmp_path
):
    backlog.configure("q", rate=(5, 2), fair=True)
    backlog.pause("q", tenant="t")
    system.timers.set("q", "k", delay=9, headers=HEADERS)
    backlog.publish_many(
        [Entry("q", "k", headers=HEADERS), Entry("q", "k", tenant="t", headers=HEADERS)]
    )
    system.spawn(BacklogWorker("q", lambda batch: 1 / 0, attempts=1))
    clock.advance(0)
    system.transfer.export(tmp_path / "all.jsonl")
    other = new_system(new_store())
    assert other.transfer.load(tmp_path / "all.jsonl") == {
        "queue": 1,
        "timer": 1,
        "entry": 1,
        "dead": 1,
    }
    assert other.backlog.settings("q") == backlog.settings("q")
    assert (
        listed(other.backlog) == listed(backlog) and "1 / 0" in other.backlog.dead("q")[0].traceback
    )
    assert other.timers.list() == system.timers.list()


@all_stores
@pytest.mark.parametrize("state", ["waiting", "done", "dead"])
def test_an_id_names_one_task_for_as_long_as_that_is_in_the_store(backlog, clock, state):
    backlog.publish("q", "k", "first", id="x")
    if state != "waiting":
        (backlog.ack if state == "done" else backlog.fail)(backlog.claim("q", attempts=1))
    clock.jump(3000)
    backlog.publish("q", "k", "a repeat", id="x")
    assert [(task.payload, task.state) for task in listed(backlog)] == [("first", state)]
    backlog.cancel("q", "k", "x")
    backlog.discard("q")
    clock.jump(3601)
    backlog.publish("q", "k", "second", id="x")
    backlog.ack(backlog.claim("q"))
    assert [(task.payload, task.state) for task in listed(backlog)] == [("second", "done")]


@each_kind_of_store
def test_a_touch_tells_of_a_cancel(backlog):
    id, batch = backlog.publish("q", "k"), backlog.claim("q")
    backlog.touch(batch)
    assert not batch.lost and backlog.cancel("q", "k", id)
    backlog.touch(batch)
    assert batch.lost
