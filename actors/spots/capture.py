"""Running timers to captured ones and back, and the checks on the way in."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ...messages import RelocationError, TimerState, checks
from ..runtime.time.wall import JUMP
from .schedule import MS, OVERRUNS, Rule, nominal_due_ms
from .spot import Spot, declared, is_handler
from .timer import SpotTimer
from .turns import SpotCell

_MAX_MS = int(checks.MAX_SECONDS * 1000)
_LAST_UNIX_MS = 253_402_300_799_000 - _MAX_MS  # leaves a century of room in `datetime`


def capture_timers(cell: SpotCell) -> list[dict[str, Any]]:
    """Each as the fields of a `TimerState`, which a checkpoint has no need to build."""
    clock = cell.host.clock
    wall_offset = clock.time_ns() - clock.monotonic_ns()
    return [_capture(cell.timers[name], wall_offset) for name in sorted(cell.timers)]


def _capture(timer: SpotTimer, wall_offset: int) -> dict[str, Any]:
    started_ms, rule = timer.started_ms, timer.rule
    by_this_wall = (timer.origin + wall_offset) // MS
    if abs(by_this_wall - started_ms) * MS > JUMP and not rule.follows_wall:
        started_ms = by_this_wall
    if rule.period_ms:
        due_ms = nominal_due_ms(rule.period_ms, timer.last_slot)
    else:
        due_ms = -((timer.origin - timer.due) // MS)  # rounded up, so never early
    return {
        "name": timer.name,
        "handler": rule.handler,
        "period_ms": rule.period_ms,
        "overrun": rule.overrun,
        "max_catch_up": rule.max_catch_up,
        "stop_on_error": rule.stop_on_error,
        "started_at_unix_ms": started_ms,
        "delivery_index": timer.deliveries,
        "last_scheduled_index": timer.last_slot,
        "next_due_at_unix_ms": started_ms + due_ms,
        "declared": timer.declared,
        "stopped": timer.stopped,
    }


def rests_of(cell: SpotCell) -> dict[str, int]:
    """When each `delay_next` timer is due, in Unix ms. Unlike a move, a sleep must keep that."""
    wall_offset = cell.host.clock.time_ns() - cell.host.clock.monotonic_ns()
    return {
        name: -(-(timer.due + wall_offset) // MS)
        for name, timer in cell.timers.items()
        if timer.rule.overrun == "delay_next"
    }


def resume_timers(
    cell: SpotCell, states: Sequence[TimerState], rests: Mapping[str, int] | None = None
) -> None:
    """Run these in place of the spot's timers, and start the declared ones that they lack."""
    clock = cell.host.clock
    now, wall = clock.monotonic_ns(), clock.time_ns()
    rules = declared(type(cell.spot))
    for state in states:
        started_ms = state.started_at_unix_ms
        # Once `reconcile` has passed it, a declared timer has the rule that all such spots share.
        rule = rules[state.name] if state.declared else _rule(state)
        elapsed = wall - started_ms * MS
        origin = now - (elapsed if rule.follows_wall else max(elapsed, 0))
        due = origin + (state.next_due_at_unix_ms - started_ms) * MS
        if state.period_ms and state.overrun == "delay_next":
            due = now + state.period_ms * MS
            if rests and state.name in rests:
                due = min(due, now + rests[state.name] * MS - wall)
        timer = SpotTimer(cell, state.name, rule, origin, started_ms, due)
        timer.deliveries, timer.last_slot = state.delivery_index, state.last_scheduled_index
        timer.declared, timer.stopped = state.declared, state.stopped
        cell.put_timer(timer)
    for name, rule in rules.items():
        if name not in cell.timers:
            cell.add_timer(name, rule).declared = True


def reconcile(
    kind: type[Spot], states: Sequence[TimerState], *, redefine: bool
) -> tuple[list[TimerState], list[str]]:
    """The timers to resume, and how they differ from the captured ones.

    Raises `RelocationError` for a timer that makes no sense and, without `redefine`, for any
    difference from what `kind` declares.
    """
    rules = declared(kind)
    by_name: dict[str, TimerState] = {}
    for state in states:
        _check(state)
        if state.name in by_name:
            raise RelocationError(f"timers has a duplicate name, {state.name!r}")
        by_name[state.name] = state
    changes = [f"declared timer {name!r} is missing" for name in rules if name not in by_name]
    kept: list[TimerState] = []
    for state in states:
        if state.declared and state.name not in rules:
            changes.append(f"timer {state.name!r} is extra: {kind.__name__} doesn't declare it")
        elif state.declared and rules[state.name] != _rule(state):
            changes += _differences(state, rules)
            kept.append(_under(rules[state.name], state))
        elif state.declared or state.stopped or is_handler(kind, state.handler):
            kept.append(state)
        else:
            raise RelocationError(
                f"handler of timer {state.name!r} is {state.handler!r}, "
                f"which is no method of {kind.__name__}"
            )
    if changes and not redefine:
        raise RelocationError(
            f"the captured timers differ: {'; '.join(changes)}. redefine=True accepts that"
        )
    for state in states:  # last, as a changed period is the likelier cause of this
        _check_due(state)
    return kept, changes


def _rule(state: TimerState) -> Rule:
    return Rule(
        state.handler, state.period_ms, state.overrun, state.max_catch_up, state.stop_on_error
    )


def _differences(state: TimerState, rules: Mapping[str, Rule]) -> list[str]:
    return [
        f"{field} of timer {state.name!r} was {was!r} and is declared as {now!r}"
        for field, was, now in zip(Rule._fields, _rule(state), rules[state.name], strict=True)
        if was != now
    ]


def _under(rule: Rule, state: TimerState) -> TimerState:
    """The last slot keeps its index and its time, and the next comes one new period after it."""
    last, period_ms = state.last_scheduled_index, rule.period_ms or 0
    started_ms = state.started_at_unix_ms + last * ((state.period_ms or 0) - period_ms)
    return attrs.evolve(
        state,
        **rule._asdict(),
        started_at_unix_ms=started_ms,
        next_due_at_unix_ms=started_ms + nominal_due_ms(period_ms, last),
    )


def _check(state: TimerState) -> None:
    if state.period_ms is not None and not 0 < state.period_ms <= _MAX_MS:
        raise _invalid(state, "period_ms", "positive")
    if state.overrun not in OVERRUNS:
        raise _invalid(state, "overrun", "a known policy")
    if state.max_catch_up <= 0:
        raise _invalid(state, "max_catch_up", "positive")
    if abs(state.started_at_unix_ms) >= _LAST_UNIX_MS:
        raise _invalid(state, "started_at_unix_ms", "a date")
    if state.last_scheduled_index < 0:
        raise _invalid(state, "last_scheduled_index", "0 or more")
    if not 0 <= state.delivery_index <= state.last_scheduled_index:
        raise _invalid(state, "delivery_index", "from 0 to last_scheduled_index")


def _invalid(state: TimerState, field: str, expected: str) -> RelocationError:
    return RelocationError(
        f"{field} of timer {state.name!r} must be {expected}, not {getattr(state, field)!r}"
    )


def _check_due(state: TimerState) -> None:
    offset = state.next_due_at_unix_ms - state.started_at_unix_ms
    if state.period_ms:
        follows = offset == nominal_due_ms(state.period_ms, state.last_scheduled_index)
    else:
        follows = offset >= 0
    if not follows or state.next_due_at_unix_ms > _LAST_UNIX_MS:
        raise RelocationError(
            f"next_due_at_unix_ms of timer {state.name!r} doesn't follow from its "
            "started_at_unix_ms, period_ms and last_scheduled_index"
        )
