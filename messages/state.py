"""A captured spot, and its JSON form."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import attrs

from .errors import RelocationError

STATE_VERSION = 1


@attrs.frozen
class TimerState:
    """One captured timer. A one-shot has no `period_ms`.

    `declared` says that it came from `@every`, so the restoring code must declare it too.
    """

    name: str
    handler: str
    period_ms: int | None
    overrun: str
    max_catch_up: int
    stop_on_error: bool
    started_at_unix_ms: int
    delivery_index: int
    last_scheduled_index: int
    next_due_at_unix_ms: int
    declared: bool = True
    stopped: bool = False


@attrs.frozen
class SpotState:
    """All that a spot needs to go on elsewhere: its fields as JSON values, and its timers.

    `spot_version` is that of its class, and `tasks` names those of `start_task` that had not ended.
    """

    id: str
    spot_type: str
    fields: Mapping[str, Any]
    timers: tuple[TimerState, ...]
    version: int = STATE_VERSION
    epoch: int = 0  # of a durable spot, which only the store may hand over
    spot_version: int = attrs.field(default=1, kw_only=True, hash=False)
    tasks: tuple[str, ...] = attrs.field(default=(), kw_only=True, hash=False)

    def to_json(self) -> str:
        """As text that `from_json` reads, in this release and all later ones."""
        timers = [{name: getattr(timer, name) for name in _TIMER} for timer in self.timers]
        return state_json(
            self.id,
            self.spot_type,
            self.fields,
            timers,
            self.epoch,
            self.spot_version,
            self.tasks,
            self.version,
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read the `text` that `to_json` gave.

        Raises `RelocationError`, naming the field, if this is no state of a known version.
        """
        try:
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise RelocationError(f"the captured state is not JSON: {error}") from error
        rare: dict[str, Any] = {}
        if isinstance(data, dict):
            # First, because another version may differ in any other way too.
            check_version(cast("dict[str, Any]", data).get("version"))
            rare = _take_rare_fields(cast("dict[str, Any]", data))
        state = _record("the captured state", cast("object", data), _STATE)
        timers = tuple(
            TimerState(**_record(f"timers[{index}]", timer, _TIMER))
            for index, timer in enumerate(state.pop("timers"))
        )
        return cls(timers=timers, **state, **rare)


_Layout = Mapping[str, tuple[type, ...]]
_STATE: _Layout = {
    "version": (int,),
    "epoch": (int,),
    "id": (str,),
    "spot_type": (str,),
    "fields": (dict,),
    "timers": (list,),
}
_TIMER: _Layout = {
    field.name: getattr(field.type, "__args__", (field.type,)) for field in attrs.fields(TimerState)
}
_dump = json.JSONEncoder(separators=(",", ":")).encode


def state_json(
    id: str,
    spot_type: str,
    fields: Mapping[str, Any],
    timers: list[dict[str, Any]],
    epoch: int,
    spot_version: int,
    tasks: Sequence[str],
    version: int = STATE_VERSION,
) -> str:
    """The last two fields are left out unless they are needed, as older releases refuse them."""
    state: dict[str, Any] = {
        "version": version,
        "epoch": epoch,
        "id": id,
        "spot_type": spot_type,
        "fields": fields,
        "timers": timers,
    }
    if spot_version != 1:
        state["spot_version"] = spot_version
    if tasks:
        state["tasks"] = tasks
    return _dump(state)


def _take_rare_fields(data: dict[str, Any]) -> dict[str, Any]:
    version, tasks = data.pop("spot_version", 1), data.pop("tasks", [])
    if type(version) is not int or version < 1:
        raise RelocationError(f"spot_version must be 1 or more, not {reprlib.repr(version)}")
    if type(tasks) is not list or not all(type(it) is str for it in cast("list[object]", tasks)):
        raise RelocationError("tasks of the captured state must be a list of names")
    return {"spot_version": version, "tasks": tuple(cast("list[str]", tasks))}


def check_version(version: object) -> None:
    if version != STATE_VERSION:
        raise RelocationError(
            f"the captured state has version {reprlib.repr(version)}, "
            f"and this Tickwright reads version {STATE_VERSION}"
        )


def check_timer(timer: TimerState) -> None:
    """Check the types in a `TimerState`, which may have been built by hand."""
    _record(f"timer {timer.name!r}", {name: getattr(timer, name) for name in _TIMER}, _TIMER)


def _record(what: str, data: object, layout: _Layout) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise RelocationError(f"{what} must be a JSON object, not {reprlib.repr(data)}")
    record = cast("dict[str, Any]", data)
    if record.keys() != layout.keys():
        name = min(record.keys() ^ layout.keys())
        problem = "lacks the" if name in layout else "has an unknown"
        raise RelocationError(f"{what} {problem} field {reprlib.repr(name)}")
    for name, value in record.items():
        if type(value) not in layout[name]:
            raise RelocationError(
                f"{name} of {what} must be {layout[name][0].__name__}, not {reprlib.repr(value)}"
            )
    return record
