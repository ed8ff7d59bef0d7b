"""What a store tells those who wait for news. A wake-up is only a hint: polling covers for it.

Between processes, each travels as a topic and a number.
"""

from collections.abc import Callable
from typing import NamedTuple


class TimerDue(NamedTuple):
    """The shard has a timer that is due in `delay` microseconds."""

    shard: int
    delay: int


class WorkReady(NamedTuple):
    queue: str


class LeasesRevoked(NamedTuple):
    """By a purge, a cancel or a change of settings. Workers hand back what has not started."""

    queue: str


class SpotNews(NamedTuple):
    """`SpotStore.news` has something for this boot."""

    boot: str
    partition: int


class BoxFilled(NamedTuple):
    box: str


class FeedGrew(NamedTuple):
    spot: str


class SpotsOrphaned(NamedTuple):
    """A boot has ended, and its spots are for others to take."""


class Missed(NamedTuple):
    """Nobody has listened for a while, so anything may have happened."""


WakeUp = (
    TimerDue | WorkReady | LeasesRevoked | SpotNews | BoxFilled | FeedGrew | SpotsOrphaned | Missed
)
OnWake = Callable[[WakeUp], None]


def encode(wakeup: WakeUp) -> tuple[str, int]:
    match wakeup:
        case TimerDue(shard, delay):
            return f"t{shard}", delay
        case WorkReady(queue):
            return f"q{queue}", 0
        case LeasesRevoked(queue):
            return f"r{queue}", 0
        case SpotNews(boot, partition):
            return f"s{boot}", partition
        case BoxFilled(box):
            return f"b{box}", 0
        case FeedGrew(spot):
            return f"f{spot}", 0
        case SpotsOrphaned():
            return "o", 0
        case Missed():
            return "*", 0


def deliver(on_wake: OnWake, topic: str, number: int) -> None:
    """Pass on the wake-up that was encoded so, unless only a later release knows its kind."""
    match topic[:1], topic[1:]:
        case "q", queue:
            on_wake(WorkReady(queue))
        case "t", shard if shard.isdecimal():
            on_wake(TimerDue(int(shard), number))
        case "r", queue:
            on_wake(LeasesRevoked(queue))
        case "s", boot:
            on_wake(SpotNews(boot, number))
        case "b", box:
            on_wake(BoxFilled(box))
        case "f", spot:
            on_wake(FeedGrew(spot))
        case "o", "":
            on_wake(SpotsOrphaned())
        case "*", "":
            on_wake(Missed())
        case _:
            pass
