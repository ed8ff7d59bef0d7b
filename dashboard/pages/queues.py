"""The overview, the list of queues, and one queue."""

from collections.abc import Sequence

from ...messages import InvalidValue, QueueMinute
from .. import charts
from ..look import Look, Page, Queue
from ..problems import rows_of
from ..words import SETTINGS

_QUEUES_ON_OVERVIEW = 8
_LAST_HOUR = charts.Span("Hour", 20, 3)


def overview(look: Look) -> Page:
    problems, every = look.read("problems", look.system.problems), look.queues()
    shown, spots, timers = (
        (every or [])[:_QUEUES_ON_OVERVIEW],
        look.spot_counts(),
        look.timer_stats(),
    )
    is_empty = not (look.is_counting or look.nodes or every or spots or (timers and timers.waiting))
    values = {
        "problems": problems,
        "rows": [*rows_of(problems or ())],
        "is_unused": is_empty and len(problems or ()) == 1,  # which is that no node runs
        "every": every,
        "queues": shown,
        "recent": _recent(look, shown),
        "timers": timers,
        "spots": None if spots is None else sum(count.spots for count in spots),
    }
    return Page("overview", values)


def queues(look: Look) -> Page:
    every, wanted = look.queues(), look.query.get("find", "").strip().casefold()
    part = look.part([queue for queue in every or [] if wanted in queue.name.casefold()])
    return Page("queues", {"every": every, "part": part, "recent": _recent(look, part.rows)})


def queue(look: Look) -> Page:
    name, backlog = look.query["queue"], look.system.backlog
    span = charts.SPANS.get(look.query.get("span", "hour"))
    if span is None:
        raise InvalidValue(f"span must be one of {', '.join(charts.SPANS)}")
    settings = backlog.settings(name)  # never an older reading, which its form would store again
    history = look.read(("history", name, span), lambda: _columns(look, name, span))
    values = {
        "name": name,
        "settings": settings,
        "labels": SETTINGS,
        "stats": look.queue_stats(name),
        "workers": look.workers().get(name, []),
        "spans": charts.SPANS,
        "span": span,
        "history": history,
        "tenants": look.read(("tenants", name), lambda: backlog.tenants(name)),
    }
    return Page("queue", values)


def _recent(look: Look, shown: Sequence[Queue]) -> dict[str, list[QueueMinute]]:
    names = frozenset(queue.name for queue in shown)

    def read() -> dict[str, list[QueueMinute]]:
        return {name: _columns(look, name, _LAST_HOUR) for name in names}

    return look.read(("recent", names), read) or {}


def _columns(look: Look, queue: str, span: charts.Span) -> list[QueueMinute]:
    history = look.system.backlog.history(queue, since=span.start(look.now))
    return charts.columns(history, span, look.now)
