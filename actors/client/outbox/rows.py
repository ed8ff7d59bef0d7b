"""A call as it stands in an outbox: JSON, with its arguments by their public names.

It is checked when it is made, and again when it is read.
"""

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import attrs

from ....messages import Entry, InvalidValue, Timer, checks
from ....messages.instants import from_us, to_us
from ....stores.contract import text
from ....stores.contract.calls import NewCall, NewSignal
from ....stores.contract.relayed import Cancel
from ....stores.enqueueing import Relayed
from ....stores.outbox.table import OutboxTable
from ...runtime.time.clock import Clock, ManualClock
from ..calls.options import Order, new_call
from ..values.arguments import TimerChecker, checked_entry

FORMAT = 1

_encode = json.JSONEncoder(separators=(",", ":"), default=timedelta.total_seconds).encode


class CallTime(NamedTuple):
    """By the caller's clock. How long a row has waited is told by its database's, but in tests."""

    now: int
    is_manual: bool

    @classmethod
    def by(cls, clock: Clock) -> "CallTime":
        return cls(clock.time_ns() // 1000, isinstance(clock, ManualClock))


def dump_publish(entry: Entry, new_id: str, added: Mapping[str, str]) -> str:
    """The task gets `new_id` unless it has its own."""
    checked_entry(entry, new_id, added)
    return _dump("publish", _arguments(entry, added), new_id=new_id)


def dump_set(timer: Timer, time: CallTime, added: Mapping[str, str]) -> str:
    cron = TimerChecker(lambda: time.now * 1000).for_timers(added)(timer).cron
    arguments = _arguments(timer, added)
    if timer.at is not None:
        arguments["at"] = max(to_us(timer.at), 0)
    if cron is not None:
        arguments["tz"] = cron.partition(" ")[0]
    return _dump("set", arguments, time=time)


def dump_enqueue(
    order: Order,
    options: Mapping[str, Any],
    new: NewCall,
    time: CallTime,
    added: Mapping[str, str],
) -> str:
    """`new` is what `new_call` has made of the others."""
    own_headers: Mapping[str, str] = options.get("headers") or {}
    given = {**options, "at": new.at, "headers": {**added, **own_headers}}
    arguments = {name: value for name, value in given.items() if value is not None}
    more = {"order": order._asdict(), "needs_alias": new.needs_alias}
    return _dump("enqueue", arguments, new_id=new.id, time=time, **more)


def dump_signal(signal: NewSignal) -> str:
    return _dump("signal", signal._asdict())


def dump_cancel(queue: str, key: str, name: str, tenant: str) -> str:
    text.stored_identity(queue, tenant, key, name)
    return _dump("cancel", {"queue": queue, "key": key, "name": name, "tenant": tenant})


def load(stored: str, age: int, now: CallTime) -> Relayed:
    """Raises `InvalidValue`."""
    try:
        row = json.loads(stored)
        if row["format"] != FORMAT:
            raise InvalidValue(
                f"it has format {row['format']!r}, and this Tickwright reads {FORMAT}: upgrade it"
            )
        return _load(row, age, now)
    except InvalidValue:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        raise InvalidValue(f"it can't be decoded: {type(error).__name__}: {error}") from None


def erase(table: OutboxTable, tenant: str) -> int:
    """Delete that tenant's calls, a page at a time, and count them."""
    count = after = 0
    while rows := table.page(after):
        theirs = [(id, made_at) for id, made_at, call in rows if _tenant_of(call) == tenant]
        count, after = count + (table.remove(theirs) if theirs else 0), rows[-1][0]
    return count


def _tenant_of(stored: str) -> str | None:
    """None if the row is too damaged to tell."""
    try:
        row = json.loads(stored)
        if row["call"] == "signal":
            return text.tenant_of(row["with"]["key"])
        return text.escape(row["with"].get("tenant", ""))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def _load(row: dict[str, Any], age: int, now: CallTime) -> Relayed:
    arguments = row["with"]
    match row["call"]:
        case "publish":
            new_id = text.stored_name("id", row["new_id"])
            return checked_entry(Entry(**arguments), new_id, {})[1]
        case "set":
            time = CallTime(*row["time"])
            if "at" in arguments:
                arguments["at"] = from_us(arguments["at"])
            timer = TimerChecker(lambda: time.now * 1000).for_timers({})(Timer(**arguments))
            return timer._replace(ago=_waited(time, age, now))
        case "enqueue":
            if "at" in arguments:
                arguments["at"] = from_us(arguments["at"])
            call = new_call(
                Order(**row["order"]), arguments, text.stored_name("id", row["new_id"]), {}
            )
            waited = _waited(CallTime(*row["time"]), age, now)
            return call._replace(ago=waited, needs_alias=bool(row["needs_alias"]))
        case "signal":
            for name in ("queue", "key", "id", "content"):
                checks.instance(name, arguments[name], str)
            return NewSignal(**arguments)
        case "cancel":
            return Cancel(*text.stored_identity(**arguments))
        case other:
            raise InvalidValue(f"it is a call that this Tickwright doesn't know: {other!r}")


def _waited(made: CallTime, age: int, now: CallTime) -> int:
    return max(int(now.now - made.now if now.is_manual and made.is_manual else age), 0)


def _arguments(value: Entry | Timer, added: Mapping[str, str]) -> dict[str, Any]:
    given = {
        field.name: it
        for field in attrs.fields(Entry if isinstance(value, Entry) else Timer)
        if (it := getattr(value, field.name)) is not field.default
    }
    if added or value.headers is not None:
        given["headers"] = {**added, **(value.headers or {})}
    return given


def _dump(call: str, arguments: dict[str, Any], **more: object) -> str:
    return _encode({"format": FORMAT, "call": call, "with": arguments, **more})
