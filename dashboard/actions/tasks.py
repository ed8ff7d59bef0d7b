"""Retrying, discarding, cancelling and signalling tasks."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from datetime import datetime

from ...actors import ActorSystem
from ...messages import InvalidValue, TaskInfo
from ..look import Look
from ..search import Search
from ..visit import Fields
from ..words import digest
from .action import Action, Question

MOST_CANCELLED = 5000  # tasks, in one go
_MOST_SEARCHED = 10 * MOST_CANCELLED  # for those, as some will have ended


def _retry(system: ActorSystem, target: Fields) -> int:
    return _remove_dead(system.backlog.retry, system, target)


def _start_over(system: ActorSystem, target: Fields) -> int:
    return _remove_dead(functools.partial(system.backlog.retry, start_over=True), system, target)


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


def _ask_about_dead(warning: str, look: Look) -> Question | None:
    target = look.query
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


def _until(target: Fields) -> datetime | None:
    try:
        return datetime.fromisoformat(target["until"]) if "until" in target else None
    except ValueError:
        raise InvalidValue("until must be a time in ISO 8601") from None


def _cancel(system: ActorSystem, target: Fields) -> int:
    cancel = system.backlog.cancel
    if "ref" in target:
        return int(system.task(target["ref"]).cancel())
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
    if "id" in target or "ref" in target:
        task = look.task()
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
        for page in search._replace(state=state).pages(system.backlog, None, 250):
            yield from filter(_is_unfinished, page.tasks)


def _is_unfinished(task: TaskInfo) -> bool:
    return task.state in ("waiting", "running", "retrying")


def _signal(system: ActorSystem, form: Fields) -> int:
    name = form["signal"] = form["signal"].strip()
    if not name:
        raise InvalidValue("Type the name of the signal.")
    try:
        value = json.loads(form.get("value", "").strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"The value is not JSON: {error}. Text goes in double quotes.") from None
    return int(system.task(form["ref"]).send(name, value, id=form.filled("once")))


_NO_LONGER_DEAD = "Nothing was done: those dead letters {where} had gone already."
ACTIONS = {
    "retry": Action(_retry, "Retried {count} {where}.", _NO_LONGER_DEAD, "dead letter"),
    "start_over": Action(
        _start_over,
        "Started {count} over {where}.",
        _NO_LONGER_DEAD,
        "workflow",
        functools.partial(_ask_about_dead, "All its steps run again, also those that are done."),
        "Start {count} over",
    ),
    "discard": Action(
        _discard,
        "Discarded {count} {where}.",
        _NO_LONGER_DEAD,
        "dead letter",
        functools.partial(_ask_about_dead, "They are deleted for good, with their payloads."),
        "Discard {count}",
    ),
    "cancel": Action(
        _cancel,
        "Cancelled {count} {where}.",
        "Nothing was cancelled: those tasks {where} had ended already.",
        ask=_ask_to_cancel,
        proposal="Cancel {count}",
    ),
    "signal": Action(
        _signal,
        "Sent the signal {signal} to the task {where}.",
        "The signal {signal} was not sent: the task {where} has ended.",
    ),
}
