"""`tickwright run` and what else an operator needs."""

import json
import logging
import subprocess
import textwrap

import functions
import pytest
from helpers import WITH_SUPPORT, Gate, Process, all_stores, command, get, run_python, until
from servers import Proxy, free_port

from tickwright.actors import BacklogWorker, Outbox, TaskContext, TaskWorker, task
from tickwright.messages import Entry, InvalidType, StepFailed

JOBS = """
    import logging, os
    from tickwright.actors import Actor, BacklogWorker

    class Fragile(Actor):
        def on_receive(self, message):
            if os.path.exists("break"):
                raise KeyError("broken")

    def setup(system):
        for queue in ("pdf", "mail", "other"):
            system.spawn(BacklogWorker(queue, lambda batch: None), name=queue)
        system.spawn(Fragile(), name="fragile", tick=3600, max_restarts=0)

    def with_logging(system):
        logging.basicConfig(level=logging.INFO, format="MINE %(message)s")
"""


@pytest.fixture
def run(tmp_path, store, stack):
    (tmp_path / "jobs.py").write_text(textwrap.dedent(JOBS))

    def run(*options, target="jobs:setup", store=store, node="n"):
        words = ["tickwright.cli", "run", target, "--store", store, "--node", node, *options]
        return stack(Process("-m", *words, cwd=tmp_path, stderr=subprocess.PIPE, env=WITH_SUPPORT))

    return run


def test_it_takes_only_the_queues_that_it_is_given(run, new_system):
    backlog = new_system(clock=None).backlog
    for queue in ("other", "pdf", "mail"):
        backlog.publish(queue, "k")
    run("--queues", "pdf,mail", "--concurrency", 2)
    until(lambda: list(backlog.stats()) == ["other"])
    assert backlog.list("other")[0].attempts == 0
    mistyped = run("--queues", "pfd", node="m")
    assert "Did you mean 'pdf'?" in mistyped.stderr.read() and mistyped.wait() == 1


def test_a_module_of_tasks_needs_no_setup_and_its_tasks_have_a_command(
    run, new_system, store, tmp_path
):
    def task(*words):
        return command("task", *words, "--store", store)

    system = new_system(clock=None)
    (tmp_path / "sums.py").write_text("from functions import add, die")
    done = system.enqueue(functions.add.bind(1, 2), id="three")
    dead, late = (
        system.enqueue(functions.die.bind("exit")),
        system.enqueue(functions.add.bind(1), delay=999),
    )
    assert "functions.add" in task("get", done.id).stdout
    run("--concurrency", 2, target="sums")
    assert json.loads(task("wait", "three", "--queue", "default", "--json").stdout)["result"] == 3
    assert (task("wait", dead.id).returncode, task("cancel", late.id).returncode) == (1, 0)
    assert "is cancelled already" in task("cancel", late.id).stderr
    assert "there is no task 'nope'" in task("get", "nope").stderr
    assert "needs a function that has @task" in run(target="jobs", node="m").stderr.read()


@all_stores
def test_workers_share_the_systems_concurrency_and_none_starves(new_system):
    system, running, most, ran = new_system(clock=None, concurrency=3), set(), [], []

    def handle(batch):
        running.add(batch)
        most.append(len(running))
        gate()
        ran.append(batch.queue)
        running.discard(batch)

    system.backlog.publish_many(Entry("busy", str(number)) for number in range(300))
    with Gate() as gate:
        system.spawn(BacklogWorker("busy", handle))
        until(lambda: len(running) == 3)
        system.backlog.publish("quiet", "k")
        system.spawn(BacklogWorker("quiet", handle))
    until(lambda: len(ran) == 301)
    assert max(most) == 3 and ran.index("quiet") < 100
    with pytest.raises(InvalidType, match="queues"):
        new_system(queues="pdf")


def test_its_probes_outlast_the_store_and_it_exits_once_it_has_failed(run, own_redis, tmp_path):
    with Proxy(own_redis.port) as proxy:
        address = f"127.0.0.1:{free_port()}"
        node = run("--health", address, store=proxy.url)
        until(lambda: get(f"http://{address}/ready") == "ok\n")
        assert command("health", "--store", own_redis.url).returncode == 0
        proxy.fault = lambda request: "before"
        until(lambda: get(f"http://{address}/live") == "degraded\n")
        assert (get(f"http://{address}/ready"), get(f"http://{address}/")) == ("degraded\n", "404")
        proxy.fault = lambda request: None
        (tmp_path / "break").touch()
        sent = command("send", "n", "fragile", "interval", "50ms", "--store", own_redis.url)
        assert sent.stdout == "Done.\n"
        assert node.wait(30) == 1 and "node n has failed: fragile" in node.stderr.read()
    unwell = command("health", "--store", own_redis.url, "--json")
    assert (unwell.returncode, json.loads(unwell.stdout)["problems"]) == (1, ["no node is running"])


def test_it_leaves_a_projects_logging_alone(run):
    node = run(target="jobs:with_logging")
    assert node.stderr.readline() == "MINE node n runs no actor\n"


def test_a_queue_that_nobody_knows_is_told_of_with_the_near_ones(system, store):
    system.backlog.publish("tasks.mail", "k")
    for words in (["pause"], ["dead"], ["list"], ["retry", "--all"]):
        result = command("backlog", *words, "mail", "--store", store)
        assert result.returncode == 1 and "Did you mean 'tasks.mail'?" in result.stderr
    assert system.backlog.all_settings() == {}
    result = command("backlog", "configure", "mail", "--running", 1, "--store", store)
    assert result.returncode == 0 and "Did you mean 'tasks.mail'?" in result.stderr
    assert command("backlog", "pause", "soon", "--new", "--store", store).returncode == 0


def test_status_counts_an_outbox_that_no_node_relays(system, store, tmp_path):
    system.timers.stats()
    Outbox(database := f"sqlite:///{tmp_path}/app.db").create()
    shown = command("status", "--store", store, "--database", database, "--json")
    assert json.loads(shown.stdout)["outbox"]["waiting"] == 0


@all_stores
def test_log_records_say_whose_work_it_is(system, clock, caplog):
    system.backlog.publish("q", "failing", id="one", tenant="t")
    system.backlog.publish("crashing", "k", id="two")
    system.spawn(BacklogWorker("q", lambda batch: 1 / 0, attempts=2))
    for _ in range(5):
        system.backlog.claim("crashing", lease=1, attempts=2)
        clock.advance(10)
    told = {
        (type(it.args[0]).__name__, it.queue, it.tenant, it.key, it.task_id, it.attempt)
        for it in caplog.records
        if it.levelno >= logging.WARNING
    }
    failing = ("q", "t", "failing", "one")
    assert told >= {("BatchFailed", *failing, 1), ("TaskDead", *failing, 2)}
    assert ("TaskDead", "crashing", "", "k", "two") in {each[:5] for each in told}
    assert ", task 'one'" in caplog.text and ", task 'two'" in caplog.text


def test_sentry_gets_each_failure_at_its_defaults(tmp_path):
    code = """
        import asyncio, json, sentry_sdk
        from tickwright.actors import ActorSystem, BacklogWorker, ManualClock
        from tickwright.hosts.sentry import Sentry
        from tickwright.messages import RetryAfter

        class Nowhere(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    print(json.dumps([event["exception"]["values"][-1]["type"], event.get("tags")]))

        def fail(batch):
            raise RetryAfter(3600) if batch.key == "later" else KeyError()

        async def fail_async(batch):
            raise IndexError()

        async def hang(batch):
            await asyncio.sleep(60)

        sentry_sdk.init("http://key@127.0.0.1:9/1", transport=Nowhere)
        with ActorSystem(clock=(clock := ManualClock()), middleware=[Sentry()]) as system:
            for queue, handler in (("plain", fail), ("async", fail_async)):
                system.spawn(BacklogWorker(queue, handler, attempts=1))
                system.backlog.publish(queue, "k", id="t", tenant="acme")
                clock.advance(0)
            system.backlog.publish("plain", "later")
            clock.advance(0)
        with ActorSystem(middleware=[Sentry()]) as system:
            system.spawn(BacklogWorker("slow", hang, attempts=1, timeout=0.1))
            system.backlog.configure("slow", keep_done=60)
            system.backlog.publish("slow", "k", id="t", tenant="acme")
            system.backlog.wait("slow", "k", "t", tenant="acme")
    """
    result = run_python(code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    events = map(json.loads, result.stdout.splitlines())
    tags = {"tenant": "acme", "key": "k", "task_id": "t", "attempt": 1}
    assert [
        (kind, {name.removeprefix("tickwright."): str(value) for name, value in its_tags.items()})
        for kind, its_tags in events
        if its_tags
    ] == [
        (kind, {"queue": queue} | {name: str(value) for name, value in tags.items()})
        for kind, queue in (
            ("KeyError", "plain"),
            ("IndexError", "async"),
            ("TimeoutError", "slow"),
        )
    ]


def test_a_workflow_is_steered_by_the_command(new_system, store):
    @task(attempts=1)
    def work(context: TaskContext) -> int:
        try:
            return context.step("divide", lambda by: 6 // by, context.receive("by"))
        except StepFailed:
            context.sleep("rest", 0)
            raise

    def steer(verb, *words):
        return command("task", verb, ref.id, *words, "--store", store)

    system = new_system(clock=None)
    system.spawn(TaskWorker([work]))
    ref = system.enqueue(work.bind())
    assert "is not JSON" in steer("send", "by", "zero").stderr
    steer("send", "unheard", "[1]")
    assert "unheard: [1]" in steer("get").stdout
    steer("send", "by", "0", "--signal-id", "a")
    assert steer("wait").returncode == 1 and "ZeroDivision" in steer("steps").stdout
    steps = json.loads(steer("steps", "--json").stdout)
    assert [(it["name"], it["state"]) for it in steps][:2] == [("by", "done"), ("divide", "failed")]
    assert "start_over" in steer("retry").stderr
    assert steer("retry", "--start-over").stdout == "Retried.\n"
