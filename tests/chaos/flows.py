"""Workflows that pay, sleep, are signalled, gather, compensate and change their code.

The chaos run and the simulation share it. `log`, `sleep` and `attempt` are as in `jobs.py`.
"""

from tickwright.actors import TaskContext, task
from tickwright.messages import GiveUp, StepFailed

QUEUE = "flows"
_OPTIONS = {"queue": QUEUE, "attempts": 30, "backoff": 0.01, "keep": 86400}


def functions(log=None, sleep=None, new_id=None, *, is_new=False):
    @task(name="part", **_OPTIONS)
    def part(number: int, index: int) -> int:
        sleep()
        log("part ran", number, index)
        return number + index

    @task(name="order", **_OPTIONS)
    def order(context: TaskContext, number: int) -> list:
        def effect(name):
            log("step began", number, name)
            sleep()
            if name == "ship" and number % 2:
                raise GiveUp("as it was told")
            return new_id()

        def step(name):
            log("step stored", number, name, context.step(name, effect, name))

        for name in ("audit", "reserve", "pay") if is_new else ("pay", "reserve"):
            step(name)
        context.sleep("rest", 0.05)
        items = [context.receive("item") for _ in range(2)]
        parts = context.gather("parts", [part.bind(number, index) for index in range(3)])
        try:
            step("ship")
        except StepFailed:
            step("refund")
        try:
            items.append(context.receive("item", timeout=0.1))
        except TimeoutError:
            items.append("no more")
        return [items, parts]

    return [order, part]


ORDER, _ = functions()


def submit(system, number, attempt, log, sleep):
    log("flow begins", number)
    while attempt(system.enqueue, ORDER.bind(number), id=f"f{number}")[0] != "ok":
        sleep()
    ref = system.task(f"f{number}", queue=QUEUE)
    for value in (0, 0, 1):  # with a repeat
        sleep()
        while attempt(ref.send, "item", value, id=str(value))[0] != "ok":
            sleep()
    log("flow", number)


def take_stock(system, log, numbers):
    for number in numbers:
        info = system.task(f"f{number}", queue=QUEUE).info()
        log("flow state", number, info and info.state, info and info.result)
    log("flows published", sum(minute.published for minute in system.backlog.history(QUEUE)))
