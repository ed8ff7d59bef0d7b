"""Pauses and limits."""

from typing import Any

from ...actors import ActorSystem
from ...messages import InvalidValue
from ..look import Look
from ..visit import Fields
from ..words import SETTINGS, quoted
from .action import Action, Question


def _is_paused(system: ActorSystem, target: Fields) -> bool:
    settings = system.backlog.settings(target["queue"])
    return target["tenant"] in settings.paused_tenants if "tenant" in target else settings.paused


def _is_going(system: ActorSystem, target: Fields) -> bool:
    return not _is_paused(system, target)


def _pause(system: ActorSystem, target: Fields) -> int:
    if "typed" in target:
        target["tenant"] = target["tenant"].strip()
        if not target["tenant"]:
            raise InvalidValue("Type the name of the tenant to pause.")
    was_going = _is_going(system, target)
    system.backlog.pause(target["queue"], tenant=target.get("tenant"))
    return int(was_going)


def _resume(system: ActorSystem, target: Fields) -> int:
    was_paused = _is_paused(system, target)
    system.backlog.resume(target["queue"], tenant=target.get("tenant"))
    return int(was_paused)


def _configure(system: ActorSystem, form: Fields) -> int:
    """Only what differs from what the form has `shown`, as another may have changed the rest."""
    settings, shown = system.backlog.settings(form["queue"]), Fields.of(form.get("shown", ""))
    changes: dict[str, Any] = {}
    for name, label in SETTINGS.items():
        if shown and all(form.get(it, "") == shown.get(it, "") for it in (name, f"{name}_seconds")):
            continue
        if (value := _typed_setting(form, name, label)) is not None:
            changes[name] = value
        elif getattr(settings, name):
            raise InvalidValue(f"{label} is blank or 0. Type a number, or use its Lift button.")
    if not shown or ("fair" in form) != ("fair" in shown):
        changes["fair"] = "fair" in form
    system.backlog.configure(form["queue"], **changes)
    return int(bool(changes))


def _typed_setting(form: Fields, name: str, label: str) -> object:
    if name == "keep_done":
        return form.number(name, label) or None
    count = form.whole(name, label)
    if not name.endswith("rate"):
        return count
    seconds = form.number(f"{name}_seconds", f"{label}: the seconds")
    if count is None and seconds is not None:
        raise InvalidValue(f"{label} has seconds, but no number of tasks.")
    return None if count is None else (count, 1.0 if seconds is None else seconds)


def _setting_named(target: Fields) -> str:
    if (name := target["setting"]) not in SETTINGS:
        raise InvalidValue(f"There is no setting {quoted(name)}.")
    return name


def _lift(system: ActorSystem, target: Fields) -> int:
    name, queue = _setting_named(target), target["queue"]
    was_set = getattr(system.backlog.settings(queue), name)
    system.backlog.configure(queue, **dict[str, Any]({name: None}))
    return int(bool(was_set))


def _ask_to_lift(look: Look) -> Question | None:
    name, queue = _setting_named(look.query), look.query["queue"]
    is_set = int(bool(getattr(look.system.backlog.settings(queue), name)))
    if name == "keep_done":
        return Question(is_set, "Tasks that finish from now on are forgotten at once.")
    if (stats := look.queue_stats(queue)) is None:
        return None
    warning = f"The queue has {stats.depth:,} unfinished tasks. This limit will hold none back."
    return Question(is_set, warning)


_TENANT = "the tenant {tenant} in the queue {queue}"
ACTIONS = {
    "pause": Action(
        _pause,
        "Paused the queue {queue}.",
        "The queue {queue} was paused already.",
        still_holds=_is_paused,
    ),
    "resume": Action(
        _resume,
        "Resumed the queue {queue}.",
        "The queue {queue} was not paused.",
        still_holds=_is_going,
    ),
    "pause_tenant": Action(
        _pause,
        f"Paused {_TENANT}.",
        f"Somebody had already paused {_TENANT}.",
        still_holds=_is_paused,
    ),
    "resume_tenant": Action(
        _resume,
        f"Resumed {_TENANT}.",
        f"Somebody had already resumed {_TENANT}.",
        still_holds=_is_going,
    ),
    "configure": Action(
        _configure,
        "Saved the settings of the queue {queue}.",
        "You have changed no setting of the queue {queue}.",
    ),
    "lift": Action(
        _lift,
        "Lifted {setting} of the queue {queue}.",
        "The queue {queue} had no {setting}.",
        ask=_ask_to_lift,
        proposal="Lift {setting}",
    ),
}
