"""What a long `Log` costs beside a short one, and a task's broadcasts."""

import multiprocessing
import statistics
import time

import attrs
from empty import empty_store
from harness import on_each_store, table_of_stores

from tickwright.actors import ActorSystem, Log, Spot, SpotHost, TaskWorker, remote, task

_TURN = "A sentence or two, as a person would type them into a chat. " * 3


@attrs.define
class Chat(Spot):
    history: Log[str] = attrs.Factory(Log)

    @remote
    def say(self, times: int = 1) -> int:
        for _ in range(times):
            self.history.append(_TURN)
        return len(self.history)


def milliseconds(call, count, before=int):
    times = []
    for _ in range(count):
        before()
        began = time.perf_counter()
        call()
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


def with_a_log_of(kind, length):
    """An append, a move and a wake."""
    with empty_store(kind) as store, ActorSystem(store) as a, ActorSystem(store) as b:
        for system in (a, b):
            system.spawn(SpotHost([Chat], durable=True, sleep_after=0.1))

        def say():
            return a.spots.ask("chat", Chat.say.bind())

        def until_asleep():
            while not a.spots.get("chat").asleep:
                time.sleep(0.02)

        a.spots.ask("chat", Chat.say.bind(length), start=Chat(), timeout=None)
        append = milliseconds(say, 100)
        move = milliseconds(lambda: a.spots.move("chat"), 20, say)
        return append, move, milliseconds(say, 7, until_asleep)


def streamer(store, count):
    @task
    def stream():
        for number in range(count):
            system.spots.broadcast("chat", number)

    with ActorSystem(store) as system:
        system.spawn(TaskWorker([stream]))
        system.enqueue(stream.bind()).result(timeout=None)


def broadcasts(kind, count=2000):
    """A second, from a task to a watcher in another process."""
    with empty_store(kind) as store, ActorSystem(store) as system:
        process = multiprocessing.get_context("spawn").Process(target=streamer, args=(store, count))
        with system.spots.watch("chat") as watch:
            process.start()
            assert next(watch) == 0
            began = time.perf_counter()
            assert all(next(watch) == number for number in range(1, count))
            seconds = time.perf_counter() - began
        process.join()
        return count / seconds


def main():
    table_of_stores()
    for length in (100, 100_000):
        calls = ("An append to", "A move with", "A wake with")
        titles = [f"{call} a log of {length:,} items, ms" for call in calls]
        on_each_store(titles, with_a_log_of, length)
    on_each_store("Broadcasts a second, from a task to another process", broadcasts)
