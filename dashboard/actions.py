"""What a visitor can do. The address names the target, and a form adds what was typed."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from ..actors import ActorSystem
from ..messages import DrainNode, DrainReport, InvalidValue, RelocationError, TaskInfo
from .look import Look
from .pages.tasks import Search
from .visit import Fields
from .words import counted, digest

MOST_CANCELLED = 5000  # tasks, in one go
_MOST_SEARCHED = 10 * MOST_CANCELLED  # for those, as some will have ended
_DRAIN_TIMEOUT = 50.0  # seconds: less than proxies commonly wait


class Question(NamedTuple):
    """What an action would destroy. `bounds` keep it to what has been counted here."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    warning: str
    subject: str = ""
    bounds: Mapping[str, object] | None = None


class Action(NamedTuple):
    """`run` returns how many it did that to. With `ask`, a page asks first."""

    run: Callable[[ActorSystem, Fields], int]
    verb: str
    noun: str
    past: str
    ask: Callable[[Look], Question | None] | None = None

    def outcome(self, count: int) -> str:
        return f"{self.past} {counted(count, self.noun)}."


def _retry(system: ActorSystem, target: Fields) -> int:
    return _remove_dead(system.backlog.retry, system, target)


def _discard(system: ActorSystem, target: Fields) -> int:
    return _remove_dead(system.backlog.discard, system, target)


def _remove_dead(remove: Callable[..., int], system: ActorSystem, target: Fields) -> int:
    queue, error = target["queue"], None
    if "id" in target:
        where = {"key": target["key"], "tenant": target["tenant"]}
        return remove(queue, target["id"], **where, died_by=_until(target))
    if "error" in target:
        errors = (group.error for group in system.backlog.dead_by_error(queue))
        error = next((error for error in errors if digest(error) == target["error"]), None)
        if error is None:
            return 0
    return remove(queue, error=error, died_by=_until(target))


def _ask_to_discard(look: Look) -> Question | None:
    target, warning = look.query, "They are deleted, with their payloads. That can't be undone."
    if "id" in target:
        dead = look.system.backlog.dead(target["queue"], target["key"], tenant=target["tenant"])
        deaths = [task.died_at for task in dead if task.id == target["id"]]
        until = max(deaths, default=look.now)
        return Question(len(deaths), warning, bounds={"until": until.isoformat()})
    groups = look.dead_groups(target["queue"])
    if groups is None:
        return None
    groups = [group for group in groups if target.get("error") in (None, digest(group.error))]
    if not groups:
        return Question(0, warning)
    return Question(
        sum(group.count for group in groups),
        warning,
        groups[0].error if "error" in target else "",
        {"until": max(group.last_died_at for group in groups).isoformat()},
    )


def _cancel(system: ActorSystem, target: Fields) -> int:
    cancel = system.backlog.cancel
    if "id" in target:
        return int(cancel(target["queue"], target["key"], target["id"], tenant=target["tenant"]))
    counted_marks = set(target["counted"].split())
    searched = itertools.islice(_unfinished(system, target), _MOST_SEARCHED)
    found = (task for task in searched if _mark(task) in counted_marks)
    picked = list(itertools.islice(found, len(counted_marks)))
    return sum(cancel(task.queue, task.key, task.id, tenant=task.tenant) for task in picked)


def _ask_to_cancel(look: Look) -> Question | None:
    target = look.query
    warning = "What waits will never run, and what is running is told to stop."
    if "id" in target:
        where = (target["queue"], target["key"], target["id"])
        task = look.system.backlog.get(*where, tenant=target["tenant"])
        return Question(int(task is not None and _is_unfinished(task)), warning)

    def count() -> Question:
        found = itertools.islice(_unfinished(look.system, target), MOST_CANCELLED + 1)
        marks = [_mark(task) for task in found]
        more = f" More match: one go takes {MOST_CANCELLED:,}." * (len(marks) > MOST_CANCELLED)
        marks = [*dict.fromkeys(marks[:MOST_CANCELLED])]
        return Question(len(marks), warning + more, bounds={"counted": " ".join(marks)})

    return look.read(("cancel", Search.of(target)), count)


def _mark(task: TaskInfo) -> str:
    """Stands for a task in a form. Any process may get the answer, so none can keep the list."""
    return digest(repr((task.tenant, task.key, task.id, task.set_at)))[:12]


def _unfinished(system: ActorSystem, target: Fields) -> Iterator[TaskInfo]:
    search = Search.of(target)._replace(queue=target["queue"])
    # Each state is listed apart, as a listing of all would go on through the finished tasks.
    for state in [search.state] if search.state else ["running", "retrying", "waiting"]:
        after = None
        while True:
            tasks, after = search._replace(state=state).page(system.backlog, after, 250)
            yield from filter(_is_unfinished, tasks)
            if after is None:
                break


def _is_unfinished(task: TaskInfo) -> bool:
    return bool(task.id) and task.state in ("waiting", "running", "retrying")


def _until(target: Fields) -> datetime | None:
    try:
        return datetime.fromisoformat(target["until"]) if "until" in target else None
    except ValueError:
        raise InvalidValue("until must be a time in ISO 8601") from None


def _pause(system: ActorSystem, target: Fields) -> int:
    system.backlog.pause(target["queue"], tenant=target.get("tenant"))
    return 1


def _resume(system: ActorSystem, target: Fields) -> int:
    system.backlog.resume(target["queue"], tenant=target.get("tenant"))
    return 1


def _configure(system: ActorSystem, form: Fields) -> int:
    def rate(name: str) -> tuple[int, float] | None:
        tasks, seconds = form.whole(name), form.number(f"{name}_seconds")
        return None if tasks is None else (tasks, 1.0 if seconds is None else seconds)

    system.backlog.configure(
        form["queue"],
        rate=rate("rate"),
        tenant_rate=rate("tenant_rate"),
        running=form.whole("running"),
        tenant_running=form.whole("tenant_running"),
        fair="fair" in form,
        keep_done=form.number("keep_done"),
    )
    return 1


def _on_timer(call: Callable[..., object], target: Fields) -> int:
    found = call(target["queue"], target["key"], name=target["name"], tenant=target["tenant"])
    return int(bool(found))


def _fire_timer(system: ActorSystem, target: Fields) -> int:
    return _on_timer(system.timers.flush, target)


def _cancel_timer(system: ActorSystem, target: Fields) -> int:
    return _on_timer(system.timers.cancel, target)


def _ask_to_cancel_timer(look: Look) -> Question:
    warning = "It is deleted, and won't fire again unless your code sets it anew."
    return Question(_on_timer(look.system.timers.get, look.query), warning)


def _move(system: ActorSystem, target: Fields) -> int:
    system.spots.move(target["spot"], target["to"])
    return 1


def _drain(system: ActorSystem, target: Fields) -> int:
    report: DrainReport = system.nodes.ask(
        target["node"], None, DrainNode(), timeout=_DRAIN_TIMEOUT
    )
    if report.remaining:
        raise PartlyDone(
            report.moved,
            f"{counted(report.moved, 'spot')} moved, and no other node would take the other "
            f"{report.remaining:,}",
        )
    return report.moved


def _ask_to_drain(look: Look) -> Question:
    warning = "They move to other nodes. This one takes no spot until it restarts."
    return Question(look.node(look.query["node"]).spots, warning)


def _retry_capture(system: ActorSystem, target: Fields) -> int:
    return system.quarantine.retry(target.get("item"))


class PartlyDone(RelocationError):
    def __init__(self, count: int, message: str) -> None:
        super().__init__(message)
        self.count = count


ACTIONS: Mapping[str, Action] = {
    "retry": Action(_retry, "Retry", "dead letter", "Retried"),
    "discard": Action(_discard, "Discard", "dead letter", "Discarded", _ask_to_discard),
    "cancel": Action(_cancel, "Cancel", "task", "Cancelled", _ask_to_cancel),
    "pause": Action(_pause, "Pause", "queue", "Paused"),
    "resume": Action(_resume, "Resume", "queue", "Resumed"),
    "pause_tenant": Action(_pause, "Pause", "tenant", "Paused"),
    "resume_tenant": Action(_resume, "Resume", "tenant", "Resumed"),
    "configure": Action(_configure, "Configure", "queue", "Saved the settings of"),
    "fire_timer": Action(_fire_timer, "Fire", "timer", "Fired"),
    "cancel_timer": Action(_cancel_timer, "Cancel", "timer", "Cancelled", _ask_to_cancel_timer),
    "move": Action(_move, "Move", "spot", "Moved"),
    "drain": Action(_drain, "Drain", "spot", "Drained", _ask_to_drain),
    "retry_capture": Action(_retry_capture, "Retry", "file", "The next sweep will try"),
}
