"""The store in PostgreSQL, when its server fails over, is full, hangs or refuses."""

import random
import select
import time

import psycopg
import pytest
from helpers import Gate, in_thread, until
from inside import postgres_of
from servers import Postgres, Proxy, pgbouncer

from tickwright.actors import ActorSystem, BacklogWorker, Outbox, OutboxRelay, ShardScanner
from tickwright.messages import Entry, StoreUnavailable, Tick


@pytest.fixture
def kind():
    return "postgres"


def fire_and_claim(system, payload):
    system.timers.set("q", "k", delay=0, payload=payload)
    system.timers.flush("q", "k")
    return system.backlog.claim("q")


def test_ids_and_fences_rise_on_a_standby_that_lagged(stack):
    primary = stack(Postgres())
    with ActorSystem(primary.url) as system:
        system.timers.stats()
        (standby := stack(Postgres(standby_of=primary))).promote()
        before = []
        for number in range(40):
            before.append(fire_and_claim(system, number))
            system.backlog.ack(before[-1])
    with ActorSystem(standby.url) as system:
        after = fire_and_claim(system, "new")
    assert after.fence > before[-1].fence and after[0].id not in {old[0].id for old in before}


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_key_keeps_its_order_in_a_copy_without_sequences(
    stack, postgres_server, store, is_pooled
):
    with ActorSystem(store) as system:
        system.backlog.publish_many(Entry("q", "k", number) for number in range(3))
        old = system.backlog.claim("q")
        system.backlog.fail(old, delay=0)
    with postgres_of(store) as connection:
        connection.execute("ALTER SEQUENCE numbers RESTART WITH 1")
    if is_pooled:
        store = store.replace(postgres_server.url, stack(pgbouncer(postgres_server, connections=2)))
    with ActorSystem(store) as system:
        system.backlog.publish("q", "k", 3)
        batch = system.backlog.claim("q")
        assert batch.fence > old.fence and batch[0].payload == 0
        assert [task.payload for task in system.backlog.list("q")] == [0, 1, 2, 3]


def test_a_write_is_confirmed_though_its_notify_fails(stack, caplog):
    server = stack(Postgres())
    server.run("CREATE ROLE app LOGIN; GRANT CREATE ON DATABASE postgres TO app")
    server.run("REVOKE EXECUTE ON FUNCTION pg_notify FROM PUBLIC")
    with ActorSystem(server.url.replace("test@", "app@")) as system:
        for _ in range(2):
            system.backlog.publish("q", "k")
        assert system.backlog.stats()["q"].depth == 2
    assert caplog.text.count("gives no wake-ups") == 1


def test_a_node_that_is_cut_off_in_a_large_claim_blocks_nobody(stack, postgres_server, store):
    healthy, done = stack(ActorSystem(f"{store}&timeout=2")), []
    healthy.backlog.configure("q", fair=True)
    healthy.backlog.publish_many(Entry("q", f"k{n % 8}", "x" * 100_000) for n in range(64))
    proxy = stack(Proxy(postgres_server.port))
    url = store.replace(f":{postgres_server.port}", f":{proxy.port}")
    frozen = stack(ActorSystem(f"{url}&timeout=2"))
    with Gate() as network:

        def cut_off_at_the_payloads(reply):
            if b"78" * 500 in reply:
                proxy.fault = network
                network()

        proxy.on_reply = cut_off_at_the_payloads
        frozen.spawn(BacklogWorker("q", list, lease=3))
        network.wait()
        healthy.spawn(BacklogWorker("q", done.extend))
        until(lambda: len(done) == 64, 30)


def test_an_acknowledgement_holds_no_key_while_it_waits_for_an_earlier_key(stack):
    server = stack(Postgres())
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    lock = "SELECT FROM tickwright.task_keys WHERE key = %s FOR UPDATE NOWAIT"
    with ActorSystem(server.url) as system, psycopg.connect(server.url) as publisher:
        system.backlog.publish_many(Entry("q", key) for key in "aab")
        a, b = (system.backlog.claim("q", key) for key in "ab")
        publisher.execute(lock, ["\ta"])
        both = {"\ta": a.fence, "\tb": b.fence}  # as a worker sends them, in one call
        acknowledging = in_thread(system._link.store.backlog.acknowledge, "q", both)
        until(lambda: acknowledging.done() or server.run(waiting))
        publisher.execute(lock, ["\tb"])
        publisher.rollback()
        assert list(acknowledging.result(10)) == ["\tb"]
        assert system.backlog.ack(a) == 0


@pytest.mark.parametrize("between", ["nothing", "a claim by name", "many queues"])
def test_a_key_that_is_being_published_to_is_passed_over_only_once(stack, between):
    server = stack(Postgres())
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with ActorSystem(server.url) as system, psycopg.connect(server.url) as publisher:
        for key in ("first", "busy", "next", "named", "last"):
            system.backlog.publish("q", key)
        assert system.backlog.claim("q").key == "first"
        publisher.execute("SELECT FROM tickwright.task_keys WHERE key = %s FOR UPDATE", ["\tbusy"])
        assert system.backlog.claim("q").key == "next"
        if between == "a claim by name":
            assert system.backlog.claim("q", "named")
        for number in range(300 if between == "many queues" else 0):
            assert system.backlog.claim(f"other-{number}") is None
        claiming = in_thread(system.backlog.claim, "q")
        until(lambda: claiming.done() or server.run(waiting))
        publisher.rollback()
        assert claiming.result(10).key == "busy"


def test_a_backlog_of_mixed_calls_is_relayed_without_a_deadlock(stack):
    server, choose = stack(Postgres(deadlock_timeout="50ms")), random.Random(1).randrange
    (outbox := Outbox(server.url)).create()
    with psycopg.connect(server.url) as connection:
        for number in range(1500):
            calls, key = outbox.within(connection), str(choose(200))
            calls.publish("q", key, number)
            calls.set("q", key, delay=3600)
    with ActorSystem(server.url) as system:
        ran = []
        system.spawn(BacklogWorker("q", ran.extend))
        system.spawn(OutboxRelay(outbox))
        until(lambda: len(ran) == 1500, 60)
    until(lambda: server.run("SELECT sum(numbackends) FROM pg_stat_database") == [(1,)])
    assert server.run("SELECT sum(deadlocks) FROM pg_stat_database") == [(0,)]


def test_a_call_has_one_deadline_for_its_place_in_line_and_all_its_steps(
    stack, postgres_server, store
):
    proxy = stack(Proxy(postgres_server.port))
    url = store.replace(f":{postgres_server.port}", f":{proxy.port}")
    system = stack(ActorSystem(f"{url}&timeout=1&connections=1"))
    system.timers.set("q", "k", delay=9)

    def seconds_until_it_fails():
        began = time.monotonic()
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "k")
        return time.monotonic() - began

    with Gate() as network:
        proxy.fault = network
        calls = [in_thread(seconds_until_it_fails) for _ in range(12)]
        # To open a connection, libpq takes no less than two seconds to give up.
        assert max(call.result(30) for call in calls) < 1 + 2 + 2


def test_at_max_connections_calls_wait_for_the_pools_own(stack):
    server = stack(Postgres(max_connections=5, superuser_reserved_connections=0))
    system = stack(ActorSystem(server.url))
    system.backlog.publish("q", "k")
    with pytest.raises(psycopg.OperationalError, match="too many"):
        while True:
            stack(psycopg.connect(server.url))
    calls = [in_thread(system.backlog.publish, "q", str(number)) for number in range(40)]
    assert all(call.result(30) for call in calls)


@pytest.mark.parametrize("how", ["a write is refused", "a file can't grow"])
def test_health_shows_a_full_disk(system, store, how):
    system.backlog.publish("q", "k")
    assert system.health().ok
    table, event = ("task_keys", "INSERT") if "write" in how else ("tickwright_store", "UPDATE")
    with postgres_of(store) as connection:
        connection.execute(
            "CREATE FUNCTION is_full() RETURNS trigger LANGUAGE plpgsql AS"
            " $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;"
            f"CREATE TRIGGER is_full BEFORE {event} ON {table} EXECUTE FUNCTION is_full()"
        )
    if "write" in how:
        with pytest.raises(StoreUnavailable):
            system.backlog.publish("q", "another")
    assert "No space left" in str(system.health().problems)


def test_health_needs_room_for_a_file(stack):
    server = stack(Postgres(temp_file_limit="64kB"))  # which fails the write as a full disk would
    (system := stack(ActorSystem(server.url))).backlog.publish("q", "k")
    assert "temporary file" in str(system.health().problems)


def test_it_works_without_poll_as_on_windows(monkeypatch, new_system):
    monkeypatch.delattr(select, "poll")
    system, ran = new_system(clock=None), []
    system.spawn(BacklogWorker("q", ran.append, interval=3600))
    scanner = system.spawn(ShardScanner())
    new_system(clock=None).timers.set("q", "k", delay=0)
    scanner.ask(Tick())
    until(lambda: ran)
