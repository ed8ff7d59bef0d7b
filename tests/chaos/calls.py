"""Function tasks: with ids, delayed, unique, and in child processes.

The chaos run and the simulation share it. `log`, `sleep` and `attempt` are as in `jobs.py`.
"""

import os
import time

from tickwright.actors import TaskContext, task

from .common import log as log_of_a_process

QUEUE = "calls"
_OPTIONS = {"queue": QUEUE, "attempts": 30, "backoff": 0.01, "keep": 86400}


def functions(log=None, sleep=None):
    @task(name="double", **_OPTIONS)
    def double(number: int) -> int:
        sleep()
        log("doubled", number)
        return 2 * number

    @task(name="sync", **_OPTIONS)
    def sync(context: TaskContext, group: int):
        log("sync began", group, context.id)
        sleep()
        log("sync ended", group, context.id)

    return [double, sync]


DOUBLE, SYNC = functions()


@task(process=True, **_OPTIONS)
def in_a_child(context: TaskContext, name: str) -> int:
    log_of_a_process("child began", name)
    while context.attempt == 1 and os.path.exists(f"{name}.hold"):
        time.sleep(0.01)
    return context.attempt


def submit(system, number, attempt, log, sleep):
    if number % 3 == 0:
        log("syncing", number % 2, number)
        outcome, _ = attempt(system.enqueue, SYNC.bind(number % 2), unique=f"sync{number % 2}")
        return log("sync enqueued", outcome, number)
    options = {"id": f"d{number}", "delay": 0.2 * (number % 2)}
    for key in ("one", "other"):  # the second is a repeat
        while attempt(system.enqueue, DOUBLE.bind(number), key=key, **options)[0] != "ok":
            sleep()
    log("call", number)


def take_stock(system, log, numbers):
    for number in numbers:
        info = system.task(f"d{number}", queue=QUEUE).info()
        log("call state", number, info and info.state, info and info.result)
    after = None
    while True:
        page = system.backlog.list(QUEUE, after=after, limit=1000)
        for each in page:
            log("call stored", each.kind, each.state, each.payload.get("number"))
        if not (after := page.next):
            return
