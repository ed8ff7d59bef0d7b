"""One task, and if it is a workflow, its steps on a timeline."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ...actors import ActorSystem
from ...messages import InvalidValue, StepInfo, TaskInfo, TaskNotFound
from ..look import Look, Page
from ..search import in_brief

_STEPS_A_PAGE = 100
_MOST_GATHERS = 5  # of a page, whose children are read


class Bar(NamedTuple):
    """A step on the timeline, in percent of its width."""

    step: StepInfo
    left: float
    width: float
    children: Sequence[TaskInfo]


def task(look: Look) -> Page:
    if (found := look.task()) is None:
        return Page("finished", {}, 404)
    ref_id, steps, unreadable = found.ref_id, None, None
    try:
        steps = ref_id and look.read(("steps", ref_id), look.system.task(ref_id).steps)
    except (InvalidValue, TaskNotFound) as error:
        unreadable = str(error)
    steps = list(steps or ())
    part = look.part(steps, _STEPS_A_PAGE)
    gathers = tuple(step.child_ids for step in part.rows if step.child_ids)[-_MOST_GATHERS:]
    children = look.read(("children", gathers), lambda: _read(look.system, gathers))
    has_ended = found.state in ("done", "dead", "cancelled")
    failed = [step for step in steps if step.state == "failed"]
    values = {
        "task": found,
        "has_ended": has_ended,
        "unreadable": unreadable,
        "part": part,
        "bars": _bars(part.rows, None if has_ended else look.now, children or {}),
        "awaited": [step for step in steps if step.ended_at is None and not has_ended],
        "failed_step": failed[-1] if failed and found.state == "dead" else None,
    }
    return Page("task", values)


def _read(system: ActorSystem, gathers: Sequence[Sequence[str]]) -> dict[str, TaskInfo]:
    found = ((id, system.task(id).info()) for ids in gathers for id in ids)
    return {id: in_brief(child) for id, child in found if child}


def _bars(
    steps: Sequence[StepInfo], now: datetime | None, children: dict[str, TaskInfo]
) -> list[Bar]:
    if not steps:
        return []
    first = min(step.started_at for step in steps)
    last = max(step.ended_at or now or step.started_at for step in steps)
    span = max((last - first).total_seconds(), 1e-6)

    def percent(instant: datetime) -> float:
        return round(99 * (instant - first).total_seconds() / span, 1)

    return [
        Bar(
            step,
            left := percent(step.started_at),
            round(max(percent(step.ended_at or last) - left, 1), 1),
            [children[id] for id in step.child_ids if id in children],
        )
        for step in steps
    ]
