import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import uuid
from datetime import timedelta
from zoneinfo import ZoneInfo

import aiosqlite
import psycopg
import pytest
import sqlalchemy
from helpers import Gate, Process, all_stores, command, slow_on_each_store, until
from inside import receipts
from servers import Proxy, pgbouncer
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tickwright.actors import (
    ActorSystem,
    BacklogWorker,
    ManualClock,
    Outbox,
    OutboxRelay,
    ShardScanner,
)
from tickwright.messages import (
    CallRefused,
    Entry,
    InvalidType,
    InvalidValue,
    Pause,
    RelayReport,
    Resume,
    SourceError,
    StoreUnavailable,
    Tick,
    Timer,
)

both_databases = pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
in_postgres = pytest.mark.parametrize("dialect", ["postgresql"])


class App(contextlib.ExitStack):
    """An application's database."""

    def __init__(self, address, schema=""):
        super().__init__()
        self.address, self.is_file = address, address.startswith("sqlite")
        self.url = f"{address}?schema={schema}" if schema else address
        self.table = f"{schema}.tickwright_outbox" if schema else "tickwright_outbox"

    def connect(self):
        path = self.address.removeprefix("sqlite:///")
        connection = (
            sqlite3.connect(path, check_same_thread=False)
            if self.is_file
            else psycopg.connect(self.address)
        )
        return self.enter_context(contextlib.closing(connection))

    def change(self, sql):
        with contextlib.closing(self.connect()) as connection:
            connection.execute(sql.format(self.table))
            connection.commit()

    @contextlib.contextmanager
    def commit(self, outbox):
        with contextlib.closing(self.connect()) as connection:
            yield outbox.within(connection)
            connection.commit()


@pytest.fixture
def dialect():
    return "sqlite"


@pytest.fixture
def app(dialect, request, tmp_path):
    if dialect == "sqlite":
        app = App(f"sqlite:///{tmp_path}/app.db")
    else:
        app = App(request.getfixturevalue("postgres_server").url, f"a{uuid.uuid4().hex}")
    with app:
        yield app


@pytest.fixture
def outbox(app):
    outbox = Outbox(app.url)
    outbox.create()
    return outbox


@pytest.fixture
def relay(system, outbox):
    return system.spawn(OutboxRelay(outbox))


def take(system, queue="q"):
    tasks = []
    while batch := system.backlog.claim(queue, limit=1000):
        tasks += batch
        system.backlog.ack(batch)
    return tasks


def payloads(system):
    return [task.payload for task in take(system)]


@all_stores
@both_databases
def test_what_is_committed_takes_effect_in_order_and_nothing_else(
    app, outbox, relay, system, clock
):
    system.timers.set("q", "old", delay=5)
    connection = app.connect()
    calls = outbox.within(connection)
    calls.publish("q", "k", "rolled back")
    calls.cancel("q", "old")
    connection.rollback()
    content = {"é\0\ud800": [1.5, None, "%s :a ? \\"]}
    first = calls.publish("q", "k\0", content, kind="a", seq=3, tenant="t", headers={"h": "é"})
    rest = calls.publish_many(Entry("q", "k\0", n, tenant="t", id=id) for n, id in enumerate("xxy"))
    assert calls.set("q", "cancelled", delay=1) is calls.cancel("q", "cancelled") is None
    calls.cancel("q", "set")
    calls.set_many(Timer("q", "set", delay=timedelta(seconds=n), payload=n) for n in (7, 8))
    calls.set("q", "set", delay=9, if_exists="keep")
    clock.advance(1)
    assert system.backlog.stats() == {}
    connection.commit()
    assert relay.ask(Tick()) == RelayReport(10, 0, more=False)
    assert [(t.id, t.payload, t.kind, t.seq, t.headers) for t in take(system)] == [
        (first, content, "a", 3, {"h": "é"}),
        (rest[0], 0, "", None, {}),
        ("y", 2, "", None, {}),
    ]
    left = [(t.key, t.payload, (t.due_at - clock.now()).seconds) for t in system.timers.list()]
    assert left == [("old", None, 4), ("set", 8, 7)]
    assert outbox.stats().waiting == 0


def test_a_schedule_is_the_same_as_if_it_were_set_directly(app, outbox, relay, system, clock):
    at = clock.now() + timedelta(seconds=60)
    options = [
        {"at": at.astimezone(ZoneInfo("Asia/Tokyo")), "max_wait": 60},
        {"every": timedelta(minutes=5), "priority": -3, "name": "n", "tenant": "t"},
        {"cron": "@hourly", "tz": ZoneInfo("Asia/Kolkata"), "headers": {"a": "b"}},
        {"delay": 0, "payload": 0, "if_exists": "update"},
    ]
    with app.commit(outbox) as calls:
        for key, each in enumerate(options):
            calls.set("q", str(key), **each)
            system.timers.set("q", str(key), **each)
    direct = system.timers.list()
    system.backlog.purge(tenant=""), system.backlog.purge(tenant="t")
    clock.jump(7200)
    relay.ask(Tick())
    assert len(direct) == 4 and system.timers.list() == direct


@both_databases
def test_a_delay_counts_from_the_call_on_the_real_clock(app, outbox, store):
    with app.commit(outbox) as calls:
        calls.set("q", "k", delay=1000)
    app.change("UPDATE {} SET made_at = made_at - 400000000")
    assert 399 < outbox.stats().oldest_age < 450
    with ActorSystem(store) as system:
        system.spawn(OutboxRelay(outbox))
        timer = until(lambda: system.timers.get("q", "k"))
        assert 550 < (timer.due_at - system.clock.now()).total_seconds() <= 600.1


@both_databases
@pytest.mark.parametrize("in_session", [False, True])
def test_with_sqlalchemy(app, outbox, relay, system, in_session):
    url = app.address.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url)
    for ending in ("rollback", "commit"):
        with Session(engine) if in_session else engine.connect() as connection:
            outbox.within(connection).publish("q", "k", ending)
            getattr(connection, ending)()
    engine.dispose()

    async def in_coroutine():
        engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"))
        for ending in ("rollback", "commit"):
            async with AsyncSession(engine) if in_session else engine.connect() as connection:
                with pytest.raises(InvalidType, match=r"publish\.aio"):
                    outbox.within(connection).publish("q", "k")
                await outbox.within(connection).publish.aio("q", "k", f"async {ending}")
                await getattr(connection, ending)()
        await engine.dispose()

    asyncio.run(in_coroutine())
    relay.ask(Tick())
    assert payloads(system) == ["commit", "async commit"]
    with pytest.raises(InvalidType, match=r"connection of your transaction.*Engine"):
        outbox.within(engine)


@both_databases
def test_with_an_async_driver(app, outbox, relay, system):
    async def main():
        if app.is_file:
            connection = await aiosqlite.connect(app.address.removeprefix("sqlite:///"))
        else:
            connection = await psycopg.AsyncConnection.connect(app.address)
        for ending in ("rollback", "commit"):
            await outbox.within(connection).publish_many.aio([Entry("q", "k", ending)])
            await getattr(connection, ending)()
        await connection.close()
        return await outbox.stats.aio()

    assert asyncio.run(main()).waiting == 1
    relay.ask(Tick())
    assert payloads(system) == ["commit"]


@both_databases
def test_a_bad_argument_is_refused_at_the_call_and_the_transaction_goes_on(app, outbox):
    with app.commit(outbox) as calls:
        for call, cause in [
            (lambda: calls.publish("q", "k", {1, 2}), "payload is not JSON"),
            (lambda: calls.publish("q", 7), "key must be a string"),
            (lambda: calls.publish_many([Entry("q", "k"), "entry"]), "each entry"),
            (lambda: calls.set("q", "k"), "needs one of delay"),
            (lambda: calls.set_many([Timer("q", "k", delay=1), None]), "each timer"),
            (lambda: calls.set("q", "k", cron="61 * * * *"), "cron"),
            (lambda: calls.cancel("q", "k", name=None), "name must be"),
        ]:
            with pytest.raises((InvalidType, InvalidValue), match=cause):
                call()
        calls.publish("q", "k")
    assert outbox.stats().waiting == 1


def test_a_wrong_url_or_session_is_named(outbox):
    with pytest.raises(InvalidValue, match="an outbox needs the URL"):
        Outbox("app.db")
    with pytest.raises(InvalidValue, match="no one database"):
        outbox.within(Session()).publish("q", "k")


@both_databases
def test_the_callers_cursor_keeps_its_rows(app, outbox):
    cursor = (connection := app.connect()).cursor()
    for (number,) in cursor.execute("VALUES (1), (2), (3)"):
        outbox.within(cursor).publish("q", "k", number)
    connection.commit()
    assert outbox.stats().waiting == 3


def test_a_wrong_set_up_is_named(app, postgres_server, system, clock):
    for url in ("redis://127.0.0.1", "sqlite:///:memory:"):
        with pytest.raises(InvalidValue, match="your PostgreSQL database or"):
            Outbox(url)
    with pytest.raises(InvalidValue, match="the connection is to sqlite"):
        Outbox(postgres_server.url).within(app.connect())
    outbox = Outbox(app.url)
    with pytest.raises(sqlite3.OperationalError, match=r"outbox\.create"):
        outbox.within(app.connect()).publish("q", "k")
    relay = system.spawn(OutboxRelay(outbox))
    with pytest.raises(SourceError, match=r"outbox\.create"):
        relay.ask(Tick())
    assert "there is no table" in system.health().problems[0]
    app.change(outbox.ddl)
    clock.advance(3)
    assert system.health().ok


@in_postgres
def test_an_open_transaction_holds_up_nothing_and_is_not_skipped(app, outbox, relay, system):
    slow = app.connect()
    slow.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    outbox.within(slow).publish("q", "k", "slow")
    with app.commit(outbox) as calls:
        calls.publish("q", "k", "quick")
    relay.ask(Tick())
    assert payloads(system) == ["quick"]
    outbox.within(slow).publish("q", "k", "slower")
    slow.commit()
    relay.ask(Tick())
    assert payloads(system) == ["slow", "slower"]


@in_postgres
def test_a_schemas_name_stays_text_behind_a_pooler(app, postgres_server, system):
    with pgbouncer(postgres_server, connections=1) as pooled:
        outbox = Outbox(f"{pooled}?schema=%25s%20:a%22{uuid.uuid4().hex}")
        outbox.create(), outbox.create()
        with app.commit(outbox) as calls:
            calls.publish("q", "k", 1)
        engine = sqlalchemy.create_engine(app.address.replace("ql:", "ql+psycopg:"))
        with engine.begin() as connection:
            outbox.within(connection).publish("q", "k", 2)
        engine.dispose()
        system.spawn(OutboxRelay(outbox)).ask(Tick())
    assert payloads(system) == [1, 2]


@both_databases
def test_a_row_that_cant_be_read_is_set_aside_whole(app, outbox, relay, system, events):
    with app.commit(outbox) as calls:
        calls.publish_many(Entry("q", "k", word) for word in ("a", "newer", "cut", "b"))
    app.change("""UPDATE {} SET call = replace(call, '"format":1', '"format":9') WHERE id = 2""")
    app.change("UPDATE {} SET call = substr(call, 1, 30) WHERE id = 3")
    assert relay.ask(Tick()) == RelayReport(2, 2, more=False)
    assert payloads(system) == ["a", "b"]
    newer, cut = outbox.refused()
    assert "has format 9" in newer.reason and "can't be decoded" in cut.reason
    assert json.loads(newer.call)["with"]["payload"] == "newer" and len(cut.call) == 30
    assert [event.number for event in events(CallRefused)] == [newer.number, cut.number]
    assert "set aside in the outbox: it has format 9" in system.health().problems[0]

    shown = command("outbox", "status", "--database", app.url, env=os.environ | {"COLUMNS": "200"})
    assert "0 waiting. 2 set aside." in shown.stdout and "has format 9" in shown.stdout
    assert "1 discarded" in command("outbox", "discard", cut.number, "--database", app.url).stdout
    app.change("""UPDATE {} SET call = replace(call, '"format":9', '"format":1')""")
    assert (outbox.retry([]), outbox.retry()) == (0, 1)
    relay.ask(Tick())
    assert payloads(system) == ["newer"] and system.health().ok


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_row_that_the_store_refuses_holds_up_no_other(app, outbox, relay, system):
    queue, tenant, key = (os.urandom(512).hex() for _ in range(3))
    with app.commit(outbox) as calls:
        calls.publish_many(Entry("q", "k", n) for n in range(5))
        calls.publish(queue, key, tenant=tenant)
        calls.publish_many(Entry("q", "k", n) for n in range(5, 9))
    assert relay.ask(Tick()) == RelayReport(9, 1, more=False)
    assert payloads(system) == [*range(9)] and "2,500 bytes" in outbox.refused()[0].reason


def test_a_store_that_refuses_everything_sets_nothing_aside(app, outbox, own_redis, new_system):
    system = new_system(own_redis.url)
    relay = system.spawn(OutboxRelay(outbox))
    system.backlog.publish("q", "k", 0)
    with app.commit(outbox) as calls:
        calls.publish("q", "k", 1)
    own_redis.client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable):
        relay.ask(Tick())
    own_redis.client.config_set("maxmemory", 0)
    relay.ask(Tick())
    assert payloads(system) == [0, 1]


def test_a_relay_that_falls_behind_shows_in_health(app, outbox, relay, system, clock):
    relay.ask(Pause())
    with app.commit(outbox) as calls:
        calls.publish("q", "k", 1)
    clock.advance(60)
    assert system.health().problems == ("OutboxRelay: the outbox is 60 s behind",)
    relay.ask(Resume())
    clock.advance(0)
    assert system.health().ok and payloads(system) == [1]


def test_a_busy_sqlite_file_is_no_failure(app, outbox, system, clock):
    system.spawn(OutboxRelay(Outbox(f"{app.url}?timeout=0.01")))
    with app.commit(outbox) as calls:
        calls.publish("q", "k", 1)
    with app.commit(outbox) as calls:
        calls.publish("q", "k", 2)
        clock.advance(0.1)
        assert system.health().ok and payloads(system) == []
    clock.advance(0.1)
    assert payloads(system) == [1, 2]


def test_a_day_of_handlers_that_use_the_outbox_passes_at_once(app, outbox, relay, system, clock):
    hours = []

    def hourly(batch):
        hours.append(clock.now().hour)
        with app.commit(outbox) as calls:
            calls.set("q", "k", delay=3600)

    system.spawn(ShardScanner()), system.spawn(BacklogWorker("q", hourly))
    hourly(None)
    clock.advance(86399)
    assert hours == [*range(24)]


def test_a_call_gets_the_headers_of_the_middleware(app, outbox, new_system):
    class Layer(contextlib.nullcontext):
        headers = staticmethod(lambda: {"a": "added", "b": "added"})

    system = new_system(middleware=[Layer])
    relay = system.spawn(OutboxRelay(outbox))
    for each in (outbox, Outbox(app.url, middleware=[Layer]), Outbox(app.url)):
        with app.commit(each) as calls:
            calls.publish("q", "k", headers={"b": "own"})
    relay.ask(Tick())
    assert [task.headers for task in take(system)] == [{"a": "added", "b": "own"}] * 2 + [
        {"b": "own"}
    ]


@slow_on_each_store
@both_databases
def test_several_relays_keep_the_order_of_many_and_of_big_calls(app, outbox, store):
    sent = [*range(2500), *(f"{n}" * 600_000 for n in range(4)), *range(2500, 2600)]
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            system = stack.enter_context(ActorSystem(store))
            system.spawn(OutboxRelay(Outbox(app.url), interval=0.002))
        for some in (sent[:2504], *([each] for each in sent[2504:])):
            with app.commit(outbox) as calls:
                calls.publish_many(Entry("q", "k", each) for each in some)
        until(lambda: not outbox.stats().waiting)
        assert payloads(system) == sent


@in_postgres
def test_turns_that_are_given_late_lose_nothing(app, outbox, postgres_server, system):
    """The request stays in the network until the relay has finished a later batch."""
    with Proxy(postgres_server.port) as proxy, Gate() as gate:
        url = app.url.replace(f":{postgres_server.port}", f":{proxy.port}")
        relay = system.spawn(OutboxRelay(Outbox(f"{url}&timeout=0.3"), interval=600))
        with app.commit(outbox) as calls:
            calls.publish("q", "k", 1)
        proxy.fault = lambda request: gate() if b"row_number" in request else None
        with pytest.raises(SourceError, match="no answer"):
            relay.ask(Tick())
        proxy.fault = lambda request: None
        relay.ask(Tick())
        with app.commit(outbox) as calls:
            calls.publish("q", "k", 2)
        gate.open()
        until(lambda: postgres_server.run(f"SELECT 1 FROM {app.table} WHERE turn > 0"))
        relay.ask(Tick())
    assert payloads(system) == [1, 2]


# For each number that it is sent, a child relays until that step, and dies there.
DYING_RELAY = """
import itertools, os, sys
from tickwright.actors import ActorSystem, ManualClock, Outbox, OutboxRelay
from tickwright.messages import Tick
from tickwright.stores import postgres, redis, sqlite

def dying(function):
    def call(*args, **options):
        next(steps) == fatal and os._exit(9)
        result = function(*args, **options)
        next(steps) == fatal and os._exit(9)
        return result
    return call

for line in sys.stdin:
    if os.fork() == 0:
        steps, fatal = itertools.count(), int(line)
        system, outbox = ActorSystem(sys.argv[1], clock=ManualClock()), Outbox(sys.argv[2])
        store, session = system._link.store, outbox._table._session
        store.relayed.apply, session.run = dying(store.relayed.apply), dying(session.run)
        store.relayed.retire = dying(store.relayed.retire)
        if hasattr(store.relayed, "_send"):
            store.relayed._send = dying(store.relayed._send)
        system.spawn(OutboxRelay(outbox)).ask(Tick())
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize(
    ("kind", "dialect"),
    [
        ("sqlite", "sqlite"),
        ("redis", "postgresql"),
        ("cluster", "sqlite"),
        ("postgres", "postgresql"),
    ],
)
def test_a_relay_is_killed_at_each_step(app, outbox, system, store, clock):
    relay = system.spawn(OutboxRelay(Outbox(app.url), interval=10**9))
    with Process("-c", DYING_RELAY, store, app.url, stdin=subprocess.PIPE) as dying:
        for step in range(100):
            with app.commit(outbox) as calls:
                ids = [calls.publish("q", key) for key in "ab"]
                calls.cancel("q", "timer")
                calls.set("q", "timer", delay=10**8, payload=step)
                ids.append(calls.publish("q", "a"))
            print(step, file=dying.stdin, flush=True)
            ending = dying.stdout.readline()
            early, was_set = take(system), system.timers.cancel("q", "timer")
            clock.jump(30 * 86400)
            relay.ask(Tick())
            assert sorted(task.id for task in early + take(system)) == sorted(ids)
            assert system.timers.cancel("q", "timer") is not was_set
            if ending == "0\n":
                break
    assert 12 <= step < 99


def test_a_relay_that_was_frozen_until_its_receipt_expired_repeats_nothing(
    new_system, own_redis, clock, tmp_path, stack
):
    (outbox := Outbox(f"sqlite:///{tmp_path}/frozen.db")).create()
    with contextlib.closing(sqlite3.connect(tmp_path / "frozen.db")) as connection, connection:
        outbox.within(connection).set("q", "k", delay=0, payload="in its hand")
    proxy, heir = stack(Proxy(own_redis.port)), new_system(own_redis.url, clock=ManualClock())
    frozen = new_system(f"{proxy.url}?timeout=60")
    apply = frozen._link.store.relayed.apply
    with Gate() as freeze:
        frozen._link.store.relayed.apply = lambda *args: freeze() or apply(*args)
        frozen.spawn(OutboxRelay(outbox)).tell(Tick())
        freeze.wait()
        ran = []
        heir.spawn(OutboxRelay(outbox))
        heir.spawn(ShardScanner())
        heir.spawn(BacklogWorker("q", ran.append))
        until(lambda: heir.clock.advance(5) or ran)
        for each in (heir.clock, clock):
            each.jump(8 * 86400)
        heir.clock.advance(5)
        assert receipts(own_redis.url) == []
    clock.advance(5)
    heir.clock.advance(10)
    assert len(ran) == 1
    frozen.stop()
