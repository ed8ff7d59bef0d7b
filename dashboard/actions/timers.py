"""Firing and cancelling a timer."""

from collections.abc import Callable
from typing import TypeVar

from ...actors import ActorSystem
from ...messages import InvalidValue, WaitingTimer
from ..look import Look
from ..visit import Fields
from .action import Action, Question

T = TypeVar("T")

_STILL_WAITS = "This timer's last task is still waiting to run, so to fire it would add no other."


def _on_timer(call: Callable[..., T], target: Fields) -> T:
    return call(target["queue"], target["key"], name=target["name"], tenant=target["tenant"])


def _would_add_nothing(system: ActorSystem, timer: WaitingTimer | None) -> bool:
    if timer is None or not (timer.every or timer.cron):
        return False
    for state in ("waiting", "retrying"):
        tasks = system.backlog.list(timer.queue, key=timer.key, tenant=timer.tenant, state=state)
        if any(task.kind == (timer.function or timer.name) for task in tasks):
            return True
    return False


def _fire(system: ActorSystem, target: Fields) -> int:
    if _would_add_nothing(system, _on_timer(system.timers.get, target)):
        raise InvalidValue(_STILL_WAITS)
    return int(_on_timer(system.timers.flush, target))


def _ask_to_fire(look: Look) -> Question:
    timer = _on_timer(look.system.timers.get, look.query)
    rest = (
        "It also keeps its beat." if timer and (timer.every or timer.cron) else "It is then gone."
    )
    objection = _STILL_WAITS if _would_add_nothing(look.system, timer) else ""
    return Question(int(timer is not None), f"Its task runs now. {rest}", objection=objection)


def _cancel(system: ActorSystem, target: Fields) -> int:
    return int(_on_timer(system.timers.cancel, target))


def _ask_to_cancel(look: Look) -> Question:
    warning = "It is deleted, and won't fire again unless your code sets it anew."
    return Question(int(_on_timer(look.system.timers.get, look.query) is not None), warning)


_GONE = "Nothing was done: the timer {name} {where} had fired or been cancelled."
ACTIONS = {
    "fire_timer": Action(
        _fire, "Fired the timer {name} {where}.", _GONE, "timer", _ask_to_fire, "Fire {count}"
    ),
    "cancel_timer": Action(
        _cancel,
        "Cancelled the timer {name} {where}.",
        _GONE,
        "timer",
        _ask_to_cancel,
        "Cancel {count}",
    ),
}
