"""Living in somebody else's process."""

import asyncio
import gc
import os
import threading

import pytest
from helpers import Process, all_stores, each_kind_of_store, run_python, until
from rooms import Room
from servers import Redis

from tickwright.actors import ActorSystem, AsgiMiddleware, ShardScanner


def test_a_relative_url_means_the_same_file_after_chdir(tmp_path):
    code = """
        import os
        from tickwright.actors import ActorSystem

        system = ActorSystem("sqlite:///jobs.db")
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        system.timers.set("q", "first", delay=9)
        if os.fork() == 0:
            system.timers.set("q", "child", delay=9)
            os._exit(0)
        os.wait()
        system.stop()
        system.timers.set("q", "after the stop", delay=9)
        print(system.timers.stats().waiting, os.listdir())
    """
    assert run_python(code, cwd=tmp_path).stdout == "3 []\n"


def test_sentinel_gives_wake_ups_and_nothing_else_is_dialled(tmp_path):
    code = """
        import sys, threading
        from tickwright.actors import ActorSystem, BacklogWorker

        def only_our_servers(event, args):
            if event in ("socket.connect", "socket.getaddrinfo"):
                host, port = args[1][:2] if event == "socket.connect" else args[:2]
                if host != "127.0.0.1" or str(port) not in sys.argv[2:]:
                    print("blocked", host, port)
                    raise PermissionError

        sys.addaudithook(only_our_servers)
        woken = threading.Semaphore(0)
        with ActorSystem(sys.argv[1]) as node, ActorSystem(sys.argv[1]) as producer:
            node.spawn(BacklogWorker("q", lambda batch: woken.release(), interval=3600))
            for number in range(5):
                producer.backlog.publish("q", str(number))
                assert woken.acquire(timeout=5)
    """
    with Redis(tmp_path, "--requirepass", "secret") as primary:
        config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        config += "sentinel auth-pass main secret\n"
        with Redis(tmp_path, "--sentinel", config=config) as sentinel:
            url = f"redis+sentinel://:secret@127.0.0.1:{sentinel.port}/main/2"
            result = run_python(code, url, primary.port, sentinel.port)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("rule", ["resetchannels", "-subscribe"])
def test_a_redis_user_without_channels_is_warned_once(new_system, own_redis, caplog, rule):
    own_redis.client.execute_command("ACL", "SETUSER", "default", rule)
    system = new_system(own_redis.url, clock=None)
    system.spawn(ShardScanner())
    system.timers.set("q", "k", delay=0)
    until(lambda: system.backlog.stats() and "no wake-ups" in caplog.text)
    system.stop()
    assert caplog.text.count("tickwright:wake:0") == 1


@all_stores
def test_keyboard_interrupt_at_any_moment_of_a_call(store):
    code = """
        import random, signal, sys, threading, traceback
        from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
        from tickwright.messages import Entry, Tick

        def interrupt(_, frame):
            if any(each.f_code.co_name == "make_calls" for each, _ in traceback.walk_stack(frame)):
                raise KeyboardInterrupt

        def make_calls():
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                chance.choice(calls)()

        signal.signal(signal.SIGALRM, interrupt)
        chance, last = random.Random(1), threading.Event()
        with ActorSystem(sys.argv[1]) as system:
            calls = [
                lambda: system.timers.set("q", "k", delay=0),
                lambda: system.backlog.publish_many([Entry("q", "k")] * 20),
                lambda: system.timers.get("q", "k"),
                system.backlog.stats,
            ]
            for call in calls:
                call()
            scanner = system.spawn(ShardScanner(interval=3600))
            note = lambda batch: batch.key == "last" and last.set()
            worker = system.spawn(BacklogWorker("q", note, interval=3600))
            for _ in range(1500):
                try:
                    make_calls()
                except KeyboardInterrupt:
                    pass
                except UnboundLocalError as error:  # which redis-py can make of it
                    assert type(error.__context__) is KeyboardInterrupt
            scanner.ask(Tick()), worker.ask(Tick())  # for a wake-up that was cut off
            system.timers.set("q", "last", delay=0)
            assert last.wait(20)
        assert system.stop().abandoned == ()
    """
    result = run_python(code, store)
    assert result.returncode == 0, result.stderr


def test_a_child_that_a_handler_forks_can_be_terminated(tmp_path):
    (tmp_path / "jobs.py").write_text("""
import multiprocessing, time
from tickwright.actors import BacklogWorker

def handle(batch):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
    child.start()
    child.terminate()
    child.join()
    print(child.exitcode, flush=True)

def setup(system):
    system.backlog.publish("q", "k")
    system.spawn(BacklogWorker("q", handle))
""")
    with Process("-m", "tickwright.cli", "run", "jobs:setup", cwd=tmp_path) as node:
        assert node.stdout.readline() == "-15\n"
        assert node.poll() is None
        node.terminate()
        assert node.wait(20) == 0


@each_kind_of_store
def test_under_gevent(store, tmp_path):
    module = "from tickwright.actors import task\n@task(process=True)\ndef double(n): return 2 * n"
    (tmp_path / "in_a_child.py").write_text(module)
    code = """
        from gevent import monkey

        monkey.patch_all()
        import asyncio, queue, sys
        import attrs
        from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner, Spot, SpotHost
        from tickwright.actors import TaskWorker
        from in_a_child import double

        @attrs.define
        class Echo(Spot):
            def on_message(self, message):
                return message

        async def awaiting(batch):
            ran.put(batch.key)

        ran = queue.Queue()
        with ActorSystem(sys.argv[1]) as node, ActorSystem(sys.argv[1]) as producer:
            node.spawn(ShardScanner())
            node.spawn(BacklogWorker("plain", lambda batch: ran.put(batch.key)))
            node.spawn(SpotHost([Echo], durable=True))
            asyncio.run(producer.timers.set.aio("plain", "timer", delay=0.01))
            print(ran.get(timeout=20), producer.spots.ask("e", "spot", start=Echo()))
            node.spawn(TaskWorker([double]))
            assert {ref.result() for ref in producer.enqueue_many([double.bind(2)] * 3)} == {4}
            node.spawn(BacklogWorker("async", awaiting))
            producer.backlog.publish("async", "coroutine")
            print(ran.get(timeout=20))
        print(node.stop().abandoned)
    """
    result = run_python(code, store, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("timer spot\ncoroutine\n()\n", "")


@all_stores
def test_a_producer_that_is_dropped_leaves_nothing_behind(new_system, store):
    async def produce():
        system = ActorSystem(store)
        await system.timers.set.aio("q", "k", delay=9)
        await system.backlog.stats.aio()
        await system.spots.start.aio("r", Room(), if_exists="keep")

    def resources():
        gc.collect()
        return threading.active_count(), len(os.listdir("/dev/fd"))

    before = resources()
    for _ in range(3):
        asyncio.run(produce())
    until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


@pytest.mark.parametrize("path", ["/api/health", "/health"])
def test_exclude_names_a_route_under_the_root_path(system, path):
    seen = []

    async def app(scope, receive, send):
        seen.append(system.idle.in_flight)

    middleware = AsgiMiddleware(app, system, exclude=[path])
    for asked in ("/api/health", "/api/orders"):
        asyncio.run(middleware({"type": "http", "path": asked, "root_path": "/api"}, None, None))
    assert seen == [0, 1]


def test_a_watch_that_a_child_inherits_says_so(tmp_path):
    code = """
        import os
        from tickwright.actors import ActorSystem
        from tickwright.messages import Forked

        with ActorSystem("sqlite:///jobs.db") as system, system.spots.watch("s") as values:
            if os.fork() == 0:
                try:
                    next(iter(values))
                except Forked:
                    print("refused", flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_python(code, cwd=tmp_path).stdout == "refused\n"
