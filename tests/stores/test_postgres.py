"""What is particular to the store in PostgreSQL. The other files run on it too."""

import contextlib
import logging
import re
import threading
import uuid

import psycopg
import pytest
from helpers import Gate, in_thread, until
from inside import postgres_of
from rooms import Room
from servers import Postgres, Proxy, pgbouncer

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner, SpotHost
from tickwright.messages import (
    Entry,
    GiveUp,
    InvalidValue,
    Pause,
    StoreError,
    StoreMismatch,
    StoreUnavailable,
    Tick,
    Timer,
)


@pytest.fixture
def kind():
    return "postgres"


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex}"


def through(proxy, server, store):
    return store.replace(f":{server.port}", f":{proxy.port}")


def run_tasks(system, producer, count):
    """Returns once a worker of the first has run all that the second has set."""
    ran, ended = set(), threading.Event()

    def handle(batch):
        ran.add(batch.key)
        if len(ran) == count:
            ended.set()

    system.spawn(ShardScanner(interval=600))
    system.spawn(BacklogWorker("q", handle, interval=600))
    producer.timers.set_many(Timer("q", str(n), delay=0) for n in range(count))
    assert ended.wait(30)


@pytest.mark.parametrize(
    "url",
    [
        "postgres://test@127.0.0.1:{port}/postgres?schema={name}",
        "postgresql+psycopg://test@127.0.0.1:{port}/postgres?sslmode=disable&schema={name}",
        "postgresql+asyncpg://test:p%40ss@127.0.0.1:{port}/postgres?schema={name}&timeout=2",
        "jdbc:postgresql://127.0.0.1:{port}/postgres?user=test&currentSchema={name}",
        "postgresql:///postgres?host=127.0.0.1&port={port}&user=test&schema={name}",
        " postgres://test@127.0.0.1:{port}/postgres?pgbouncer=true&schema={name}"
        "&options=-c%20default_transaction_isolation%3Dserializable&application_name=mine\n",
    ],
)
def test_the_urls_that_people_have(url, name, postgres_server, new_system):
    new_system(url.format(port=postgres_server.port, name=name)).timers.set("q", "k", delay=1)
    assert postgres_server.run(f"SELECT count(*) FROM {name}.waiting_timers") == [(1,)]


def test_an_option_that_nobody_knows_is_named():
    with pytest.raises(InvalidValue, match="'sslmod'"):
        ActorSystem("postgresql://127.0.0.1/app?sslmod=require")


def test_a_schemas_name_stays_text(postgres_server, new_system, name):
    system = new_system(f"{postgres_server.url}?schema=A%22%3B%25s%20%27{name}")
    system.backlog.publish("q", "k", 1)
    assert system.backlog.claim("q")[0].payload == 1
    sql = "SELECT nspname FROM pg_namespace WHERE strpos(nspname, %s) > 0"
    assert postgres_server.run(sql, name) == [(f"A\";%s '{name}",)]


def test_a_role_without_create_is_told_what_to_run(postgres_server, new_system, name):
    postgres_server.run(f"CREATE ROLE {name} LOGIN")
    system = new_system(f"{postgres_server.url.replace('test@', f'{name}@')}?schema={name}")
    with pytest.raises(StoreError, match="administrator run: CREATE SCHEMA") as raised:
        system.timers.set("q", "k", delay=1)
    postgres_server.run(str(raised.value).partition("run: ")[2])
    assert system.timers.set("q", "k", delay=1)
    owned = "SELECT DISTINCT relnamespace::regnamespace::text FROM pg_class"
    found = postgres_server.run(f"{owned} WHERE relowner = %s::regrole", name)
    assert sorted(found) == [(name,), ("pg_toast",)]


def test_a_second_role_is_told_what_to_grant(postgres_server, system, store, new_system, name):
    system.timers.set("q", "k", delay=1)
    postgres_server.run(f"CREATE ROLE {name} LOGIN")
    other = new_system(store.replace("test@", f"{name}@"))
    for _ in ("the schema", "its tables"):
        with pytest.raises(StoreError, match="run: GRANT") as raised:
            other.timers.list()
        postgres_server.run(str(raised.value).partition("run: ")[2].replace("the_role", name))
    other.backlog.publish("q", "k")
    assert len(other.timers.list()) == 1


def test_it_leaves_alone_a_schema_with_other_tables(postgres_server, new_system, name):
    postgres_server.run(f"CREATE SCHEMA {name}; CREATE TABLE {name}.timers (id int)")
    with pytest.raises(StoreMismatch, match="a schema of its own"):
        new_system(f"{postgres_server.url}?schema={name}").timers.list()


def test_a_newer_format_is_refused(system, store, new_system):
    system.timers.list()
    with postgres_of(store) as connection:
        connection.execute("UPDATE tickwright_store SET format = 4")
    with pytest.raises(StoreMismatch, match="has format 4"):
        new_system().timers.list()


def test_many_make_it_at_once(new_system):
    systems = [new_system() for _ in range(8)]
    calls = [in_thread(each.timers.set, "q", str(n), delay=1) for n, each in enumerate(systems)]
    assert all(call.result() for call in calls) and len(systems[0].timers.list()) == 8


def test_a_node_takes_five_connections_and_leaves_none(postgres_server, store, name):
    def count():
        sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
        return postgres_server.run(sql, name)[0][0]

    with ActorSystem(f"{store}&application_name={name}") as system:
        system.spawn(SpotHost([Room], durable=True))
        calls = [
            in_thread(system.backlog.publish_many, [Entry("other", str(n))] * 50) for n in range(30)
        ]
        run_tasks(system, system, 2000)
        assert all(call.result() for call in calls) and 2 <= count() <= 5
    until(lambda: count() == 0)


def test_through_pgbouncer(postgres_server, name):
    with pgbouncer(postgres_server, connections=2) as pooled:
        store = f"{pooled}?schema={name}"
        with ActorSystem(store) as system, ActorSystem(store) as producer:
            producer.backlog.configure("q", fair=True, running=50, keep_done=60)
            run_tasks(system, producer, 300)
            for id in "aab":
                producer.backlog.publish("plain", "k", id=id)
            assert [task.id for task in producer.backlog.claim("plain")] == ["a", "b"]
            system.spawn(SpotHost([Room], durable=True, resources=[]))
            producer.spots.start("room", Room())
            assert producer.spots.locate("room") == system.node
        with psycopg.connect(pooled, autocommit=True) as other:
            for _ in range(4):  # nothing of ours has stayed on the server's connections
                sql = "SELECT current_setting('enable_sort'), current_setting('search_path')"
                for kept in ("pg_listening_channels()", "pg_prepared_statements"):
                    sql += f", (SELECT count(*) FROM {kept})"
                found = other.execute(sql, prepare=False)
                assert found.fetchone() == ("on", '"$user", public', 0, 0)


def test_a_direct_connection_sends_its_settings_and_frequent_statements_once(
    postgres_server, store, new_system
):
    with Proxy(postgres_server.port) as proxy:
        backlog, sent = new_system(through(proxy, postgres_server, store)).backlog, []
        proxy.fault = sent.append
        for key in "abc":  # a queue's first claim takes another way
            sent.clear()
            backlog.publish("q", key)
            backlog.ack(backlog.claim("q"))
        assert len(sent) == 2 + 4 + 2
        assert not re.search(rb"search_path|PREPARE|FOR UPDATE|json_to_recordset", b"".join(sent))


def test_it_goes_on_after_a_crash_of_the_server():
    with Postgres() as server, ActorSystem(server.url) as system, Gate() as gate:
        system.spawn(BacklogWorker("q", gate, interval=600))
        system.timers.set("q", "kept", delay=600)
        server.kill()
        with pytest.raises(StoreUnavailable):
            system.timers.list()
        assert system.health().status == "degraded"
        server.start()
        with ActorSystem(server.url) as producer:
            producer.backlog.publish("q", "k")
        gate.wait()
        assert [timer.key for timer in system.timers.list()] == ["kept"]


def test_a_connection_that_was_killed_while_idle_costs_no_call(postgres_server, store, name):
    with ActorSystem(f"{store}&application_name={name}") as system:
        system.timers.set("q", "a", delay=60)
        sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
        assert postgres_server.run(f"{sql} WHERE application_name = %s", name) == [(True,)]
        assert system.timers.set("q", "b", delay=60)


def test_a_commit_that_gets_no_answer_is_not_overtaken(postgres_server, store, new_system):
    with Proxy(postgres_server.port) as proxy, Gate() as gate:
        system = new_system(f"{through(proxy, postgres_server, store)}&timeout=0.5")
        system.timers.set("q", "k", delay=1)
        proxy.fault = lambda request: gate() if b"COMMIT" in request else None
        with pytest.raises(StoreUnavailable, match="no answer within"):
            system.timers.cancel("q", "k")
        proxy.fault = lambda request: None
        until(lambda: in_thread(system.timers.set, "q", "k", delay=2).exception() is None)
        gate.open()
        open_ones = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"
        until(lambda: not postgres_server.run(open_ones))
        assert system.timers.get("q", "k") is not None


def test_names_too_long_for_an_index_are_refused(system):
    random = ["".join(uuid.uuid4().hex for _ in range(32)) for _ in range(3)]
    with pytest.raises(InvalidValue, match="2,500 bytes"):
        system.backlog.publish(random[0], random[1], tenant=random[2])
    assert system.backlog.stats() == {}


def test_no_password_is_told(postgres_server, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"postgresql://nobody:sesame@127.0.0.1:{postgres_server.port}/postgres"
    with ActorSystem(url) as system:
        system.spawn(ShardScanner())
        with pytest.raises(StoreUnavailable, match="nobody") as raised:
            system.timers.list()
        told = f"{raised.value} {raised.value.__cause__} {system.health()} {system.stats()}"
    assert "sesame" not in told + caplog.text


@pytest.mark.thorough
@pytest.mark.parametrize("statistics", ["none", "of an empty table", "current"])
@pytest.mark.parametrize("planned", ["when it is full", "while it was empty"])
@pytest.mark.parametrize("settings", [{}, {"fair": True, "tenant_running": 99, "keep_done": 60}])
def test_work_on_a_few_keys_reads_no_others(store, name, clock, statistics, planned, settings):
    def sql(statement):
        with postgres_of(store) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    @contextlib.contextmanager
    def system_named(role):
        """A connection's figures are sure to be counted only once it has ended."""
        with ActorSystem(f"{store}&application_name={name}{role}", clock=clock) as system:
            yield system
        its = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}{role}'"
        until(lambda: not sql(its))

    def rows_read():
        read = """SELECT (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes {0})
                       + (SELECT sum(seq_tup_read) FROM pg_stat_user_tables {0})"""
        return sql(read.format("WHERE schemaname = current_schema"))

    def the_usual(system, key):
        """With every statement that a connection keeps the plan of."""
        system.timers.set("q", key, delay=0)
        assert scanner.ask(Tick()).fired == 1
        system.backlog.publish("q", key, id="given")
        system.backlog.ack(system.backlog.claim("q", key))
        system.backlog.publish("q", key)
        system.backlog.ack(system.backlog.claim("q"))

    def the_rare(backlog, timers):
        for key in (None, "k1500", "k4999"):
            backlog.touch(batch := backlog.claim("q", key))
            backlog.fail(batch, delay=0)
            backlog.fail(backlog.claim("q", batch.key), GiveUp("no"))
        backlog.ack(backlog.claim("q", "k4998"))
        backlog.claim("q", "k4997", lease=1)
        clock.advance(2)
        backlog.ack(backlog.claim("q"))
        id = backlog.publish("q", "k4996")
        assert backlog.get("q", "k4996", id) and backlog.cancel("q", "k4996", id)
        assert backlog.retry("q") == 3 and backlog.purge("q", "k4995") == 2
        assert timers.flush("q", "k4994") and timers.cancel("q", "k4993")

    with system_named("worker") as system:
        system.backlog.configure("q", **settings)
        scanner = system.spawn(ShardScanner())
        scanner.ask(Pause())
        if statistics == "of an empty table":
            sql("ANALYZE task_keys, queued_tasks, waiting_timers")
        if planned == "while it was empty":
            the_usual(system, "early")
        with system_named("producer") as producer:
            producer.backlog.publish_many(Entry("q", f"k{n % 5000}") for n in range(7000))
            producer.timers.set_many(Timer("q", f"k{n}", delay=3600) for n in range(5000))
        if statistics == "current":
            sql("ANALYZE task_keys, queued_tasks, waiting_timers")
        before = rows_read()
        the_usual(system, "late")
        the_rare(system.backlog, system.timers)
    assert rows_read() - before < 1500
