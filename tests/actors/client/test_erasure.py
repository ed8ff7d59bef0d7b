"""`system.erase`."""

import itertools
import json
import threading

import attrs
import pytest
from chats import Chat, complete
from helpers import Gate, all_stores, command, each_kind_of_store, until
from inside import leftovers

from tickwright.actors import (
    BacklogWorker,
    Outbox,
    OutboxRelay,
    Spot,
    SpotHost,
    TaskContext,
    TaskWorker,
    every,
    task,
)
from tickwright.messages import (
    AskTimeout,
    ClaimLost,
    Entry,
    GiveUp,
    InvalidValue,
    Pause,
    SendToSpot,
    StoreUnavailable,
    Timer,
)

NOTHING = dict.fromkeys(("spots", "timers", "tasks", "settings", "outbox"), 0)


@task(queue="flows")
def waits(context: TaskContext, words: str) -> None:
    context.step("note", lambda: words)
    context.receive("go")


@task(queue="flows")
def dies(words: str) -> None:
    raise GiveUp(words)


def fill(system, tenant):
    words, own = f"words of {tenant}", {"tenant": tenant}
    for id in (f"{tenant}:awake", f"{tenant}:asleep"):
        system.spots.ask(id, Chat.say.bind(words), start=Chat(), message_id="m", **own)
        system.spots.ask(id, Chat.texts.bind(), message_id="read")
    system.spots.ask(f"{tenant}:awake", Chat.prompt.bind(words))
    system.host.ask(SendToSpot(f"{tenant}:awake", lambda it: it.context.send("nobody", words)))
    system.spots.start_many({f"{tenant}:parked": Breeder()}, **own)
    system.spots.tell(f"{tenant}:parked", words)
    system.enqueue(waits.bind(words), id=f"flow of {tenant}", **own).send("unread", words)
    system.enqueue(waits.bind(words), delay=9999, unique=words, **own).send("early", words)
    system.enqueue(dies.bind(words), **own)
    system.backlog.publish("plain", words, words, **own)
    system.timers.declare(tenant[0], [Timer("plain", words, every=9999, payload=words, **own)])
    system.backlog.configure("plain", running=3, **own)
    system.backlog.pause("plain", **own)


def export_of(system, path):
    system.transfer.export(path)
    return path.read_text()


@attrs.define
class Breeder(Spot):
    """Each starts others, and publishes, as fast as it can."""

    @every(0.005)
    def breed(self, tick):
        self.context.send(f"acme:{tick.delivery_index % 8}", "secret", start=Breeder())
        self.context.publish("plain", "k", "secret")

    def on_message(self, message): ...


@all_stores
def test_no_byte_of_theirs_is_left_and_all_of_the_others(node, new_system, clock, tmp_path):
    a = node("a", [Chat], sleep_after=5)
    a.spawn(TaskWorker([waits, dies, complete]))
    for tenant in ("acme", "globex"):
        fill(a, tenant)
        clock.advance(10)
    a.spots.ask("acme:awake", Chat.fill.bind(2500))
    before = export_of(a, tmp_path / "dump").splitlines()
    counts = new_system().erase(tenant="acme")
    assert counts == {"spots": 3, "timers": 2, "tasks": 5, "settings": 2, "outbox": 0}
    after = export_of(a, tmp_path / "dump")
    assert "acme" not in after.lower() and '"2499"' not in after
    theirs = [line for line in before if "globex" in line and "acme" not in line]
    assert len(theirs) > 15 and set(theirs) <= set(after.splitlines())
    assert a.erase(tenant="acme") == NOTHING
    assert a.spots.ask("acme:awake", Chat.say.bind("anew"), start=Chat(), tenant="acme") == 1
    assert a.enqueue(complete.bind("anew"), tenant="acme").result().text == "ANEW"


@each_kind_of_store
def test_the_store_itself_keeps_nothing(node, clock, store):
    a = node("a", [Chat])
    a.spawn(TaskWorker([waits, dies, complete]))
    fill(a, "acme")
    a.spots.ask("acme:awake", Chat.fill.bind(2500))
    clock.advance(2)
    a.erase(tenant="acme")
    harmless = {"named_records", "records", "space", "spaces", "receipt", "news"}
    assert set(leftovers(store)) <= harmless


@each_kind_of_store
def test_it_holds_while_their_spots_and_tasks_run_and_send(new_system, tmp_path):
    @task(queue="chain")
    def chain(words: str) -> None:
        nodes[0].enqueue(chain.bind(words), tenant="acme")
        nodes[0].spots.tell("acme:0", words, start=Breeder(), tenant="acme")
        runs.release()

    nodes, runs = [new_system(clock=None) for _ in range(2)], threading.Semaphore(0)
    nodes[0].spawn(TaskWorker([chain]))
    for each in nodes:
        each.spawn(SpotHost([Breeder], durable=True))
        each.spawn(BacklogWorker("plain", lambda batch: None))
    client = new_system(clock=None)
    client.enqueue_many([chain.bind("secret")] * 4, tenant="acme")
    assert all(runs.acquire(timeout=20) for _ in range(50))
    until(lambda: len(client.spots.list(tenant="acme")) == 8)
    assert client.erase(tenant="acme")["spots"] >= 8
    for each in nodes:
        each.stop()
    dump = export_of(client, tmp_path / "dump")
    assert "acme" not in dump and "secret" not in dump


@each_kind_of_store
def test_a_handler_that_runs_on_can_store_nothing(node, new_system, clock, tmp_path):
    def go_on(gate, tenant):
        gate()
        for call in (
            lambda: a.enqueue(complete.bind("secret"), tenant=tenant),
            lambda: a.timers.set("q", "secret", delay=5, tenant=tenant),
            lambda: a.spots.tell("new", "secret", start=Chat(), tenant=tenant),
            lambda: a.spots.broadcast("c", "secret"),
        ):
            with pytest.raises(ClaimLost, match="erased"):
                call()
        refused.release()
        return "secret"

    @task
    def slow(context: TaskContext) -> str:
        return go_on(gate, context.tenant)

    a, refused = node("a", [Chat]), threading.Semaphore(0)
    a.spawn(TaskWorker([slow]))
    with Gate() as gate:
        a.enqueue(slow.bind(), tenant="acme")
        a.spots.start("c", Chat(), tenant="acme")
        a.host.tell(SendToSpot("c", lambda _: go_on(gate, "acme")))
        gate.wait(), gate.wait()
        assert new_system().erase(tenant="acme") == NOTHING | {"spots": 1, "tasks": 1}
    assert refused.acquire(timeout=20) and refused.acquire(timeout=20)
    clock.advance(60)
    assert "secret" not in export_of(a, tmp_path / "dump")


def test_it_can_be_cut_short_at_any_step_and_repeated(node, new_system, clock, tmp_path):
    a, client = node("a", [Chat]), new_system()
    a.spawn(TaskWorker([waits, dies, complete]))
    fill(a, "acme")
    clock.advance(2)
    database, cuts = client._link.store._database, 0
    write = database.write
    for allowed in itertools.count():
        left = itertools.count(allowed, -1)

        def failing(*args, left=left, **options):
            if next(left) <= 0:
                raise StoreUnavailable("cut short")
            return write(*args, **options)

        database.write = failing
        try:
            client.erase(tenant="acme")
            break
        except StoreUnavailable:
            cuts += 1
    assert cuts > 10 and "acme" not in export_of(a, tmp_path / "dump")


def test_their_calls_leave_the_relays_outboxes(new_system, db, tmp_path):
    (tmp_path / "app.db").symlink_to(db.address)
    outbox, a = (
        Outbox(f"sqlite:///{tmp_path}/app.db" if db.is_sqlite else db.address),
        new_system(),
    )
    outbox.create()
    a.spawn(OutboxRelay(outbox)).ask(Pause())
    for tenant in ("ac\tme", "globex"):
        calls = outbox.within(db.connection)
        calls.publish_many([Entry("q", "k", "ac\tme", tenant=tenant)] * 150)
        calls.enqueue(complete.bind("x"), tenant=tenant)
        calls.set("q", "k", delay=5, tenant=tenant)
        calls.signal("flow", "go", queue="flows", tenant=tenant)

    until(a.nodes.list)
    assert new_system().erase(tenant="ac\tme") == NOTHING | {"outbox": 153}
    assert outbox.stats().waiting == 153
    assert new_system(outbox=outbox).erase(tenant="globex")["outbox"] == 153


def test_a_node_that_is_silent_is_named_and_one_that_has_died_is_not_waited_for(system, store):
    role = json.dumps({"box": "nobody reads it", "types": [], "draining": False})
    system._link.store.nodes.beat("frozen", "boot", "", 10**9, role, "{}")
    with pytest.raises(AskTimeout, match="node 'frozen'"):
        system.erase(tenant="acme", timeout=0.01)
    system.clock.advance(1001)
    assert system.erase(tenant="acme") == NOTHING


def test_the_default_tenant_is_refused(system):
    with pytest.raises(InvalidValue, match="default tenant"):
        system.erase(tenant="")


def test_the_command_asks_first(system, store):
    system.backlog.publish("q", "k", tenant="acme")
    assert command("erase", "acme", "--store", store, input="n\n").returncode != 0
    assert system.backlog.stats()["q"].depth == 1
    erased = command("erase", "acme", "--store", store, "--yes", "--json")
    assert json.loads(erased.stdout) == NOTHING | {"tasks": 1}
