"""The two promises, against the code of the format-1 release itself."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest
from helpers import Process, in_thread, run_python
from inside import leftovers
from releases import FORMAT_1, FORMAT_2, check_out

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import GiveUp, Tick, Timer

released_stores = pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster"])
BIG = "x" * 10_000
# It runs each line that it is sent, and prints the outcome. Its clock stands where ours begins.
OLD_PROCESS = """
import json, sys
from tickwright.actors import *
from tickwright.messages import *
from tickwright.stores.contract import FORMAT

assert FORMAT == 1
clock = ManualClock()
system = ActorSystem(sys.argv[1], clock=clock)
timers, backlog = system.timers, system.backlog
for line in sys.stdin:
    try:
        print(json.dumps(eval(line), default=repr), flush=True)
    except StoreError as error:
        print(json.dumps(f"raised {type(error).__name__}"), flush=True)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out(FORMAT_1, tmp_path_factory.mktemp("release"))


@pytest.fixture
def start_old(release, store):
    with contextlib.ExitStack() as stack:

        def start():
            process = Process("-c", OLD_PROCESS, store, stdin=subprocess.PIPE, env=release)
            stack.enter_context(process)

            def call(line):
                print(line, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            return call

        yield start


@pytest.fixture
def old(start_old):
    """A format-1 process that has used each kind of call, and so has its scripts in Redis."""
    old = start_old()
    old("(scanner := system.spawn(ShardScanner())).ask(Pause())")
    old("timers.set_many(Timer('w', str(n), delay=0) for n in range(200)), scanner.ask(Tick())")
    old("backlog.ack(backlog.claim('w')), timers.cancel('w', 'k'), backlog.purge(tenant='')")
    return old


@released_stores
def test_old_and_new_share_a_store_through_a_rolling_deploy(old, start_old, system, store, clock):
    old("backlog.publish('q', 'held', 1), (held := backlog.claim('q'))")
    timers, backlog = system.timers, system.backlog
    timers.set("q", "new", delay=0, tenant="t", payload=BIG)
    timers.set("q", "cancelled", delay=0, tenant="t")
    assert start_old()("timers.stats()") == "raised StoreMismatch"

    assert old("timers.set('q', 'old', delay=9, tenant='t')") is True
    assert old("timers.cancel('q', 'cancelled', tenant='t')") is True
    assert old("timers.get('q', 'new', tenant='t').payload") == BIG
    assert [timer.key for timer in timers.list(tenant="t")] == ["new", "old"]
    assert (backlog.claim("q"), old("backlog.ack(held)")) == (None, 0)
    assert old("scanner.ask(Tick()).fired") == 1
    backlog.fail(backlog.claim("q"), delay=0)
    assert old("(batch := backlog.claim('q')).attempt, batch[0].payload") == [2, BIG]
    assert old("backlog.ack(batch)") == 0
    assert (backlog.purge(tenant="t"), backlog.stats()) == (1, {})
    clock.jump(8 * 86400)
    system.spawn(ShardScanner()).ask(Tick())
    assert set(leftovers(store)) <= {"begun"}  # which goes with the queue's next batch


@released_stores
def test_an_old_process_works_on_in_a_queue_that_is_steered(old, system, clock):
    backlog = system.backlog
    old("backlog.publish('q', 'dies', 0), backlog.fail(backlog.claim('q', attempts=1))")
    held = old("backlog.publish('q', 'held', 1, tenant='t'), (held := backlog.claim('q'))")[0]
    backlog.configure("q", fair=True, tenant_running=1, keep_done=60)
    old("backlog.publish('q', 'old', 2, tenant='t'), backlog.publish('q', 'old', 3, tenant='u')")
    assert backlog.get("q", "held", held, tenant="t").state == "running"
    assert [task.payload for task in backlog.list("q", key="dies")] == [0]
    assert (backlog.claim("q").tenant, backlog.claim("q")) == ("u", None)
    assert old("backlog.ack(held)") == 0
    clock.jump(120)  # it can't tell the others that its lease has ended
    assert {backlog.claim("q")[0].payload for _ in range(2)} == {2, 3}


@released_stores
def test_headers_pass_through_an_old_process(old, system):
    system.timers.set("q", "k", delay=0, payload={"n": 1}, headers={"request": "r1"})
    system.backlog.pause("q")  # which binds only new nodes
    assert old("scanner.ask(Tick()).fired") == 1
    assert old("(batch := backlog.claim('q', attempts=1))[0].payload") == {"n": 1}
    assert old("backlog.fail(batch), backlog.retry('q')") == [0, 1]
    system.backlog.resume("q")
    batch = system.backlog.claim("q")
    assert batch[0].headers == {"request": "r1"}
    system.backlog.fail(batch, GiveUp("never"))
    assert old("[task.error for task in backlog.dead('q')]") == ["never"]


def test_the_release_refuses_only_an_export_that_it_cannot_read(old, system, tmp_path):
    system.backlog.publish("q", "k")
    system.transfer.export(tmp_path / "plain")
    system.backlog.publish("q", "k", headers={"a": "b"})
    system.transfer.export(tmp_path / "new")
    assert old(f"system.transfer.load('{tmp_path}/plain')") == {"entry": 1}
    assert old(f"system.transfer.load('{tmp_path}/new')") == "raised StoreMismatch"


@released_stores
def test_a_day_later_an_old_process_fails_rather_than_do_harm(old, system, clock):
    old("timers.set_many(Timer('q', str(n), delay=n, tenant=f't{n % 3}') for n in range(9000))")
    system.timers.stats()
    clock.jump(86400)
    system.timers.set("q", "big", delay=0, tenant="t1", payload=BIG)
    assert len(system.timers.list(tenant="t1", limit=10_000)) == 3001
    assert old("timers.flush('q', 'big', tenant='t1')") == "raised StoreError"
    was_set = old("timers.set('q', 'late', delay=0, tenant='t2')") is True
    assert system.backlog.purge(tenant="t2") == 3000 + was_set

    seen = []
    system.spawn(ShardScanner()).ask(Tick())
    system.spawn(BacklogWorker("q", seen.extend))
    clock.advance(0)
    assert len(seen) == 6001 and [task.payload for task in seen if task.payload] == [BIG]


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_processes_upgrade_a_store_at_once(old, system, store):
    code = """
        import sys
        from tickwright.actors import ActorSystem

        ActorSystem(sys.argv[1]).backlog.publish("q", "k")
    """
    old("backlog.publish('q', 'k')")
    runs = [in_thread(run_python, code, store) for _ in range(4)]
    assert [run.result().stderr for run in runs] == [""] * 4
    assert system.backlog.stats()["q"].depth == 5


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_the_old_release_imports_todays_export(system, start_old, new_system, new_store, tmp_path):
    source = new_system(new_store())
    source.timers.set_many([Timer("q", "k", delay=9, tenant="t", payload=BIG)])
    source.transfer.export(tmp_path / "all.jsonl")
    old = start_old()
    assert old(f"system.transfer.load({str(tmp_path / 'all.jsonl')!r})") == {"timer": 1}
    assert old("timers.get('q', 'k', tenant='t').payload") == BIG


@pytest.mark.parametrize("commit", [FORMAT_1, FORMAT_2])
def test_the_examples_of_the_old_manuals_still_run(commit, tmp_path):
    folder = Path(check_out(commit, tmp_path / "release")["PYTHONPATH"], "tickwright")
    # The tutorial's examples are the files of a project, and no one program.
    for page in {folder / "README.md", *folder.glob("docs/*.md")} - {folder / "docs/tutorial.md"}:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            (tmp_path / page.stem).mkdir()
            result = run_python("\n".join(blocks), cwd=tmp_path / page.stem)
            assert (result.returncode, result.stderr) == (0, ""), page.name


SIGNATURES = """
    import importlib, inspect, json
    from tickwright.actors import Actor, ActorSystem

    system, found = ActorSystem(), {}
    parts = ("timers", "backlog", "spots", "nodes", "idle", "quarantine", "transfer")
    owners = {"system": system} | {part: getattr(system, part) for part in parts}
    for layer in ("messages", "stores", "actors"):
        package = importlib.import_module(f"tickwright.{layer}")
        owners |= {name: getattr(package, name) for name in package.__all__}
    owners |= {"ref": system.spawn(Actor()), "group": system.supervisor("group")}
    for title, owner in owners.items():
        members = {name: getattr(owner, name, None) for name in dir(owner) if name[0] != "_"}
        for name, member in {"": owner, **members}.items():
            try:
                given = inspect.signature(member).parameters.values()
            except (TypeError, ValueError):  # not for calling, as a twin on its class was
                found[f"{title}.{name}"] = None
                continue
            found[f"{title}.{name}"] = [[p.name, p.kind.name, p.default is p.empty] for p in given]
    print(json.dumps(found))
"""


def test_every_released_call_takes_the_arguments_that_it_took(release):
    then, now = (json.loads(run_python(SIGNATURES, env=env).stdout) for env in (release, None))
    assert len(then) > 300 and then.keys() - now.keys() == set()
    for name, old in ((name, old) for name, old in then.items() if old is not None):
        assert [parameter for parameter in now[name] if parameter in old] == old, name
        for _, kind, required in (parameter for parameter in now[name] if parameter not in old):
            assert kind == "KEYWORD_ONLY" and not required, name
