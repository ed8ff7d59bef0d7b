"""Forks, middleware, health and metrics."""

import asyncio
import io
from wsgiref.util import FileWrapper

import pytest
from helpers import Gate, Probe, each_kind_of_store, in_thread, run_python
from inside import sqlite_of
from prometheus_client import CollectorRegistry, generate_latest

from tickwright.actors import (
    AsgiMiddleware,
    BacklogWorker,
    PrometheusCollector,
    ShardScanner,
    TaskWorker,
    WsgiMiddleware,
    task,
)


@each_kind_of_store
def test_forks_of_a_busy_system(store, new_system):
    code = """
        import asyncio, os, sys, threading, warnings
        from tickwright.actors import Actor, ActorSystem, ShardScanner
        from tickwright.messages import Forked, GetStats

        warnings.simplefilter("ignore", DeprecationWarning)
        system = ActorSystem(sys.argv[1], node="parent")
        group, stopped = system.supervisor("group"), threading.Event()
        ref = group.spawn(ShardScanner(), tick=0.001)
        asyncio.run(system.timers.set.aio("q", "first", delay=9))

        def produce():
            while not stopped.is_set():
                system.timers.set("q", "busy", delay=9)

        (producer := threading.Thread(target=produce)).start()
        gate, parent_alive = os.pipe()
        for number in range(5):
            if os.fork() == 0:
                os.close(parent_alive)
                for call, what in ((ref.tell, 1), (ref.ask, GetStats()), (group.spawn, Actor())):
                    try:
                        call(what)
                    except Forked:
                        continue
                    print("no error", file=sys.stderr)
                system.timers.set("q", f"early {number}", delay=99)
                system.start().spawn(ShardScanner())
                assert system.node == f"parent-{os.getpid()}" and len(system.stats()) == 1
                os.read(gate, 1)
                asyncio.run(system.timers.set.aio("q", f"late {number}", delay=99))
                os._exit(0)
        stopped.set()
        producer.join()
        assert ref.ask(GetStats()).state == "running" and system.stop().abandoned == ()
    """
    assert run_python(code, store).stderr == ""
    assert new_system(clock=None).timers.stats().waiting == 12


def test_a_locked_store_does_not_block_the_loop(system, store):
    async def main(connection):
        setting = asyncio.ensure_future(system.timers.set.aio("q", "k", delay=1))
        await asyncio.wait([setting], timeout=0.05)
        connection.execute("ROLLBACK")  # which only this loop can do
        return await setting

    system.timers.stats()
    with sqlite_of(store) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert asyncio.run(main(connection))


@pytest.mark.parametrize(("path", "counted"), [("/orders", 1), ("/health", 0)])
def test_middleware(system, path, counted):
    seen = []

    async def asgi(scope, receive, send):
        seen.append(system.idle.in_flight)

    def wsgi(environ, start_response):
        yield seen.append(system.idle.in_flight)

    for kind in ("http", "lifespan"):
        asyncio.run(
            AsgiMiddleware(asgi, system, exclude=["/health"])(
                {"type": kind, "path": path}, None, None
            )
        )
    body = WsgiMiddleware(wsgi, system, exclude="/health")({"PATH_INFO": path}, None)
    list(body)
    body.close()
    with pytest.raises(ZeroDivisionError):
        WsgiMiddleware(lambda *_: 1 / 0, system)({}, None)
    assert (seen, system.idle.in_flight) == ([counted, 0, counted], 0)


def test_health_sees_work_that_makes_no_progress(system, clock):
    with Gate() as gate:
        system.spawn(Probe(), name="p").tell(gate)
        system.spawn(BacklogWorker("q", gate), name="w", stuck_after=10)
        system.backlog.publish("q", "k")
        gate.wait(), gate.wait()
        assert system.health().ok
        clock.jump(301)
        assert set(system.health().problems) >= {  # the jump may catch the worker in a pass too
            "p: its handler of Gate has run for 301 s",
            "w: key 'k' of queue 'q' has run for 301 s",
        }
    in_thread(clock.advance, 0).result(10)
    assert system.health().ok


def test_metrics(system, clock):
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(system))
    system.timers.set("q", "k", delay=1)
    for number in range(150):
        system.backlog.publish(f'odd "{number}\n\ud800', "k")
    clock.jump(3)
    system.spawn(ShardScanner(), name="scanner")
    system.spawn(BacklogWorker("q", lambda batch: clock.jump(0.2)), name="w")
    clock.advance(0)
    value, worker = registry.get_sample_value, {"actor": "w"}
    assert value("tickwright_timers_fired_total", {"actor": "scanner"}) == 1
    assert value("tickwright_timer_lateness_seconds_sum", worker) == 2
    buckets = [
        value("tickwright_handler_seconds_bucket", worker | {"le": le}) for le in ("0.1", "0.5")
    ]
    assert buckets == [0, 1]
    assert value("tickwright_queue_depth", {"queue": "(other)"}) == 50
    assert generate_latest(registry).count(b"tickwright_queue_depth{") == 101


def test_metrics_and_the_log_name_a_function(system, clock, caplog):
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(system))
    divide = task(name="divide", attempts=1)(lambda n: clock.jump(2) or 1 / n)
    system.enqueue_many([divide.bind(1), divide.bind(0)], key="k")
    system.spawn(TaskWorker([divide]))
    clock.advance(0)
    assert [
        registry.get_sample_value(f"tickwright_function_{name}_total", {"function": "divide"})
        for name in ("runs", "failures", "seconds")
    ] == [2, 1, 4]
    assert [record.function for record in caplog.records] == ["divide"] * 2


def test_wsgi_bodies_keep_their_kind_and_end_without_close(system):
    environ = {"wsgi.file_wrapper": FileWrapper}
    for body in ([b"x"], FileWrapper(io.BytesIO())):
        assert WsgiMiddleware(lambda *_, body=body: body, system)(environ, None) is body
    assert list(WsgiMiddleware(lambda *_: iter([b"x"]), system)(environ, None)) == [b"x"]
    assert system.idle.in_flight == 0
