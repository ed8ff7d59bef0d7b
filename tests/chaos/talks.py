"""Spots with logs, that are asked again under one `message_id`, and get their tasks' replies.

The chaos run and the simulation share them. `log`, `sleep` and `attempt` are as in `jobs.py`.
"""

import attrs

from tickwright.actors import Log, Spot, remote, task

TALKS = [f"talk-{number}" for number in range(3)]
QUEUE = "talks"
_RECENT = 5


@task(name="echo", queue=QUEUE, attempts=30, backoff=0.01, keep=0)
def echo(number: int) -> tuple[str, int]:
    return "echo", number


@attrs.define
class Talk(Spot):
    whole: Log[tuple[str, int]] = attrs.Factory(Log)
    recent: Log[tuple[str, int]] = attrs.Factory(Log)

    @remote
    def say(self, number: int) -> tuple[int, int]:
        """Its epoch sets apart the answer of a turn that runs again."""
        self.context.enqueue(echo.bind(number), reply="echo")
        return self.add(("said", number)), self.context.epoch

    def on_message(self, finished):
        self.add(finished.result)

    def add(self, item):
        self.whole.append(item)
        self.recent.append(item)
        self.recent.trim(max(len(self.recent) - _RECENT, 0))
        return len(self.whole) - 1

    @remote
    def page(self, start: int) -> list[tuple[str, int]]:
        assert self.recent.read() == self.whole.tail(_RECENT)
        return self.whole.read(start, start + 5000)


def say(system, number, attempt, log, timeout):
    """Until it has been answered twice."""
    id, answers = TALKS[number % len(TALKS)], 0
    options = {"start": Talk(), "tenant": "talker", "message_id": str(number), "timeout": timeout}
    for _ in range(30):
        outcome, answer = attempt(system.spots.ask, id, Talk.say.bind(number), **options)
        if outcome == "ok":
            log("talk answered", id, number, answer)
            if (answers := answers + 1) == 2:
                return


def items_of(system, id, timeout):
    items, options = [], {"start": Talk(), "tenant": "talker", "timeout": timeout}
    while page := system.spots.ask(id, Talk.page.bind(len(items)), **options):
        items += page
    return items


def is_settled(system, timeout):
    words = [word for id in TALKS for word, _ in items_of(system, id, timeout)]
    return words.count("echo") >= words.count("said")


def take_stock(system, log, timeout):
    for id in TALKS:
        log("talk", id, items_of(system, id, timeout))
