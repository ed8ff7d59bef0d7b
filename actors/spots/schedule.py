"""Which slot is due, and when the next one is: arithmetic, with no thread, I/O or clock."""

from typing import NamedTuple

from ...messages import InvalidValue, checks

OVERRUNS = ("skip_late", "catch_up", "delay_next")
MS = 1_000_000  # in nanoseconds

# A one-shot can't overrun. So in its `overrun`, where every release's states have room for it, this
# says that it was given an instant rather than a delay.
BY_WALL_CLOCK = "catch_up"


class Rule(NamedTuple):
    """What a timer does and how often. A one-shot has no period."""

    handler: str
    period_ms: int | None
    overrun: str = "skip_late"
    max_catch_up: int = 1
    stop_on_error: bool = False

    @property
    def follows_wall(self) -> bool:
        return self.period_ms is None and self.overrun == BY_WALL_CLOCK


def periodic(period: object, overrun: object, max_catch_up: object, stop_on_error: object) -> Rule:
    """A checked rule, as yet without its handler."""
    exact = checks.seconds("period", period) * 1000
    if round(exact) < 1 or abs(exact - round(exact)) > 1e-6 + exact * 1e-12:
        raise InvalidValue(
            f"period must be whole milliseconds, not {period!r}: try {max(round(exact), 1) / 1000}"
        )
    return Rule(
        "",
        round(exact),
        checks.choice("overrun", overrun, OVERRUNS),
        checks.whole("max_catch_up", max_catch_up),
        checks.instance("stop_on_error", stop_on_error, bool),
    )


def slot_to_deliver(rule: Rule, last: int, elapsed_ns: int) -> int:
    """The slot that a turn starting now delivers, given the last one delivered."""
    _, period_ms, overrun, max_catch_up, _ = rule
    if period_ms is None or overrun == "delay_next":
        return last + 1
    slot = elapsed_ns // (period_ms * MS)
    if overrun == "catch_up":
        slot -= max_catch_up - 1
    return slot if slot > last else last + 1


def nominal_due_ms(period_ms: int, last: int) -> int:
    """When the slot after `last` is due, in milliseconds since the timer started."""
    return (last + 1) * period_ms
