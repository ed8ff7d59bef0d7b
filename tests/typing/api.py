"""The API as a user's typed code has it. mypy and pyright check it against the wheel."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, assert_type
from uuid import UUID

import attrs

from tickwright import actors, messages, stores
from tickwright.actors import ActorSystem


@attrs.define
class Counter(actors.Actor):
    total: int = attrs.field(default=0, init=False)

    def on_receive(self, message: object) -> int:
        self.context.after(timedelta(seconds=1), "again")
        return self.total


@attrs.define
class Room(actors.Spot):
    score: int = 0

    @actors.every(0.05, overrun="catch_up", max_catch_up=3)
    async def step(self, tick: messages.SpotTick) -> None:
        assert_type(tick.scheduled_at, datetime)
        self.timers.after("once", 1, self.step)
        self.context.save()


class Inbox:
    identity, local = "inbox", False

    def pending(self, swept: Mapping[str, str], now: float) -> stores.Pending:
        return stores.Pending([stores.Item(now, "id", "1")])

    def capture(self, item: stores.Item) -> None: ...
    def mark(self, item: stores.Item) -> None: ...


def handle(batch: messages.Batch) -> None:
    for task in batch:
        assert_type(task.seq, int | None)
        batch.done(task)


def load(path: Path) -> None: ...


def runtime(system: ActorSystem, clock: actors.ManualClock, app: Any) -> None:
    ref = system.supervisor("group", strategy="one_for_all").spawn(Counter(), tick=1)
    assert_type(ref, actors.ActorRef)
    ref.tell(messages.SetInterval(timedelta(minutes=1)))
    system.subscribe(print, messages.DeadLetter)()
    clock.advance(5)
    assert_type(system.health().ok, bool)
    assert_type(system.stats()["a"].restarts, int)
    assert_type(system.stop(timeout=1).abandoned, tuple[str, ...])
    system.spawn(Counter(), overflow="drop")  # type: ignore[arg-type]
    actors.lifespan(system, lambda system: system.spawn(Counter()))
    actors.AsgiMiddleware(app, system, exclude=["/health"])
    actors.WsgiMiddleware(app, system)
    actors.PrometheusCollector(system)


async def durable(system: ActorSystem) -> None:
    await system.spawn.aio(actors.ShardScanner(interval=2))
    await system.spawn.aio(actors.BacklogWorker("q", handle, concurrency=4))
    assert_type(await system.timers.set.aio("q", "k", at=datetime.now(UTC)), bool)
    system.timers.set("q", "k", dealy=1)  # type: ignore[call-arg]
    assert_type(system.timers.set_many([messages.Timer("q", "k", cron="@daily")]), int)
    assert_type(system.timers.list("q")[0], messages.WaitingTimer)
    assert_type(system.backlog.publish_many([messages.Entry("q", "k", 1)]), list[str])
    if batch := await system.backlog.claim.aio("q"):
        assert_type(system.backlog.ack(batch, batch[:1]), int)
    assert_type(system.backlog.dead("q"), list[messages.DeadTask])
    assert_type(system.transfer.export("all.jsonl"), dict[str, int])


def annotated(
    timers: actors.Timers, backlog: actors.Backlog, spots: actors.Spots, context: actors.Context
) -> None:
    assert_type(timers.cancel("q", "k"), bool)
    assert_type(backlog.publish("q", "k"), str)
    assert_type(spots.move("r"), str)
    assert_type(context.system, ActorSystem)


async def spots(system: ActorSystem) -> None:
    host = system.spawn(actors.SpotHost([Room], durable=True, lease=timedelta(seconds=5)))
    await host.tell.aio(messages.StartSpot("r", Room()))
    await host.ask.aio(messages.RelocateSpot("r", to="b"), timeout=None)
    host.ask(messages.RestoreSpot(messages.SpotState.from_json("{}"), redefine=True))
    assert_type(await system.spots.locate.aio("r"), str | None)
    assert_type(system.spots.list(), list[messages.SpotInfo])
    assert_type(system.nodes.list(), list[messages.NodeInfo])


def files_and_tables(system: ActorSystem) -> None:
    table = stores.SqliteTable("app.db", "logins", created="at", unit="s")
    shapes = [
        stores.Shape("a", table, ttl=timedelta(days=30), keep=("pinned = ?", [1])),
        stores.Shape("b", stores.PostgresTable("dbname=app", "logins", updated="at"), ttl=60),
    ]
    system.spawn(actors.TtlExpirer(lambda: shapes)).ask(messages.ExpireAll(dry_run=True))
    system.spawn(actors.CaptureSweeper(stores.Folder("inbox", "*.csv", load)))
    system.spawn(actors.CaptureSweeper([stores.Transcripts("archive"), Inbox()]))
    with system.idle.busy():
        assert_type(stores.read_transcript("x.jsonl", "codex").turns[0].text, str)
    assert_type(stores.search_archive("archive", "words"), list[messages.SearchHit])
    assert_type(system.quarantine.list(), list[messages.Quarantined])


async def live(system: ActorSystem, context: actors.Context, room: Room) -> None:
    assert_type(system.spots.start_many({"r": Room()}), int)
    async with system.spots.watch("r") as updates:
        async for value in updates:
            room.context.broadcast(value)
    assert_type(room.context.publish("q", "k"), str)
    assert_type(await context.spawn.aio(actors.Actor(), name="child"), actors.ActorRef)


@actors.task
def receipt(order: UUID, total: Decimal = Decimal(0)) -> str:
    return f"{order}: {total}"


@actors.task(queue="emails", attempts=5, timeout=timedelta(seconds=30))
async def count(words: list[str]) -> int:
    return len(words)


@actors.task
def with_context(context: actors.TaskContext, page: int) -> bool:
    return context.attempt > page


@actors.task(retry_on=(OSError, TimeoutError))
async def with_both(context: actors.TaskContext, *, page: int) -> list[int]:
    return [context.attempt, page]


async def functions(system: ActorSystem, outbox: actors.Outbox, order: UUID) -> None:
    """Each `ignore` marks a mistake. A checker that misses it reports the `ignore` as unused."""
    system.spawn(actors.TaskWorker([receipt, count, with_context, with_both, actors]))
    assert_type(receipt(order), str)
    assert_type(await count(["a"]), int)
    assert_type(receipt.bind(order, total=Decimal(1)), actors.Call[str])
    assert_type(system.enqueue(receipt.bind(order), key="k", delay=5).result(), str)
    assert_type(await (await system.enqueue.aio(count.bind([]))).result.aio(timeout=3), int)
    assert_type(system.enqueue_many([with_context.bind(1)])[0].result(), bool)
    assert_type(outbox.within(None).enqueue(with_both.bind(page=1)).result(), list[int])
    assert_type(system.task("id").info(), messages.TaskInfo | None)
    assert_type(system.timers.schedule(count.bind([]), "k", cron="@daily"), bool)
    receipt.bind("order")  # type: ignore[arg-type]
    count.bind(words="a")  # type: ignore[arg-type]
    with_context.bind(1.5)  # type: ignore[arg-type]
    with_both.bind()  # type: ignore[call-arg]
    system.enqueue(receipt.bind(order), countdown=5)  # type: ignore[call-arg]


async def fetch(page: int) -> list[str]:
    return [str(page)]


@actors.task
async def workflow(context: actors.TaskContext, order: UUID) -> None:
    assert_type(context.step("receipt", receipt, order), str)
    assert_type(await context.step.aio("fetch", fetch, page=1), list[str])
    assert_type(context.gather("counts", [count.bind([])]), list[int])
    forgiving = await context.gather.aio("counts", [count.bind([])], return_exceptions=True)
    assert_type(forgiving, list[int | messages.TaskFailed])
    await context.sleep.aio("rest", timedelta(days=1))
    context.receive("paid", timeout=60)
    context.step("fetch", fetch, "one")  # type: ignore[call-overload]


@attrs.define
class Chat(actors.Spot):
    history: actors.Log[str] = attrs.Factory(actors.Log[str])

    @actors.remote
    def say(self, text: str, *, loud: bool = False) -> int:
        self.history.append(text)
        self.history.append(1)  # type: ignore[arg-type]
        assert_type(self.context.enqueue(count.bind([]), reply="count"), actors.TaskRef[int])
        return len(self.history.tail(3))

    @actors.remote
    async def recent(self) -> list[str]:
        assert_type(self.say("hi"), int)
        return await self.history.read.aio(0, 5)


async def conversations(system: ActorSystem) -> None:
    assert_type(system.spots.ask("chat", Chat.say.bind("hi"), start=Chat(), message_id="1"), int)
    assert_type(await system.spots.ask.aio("chat", Chat.recent.bind(), tenant="acme"), list[str])
    assert_type(system.nodes.ask("a", "chats", messages.GetStats()), messages.ActorStats)
    host = system.spawn(actors.SpotHost([Chat]))
    assert_type(host.ask(messages.GetStats()), messages.ActorStats)
    assert_type(await host.ask.aio(messages.CaptureSpot("chat")), messages.SpotState)
    assert_type(system.erase(tenant="acme"), dict[str, int])
    Chat.say.bind(7)  # type: ignore[arg-type]
    Chat.say.bind("hi", quiet=True)  # type: ignore[call-arg]
