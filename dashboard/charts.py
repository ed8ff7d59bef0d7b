"""From a queue's history to the columns of its charts. `charts.html` draws them."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ..messages import QueueMinute


class Span(NamedTuple):
    label: str
    columns: int
    minutes_each: int

    def start(self, now: datetime) -> datetime:
        """Columns begin at round times, so that they keep their height as time passes."""
        seconds = self.minutes_each * 60
        return datetime.fromtimestamp(
            (now.timestamp() // seconds - self.columns + 1) * seconds, UTC
        )


SPANS = {
    "hour": Span("Hour", 60, 1),
    "6-hours": Span("6 hours", 72, 5),
    "day": Span("Day", 72, 20),
    "week": Span("Week", 84, 120),
}


def columns(history: Iterable[QueueMinute], span: Span, now: datetime) -> list[QueueMinute]:
    """The sums of each column's minutes, oldest first."""
    start, seconds = span.start(now).timestamp(), span.minutes_each * 60
    groups: list[list[QueueMinute]] = [[] for _ in range(span.columns)]
    for minute in history:
        if 0 <= (index := int((minute.at.timestamp() - start) // seconds)) < span.columns:
            groups[index].append(minute)
    return [
        total(group, datetime.fromtimestamp(start + index * seconds, UTC))
        for index, group in enumerate(groups)
    ]


def total(minutes: Sequence[QueueMinute], at: datetime) -> QueueMinute:
    return QueueMinute(
        at,
        published=sum(minute.published for minute in minutes),
        done=sum(minute.done for minute in minutes),
        failed=sum(minute.failed for minute in minutes),
        dead=sum(minute.dead for minute in minutes),
    )


def axis_top(highest: int) -> int:
    """A round number at or above it, whose half is whole."""
    power = 10 ** int(math.log10(max(highest, 1)))
    return next(top for step in (2, 4, 6, 8, 10) if (top := step * power) >= highest)
