"""The two promises, against the code of the releases themselves."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest
from helpers import Process, in_thread, run_python
from releases import FORMAT_1, FORMAT_2, check_out
from servers import Proxy

from tickwright.actors import ActorSystem, ShardScanner
from tickwright.messages import StoreMismatch, StoreUnavailable, Tick

released_stores = pytest.mark.parametrize(
    ("commit", "kind"),
    [
        *((FORMAT_1, kind) for kind in ("sqlite", "redis", "cluster")),
        *((FORMAT_2, kind) for kind in ("sqlite", "redis", "cluster", "postgres")),
    ],
)
BIG = "x" * 400_000
# It runs each line that it is sent, and prints the outcome. Its clock stands where ours begins.
OLD_PROCESS = """
import json, sys
import attrs
from tickwright.actors import *
from tickwright.messages import *

@attrs.define
class Room(Spot):
    def on_message(self, message):
        return message

clock, BIG = ManualClock(), "x" * 400_000
system = ActorSystem(sys.argv[1], clock=clock, node="veteran")
timers, backlog = system.timers, system.backlog
for line in sys.stdin:
    try:
        print(json.dumps(eval(line), default=repr), flush=True)
    except TickwrightError as error:
        print(json.dumps(f"raised {type(error).__name__}: {error}"), flush=True)
"""
# Opens the store in one child after another. Each is killed one step further into the upgrade.
KILLED_AT_EVERY_STEP = """
    import itertools, os, signal, sys
    from tickwright.actors import ActorSystem, ManualClock
    from tickwright.stores.migrations.sql import Mover
    from tickwright.stores.redis.server import Server

    step, run, steps = Mover.step, Server._run, itertools.count()

    def die_if(condition):
        if condition:
            os.kill(os.getpid(), signal.SIGKILL)

    def sql_step(mover, transaction):
        more = step(mover, transaction)
        transaction.ask("SELECT 1").value
        die_if(next(steps) == min(child, 1))  # before it commits
        return more

    def redis_call(server, client, script, lane, args, shards):
        reply = run(server, client, script, lane, args, shards)
        if script == "upgrade":
            die_if(args[0] == "begin" and lane == child)
            die_if(args[0] == "take" and reply[1] and next(steps) == 1)
        return reply

    Mover.step, Server._run = sql_step, redis_call
    for child in itertools.count():
        if not os.fork():
            ActorSystem(sys.argv[1], clock=ManualClock()).timers.stats()
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            print(child)
            sys.exit(status)
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {it: check_out(it, tmp_path_factory.mktemp("release")) for it in (FORMAT_1, FORMAT_2)}


@pytest.fixture
def start_old(releases, commit, store):
    with contextlib.ExitStack() as stack:

        def start():
            options = {"stdin": subprocess.PIPE, "env": releases[commit]}
            process = stack.enter_context(Process("-c", OLD_PROCESS, store, **options))

            def call(line):
                print(line, file=process.stdin, flush=True)
                answer = json.loads(process.stdout.readline())
                if "hash value is not an integer" in str(answer):
                    pytest.skip("that release does not run on Redis 7.2.4")
                return answer

            return call

        yield start


@pytest.fixture
def old(start_old):
    """An old process that has used each kind of call, and so has its scripts in Redis."""
    old = start_old()
    old("timers.set_many(Timer('w', str(n), delay=0) for n in range(200))")
    old("timers.flush('w', '0'), backlog.ack(backlog.claim('w')), timers.cancel('w', 'k')")
    assert old("backlog.purge(tenant='')") == 199
    return old


def fill(old, commit):
    headers = ", headers={'n': str(n)}" * (commit == FORMAT_2)
    for line in (
        f"timers.set_many(Timer('t', str(n), delay=999, tenant=f't{{n % 3}}'{headers})"
        " for n in range(1200))",
        f"backlog.publish_many(Entry('q', str(n % 600), n, id=str(n){headers})"
        " for n in range(1500))",
        "[backlog.publish('q', 'big', [n, BIG]) for n in range(5)]",
        "[backlog.publish('d', 'k', n, id=str(n)) for n in range(3)]",
        "[backlog.fail(backlog.claim('d', attempts=1, limit=1), f'n\\xe9\\t{n}')"
        " for n in range(3)]",
        "backlog.publish('twice', 'k', 'first', id='x'), clock.jump(601)",
        "backlog.publish('twice', 'k', 'second', id='x')",
    ):
        assert "raised" not in str(old(line))


def check_all_is_there(system, commit):
    backlog, has_headers = system.backlog, commit == FORMAT_2
    timers = system.timers.list(tenant="t1", limit=1000)
    assert sorted(int(timer.key) for timer in timers) == list(range(1, 1200, 3))
    assert all(timer.headers == ({"n": timer.key} if has_headers else {}) for timer in timers)
    assert {name: (it.depth, it.dead) for name, it in backlog.stats().items()} == {
        "q": (1505, 0),
        "d": (0, 3),
        "twice": (2, 0),
    }
    assert [(t.id, t.error) for t in backlog.dead("d")] == [(str(n), f"né\t{n}") for n in range(3)]
    first, second = backlog.claim("twice")
    assert (first.id, first.payload, second.payload) == ("x", "first", "second")
    assert backlog.get("twice", "k", second.id).payload == "second"
    assert [task.payload for task in backlog.claim("q", "big")] == [[n, BIG] for n in range(5)]
    for key in (0, 299, 599):
        assert [(task.id, task.payload, task.headers) for task in backlog.claim("q", str(key))] == [
            (str(n), n, {"n": str(n)} if has_headers else {}) for n in range(key, 1500, 600)
        ]


@released_stores
@pytest.mark.thorough
def test_an_upgrade_that_is_killed_at_every_step_loses_nothing(old, commit, store, system):
    fill(old, commit)
    killed = run_python(KILLED_AT_EVERY_STEP, store)
    assert (killed.returncode, killed.stderr) == (0, "") and int(killed.stdout) > 5
    check_all_is_there(system, commit)


@pytest.mark.thorough
@released_stores
def test_processes_upgrade_a_store_at_once(old, commit, store, system):
    code = """
        import sys
        from tickwright.actors import ActorSystem, ManualClock

        print(ActorSystem(sys.argv[1], clock=ManualClock()).backlog.stats()["q"].depth)
    """
    fill(old, commit)
    runs = [in_thread(run_python, code, store) for _ in range(3)]
    assert [(run.result().stdout, run.result().stderr) for run in runs] == [("1505\n", "")] * 3
    check_all_is_there(system, commit)


@pytest.mark.parametrize(("commit", "kind"), [(FORMAT_2, "postgres")])
def test_an_upgrade_that_begins_as_the_store_is_opened_is_finished(
    old, commit, store, new_system, postgres_server, stack
):
    def through_a_proxy(fault):
        (proxy := stack(Proxy(postgres_server.port))).fault = fault
        return new_system(store.replace(f":{postgres_server.port}", f":{proxy.port}"))

    def let_another_begin(request):
        if b"SELECT format FROM" in request and others:
            with pytest.raises(StoreUnavailable):
                others.pop().backlog.stats()

    fill(old, commit)
    others = [through_a_proxy(lambda request: b"key_0" in request and "before")]
    assert through_a_proxy(let_another_begin).backlog.stats()["q"].depth == 1505
    assert not others


@released_stores
def test_a_store_is_left_alone_while_an_old_node_runs(old, store, clock):
    old("system.start(), system.spawn(SpotHost([Room], durable=True))")
    assert old("system.spots.ask('room', 1, start=Room())") == 1
    with pytest.raises(StoreMismatch, match="stop the node 'veteran'"):
        ActorSystem(store, clock=clock).timers.stats()
    assert old("backlog.publish('q', 'k', id='late'), system.spots.ask('room', 2)") == ["late", 2]
    old("system.stop()")
    with ActorSystem(store, clock=clock) as system:
        assert system.backlog.claim("q")[0].id == "late"


@pytest.mark.thorough
@released_stores
def test_after_the_upgrade_an_old_process_writes_nothing(old, start_old, new_system, clock):
    old("system.start(), system.spawn(SpotHost([Room], durable=True))")
    old("system.spots.ask('room', 1, start=Room()), system.spots.tell('room', 2)")
    old("timers.set('q', 'k', delay=9999)")
    old("backlog.publish('q', 'held'), (held := backlog.claim('q'))")
    clock.jump(60)  # as if it were frozen, so that its lease has run out
    system = new_system()
    system.spawn(ShardScanner()).ask(Tick())
    for write in (
        "timers.set('q', 'late', delay=0)",
        "timers.cancel('q', 'k')",
        "backlog.publish('q', 'held')",
        "backlog.publish('new', 'late', id='x')",
        "backlog.ack(held)",
        "backlog.purge(tenant='')",
        "system.spots.tell('room', 3)",
        "system.spots.tell('late', 3, start=Room())",
    ):
        assert str(old(write)).startswith("raised"), write
    assert start_old()("timers.stats()").startswith("raised Store")
    assert [timer.key for timer in system.timers.list()] == ["k"]
    assert {name: it.depth for name, it in system.backlog.stats().items()} == {"q": 1}
    system.backlog.publish("new", "late", id="x")
    assert system.backlog.get("new", "late", "x")
    assert [spot.id for spot in system.spots.list()] == ["room"]


@pytest.mark.parametrize("commit", [FORMAT_1, FORMAT_2])
@pytest.mark.thorough
def test_the_examples_of_the_old_manuals_still_run(commit, tmp_path):
    folder = Path(check_out(commit, tmp_path / "release")["PYTHONPATH"], "tickwright")
    # The tutorial's examples are the files of a project, and no one program.
    for page in {folder / "README.md", *folder.glob("docs/*.md")} - {folder / "docs/tutorial.md"}:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            (tmp_path / page.stem).mkdir()
            result = run_python("\n".join(blocks), cwd=tmp_path / page.stem)
            assert (result.returncode, result.stderr) == (0, ""), page.name
