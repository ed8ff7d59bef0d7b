"""An export's lines, checked and in the form that the store takes."""

import collections
import hashlib
import json
import os
import socket
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from ...messages import InvalidValue, StoreMismatch, checks
from ...messages.instants import to_us
from ...stores.contract import text
from ...stores.contract.cluster import ASLEEP, NewSpot, VersionedType
from ...stores.contract.store import LAST_US, Death, KeptEntry, StoredTimer
from ...stores.rules.cron import next_after, stored_cron
from ...stores.rules.limits import Settings
from .arguments import checked_priority, micros
from .batches import body_of, join_error
from .export_lines import END, FORMAT, HEADER, Line
from .queues import checked_settings

_MAX_LINE = 64 << 20
_CUT_SHORT = f"the last line of an export, {json.dumps(END)}, is missing: it was cut short"


class Row(NamedTuple):
    """A line, in the form that the store takes."""

    kind: str
    content: Any
    size: int
    identity: bytes
    repeats: bool  # an earlier line's timer or record, which it replaces


class _Queue(NamedTuple):
    name: str
    settings: dict[str, Any]
    paused_tenants: list[str]


def read_rows(path: str | os.PathLike[str], machine: str) -> Iterator[Row]:
    number, started, lacks_end, so_far = 0, False, False, hashlib.sha256()
    seen = collections.Counter[bytes]()
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, raw in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):  # noqa: B007
                if not raw.strip():
                    continue
                line: Any = checks.instance("a line", json.loads(raw), dict)  # pyright: ignore
                kind = line.pop("type")
                if kind == HEADER["type"]:
                    if line["format"] not in range(1, FORMAT + 1):
                        raise StoreMismatch(
                            f"{path} has format {line['format']!r}, "
                            f"and this Tickwright reads up to {FORMAT}"
                        )
                    if lacks_end:
                        raise InvalidValue(f"another export begins, but {_CUT_SHORT}")
                    started, lacks_end = True, line["format"] >= 3
                    continue
                if not started:
                    raise InvalidValue(f"an export begins with {json.dumps(HEADER)}")
                if kind == END["type"]:
                    lacks_end = False
                    continue
                so_far.update(raw.strip().encode())
                before = seen[identity := _identity(kind, line)]
                seen[identity] += 1
                # What has an id is known by that, so that an edit doesn't make all after it new.
                # A line that was copied, id and all, is an entry of its own.
                own = repr((kind, line.get("id"), line.get("set_at"))) + str(before or "")
                digest = hashlib.sha256(own.encode()) if line.get("id") else so_far
                row = _row(kind, line, machine, digest.hexdigest()[:24])
                for unknown in line:
                    raise InvalidValue(f"a {kind} has no field {unknown!r}")
                yield Row(kind, row, len(raw), identity, before > 0)
    except UnicodeDecodeError:
        raise InvalidValue(f"{path} is not UTF-8: save it in that encoding") from None
    except KeyError as error:
        raise InvalidValue(f"{path}, line {number}: the field {error} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        what = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidValue(f"{path}, line {number}: {what}") from None
    if not started:
        raise InvalidValue(f"{path} is empty")
    if lacks_end:
        raise InvalidValue(f"{path} ends at line {number}, and {_CUT_SHORT}")


def _identity(kind: object, line: Line) -> bytes:
    """The same for two lines of which a store would keep one."""
    fields = {"space": None, "queue": None, "tenant": "", "key": None}
    fields |= {"id": None, "set_at": None} if kind in ("entry", "dead") else {"name": "timer"}
    named = [kind, *(line.get(field, default) for field, default in fields.items())]
    return hashlib.sha256(repr(named).encode()).digest()[:12]


def _row(kind: object, line: Line, machine: str, unique: str) -> Any:
    """Takes from `line` the fields that it knows."""

    def name(field: str, *default: str) -> str:
        return text.stored_name(field, line.pop(field, *default))

    def stored(field: str, value: object) -> str:
        text.to_bytes(checked := checks.instance(field, value, str))
        return checked

    def instant(field: str, *default: int) -> int:
        if default and field not in line:
            return default[0]
        given = datetime.fromisoformat(line.pop(field))
        if given.tzinfo is None:
            raise InvalidValue(f"{field} is naive: end it with Z for UTC, or with its offset")
        return checks.whole(field, to_us(given), 0, LAST_US)

    checks.choice("type", kind, ("queue", "timer", "entry", "dead", "spot", "record"))
    if kind == "queue":
        return _queue_row(name("queue"), line.pop("settings"))
    if kind == "record":
        space = stored("space", line.pop("space")).replace(
            f":{socket.gethostname()}:", f":{machine}:"
        )
        return space, stored("name", line.pop("name")), stored("value", line.pop("value"))
    if kind == "spot":
        letters: list[Any] = checks.instance("letters", line.pop("letters", []), list)  # pyright: ignore
        content = (
            stored("state", line.pop("state")),
            [stored("a letter", each) for each in letters],
        )
        version = checks.whole("spot_version", line.pop("spot_version", 1))
        asleep = checks.instance("asleep", line.pop("asleep", False), bool) and not letters
        return NewSpot(
            name("id"),
            VersionedType(text.unescape(name("spot_type")), version).dump(),
            ASLEEP if asleep else "",
            *content,
            checks.whole("epoch", line.pop("epoch", 0), 0, 10**13),
        )
    where = (name("queue"), f"{name('tenant', '')}\t{name('key')}")
    priority, due = checked_priority(line.pop("priority", 0)), instant("due_at")
    set_at, damaged = instant("set_at", due), line.pop("damaged", None)
    payload = (
        text.dump(line.pop("payload", None)) if damaged is None else stored("damaged", damaged)
    )
    payload += text.dump_headers(line.pop("headers", None))
    if kind == "timer":
        every, cron, tz = (line.pop(field, None) for field in ("every", "cron", "tz"))
        if cron is not None and every is not None:
            raise InvalidValue("a timer has every or cron, not both")
        if cron is not None:
            next_after(cron := stored_cron(cron, tz), 0)
        every = None if every is None else micros("every", every)
        first = instant("first_set_at", set_at)
        return StoredTimer(
            due, *where, name("name", "timer"), set_at, priority, every, cron, payload, first
        )
    if damaged is None:
        seq = line.pop("seq", None)
        seq = None if seq is None else checks.whole("seq", seq, -(2**63), 2**64)
        payload = body_of(name("id", unique) or unique, name("kind", ""), seq, payload)
    death = None
    if kind == "dead":
        words, traceback = line.pop("error"), line.pop("traceback", "")
        error = join_error(
            checks.instance("error", words, str), checks.instance("traceback", traceback, str)
        )
        death = Death(
            instant("died_at"),
            checks.whole("attempts", line.pop("attempts"), 0, 10**9),
            error,
        )
    return KeptEntry(*where, priority, set_at, due, payload, death, unique)


def _queue_row(name: str, settings: Any) -> _Queue:
    given: dict[str, Any] = {**checks.instance("settings", settings, dict)}  # pyright: ignore
    tenants = checks.several("paused_tenants", given.pop("paused_tenants", ()))
    for unknown in given.keys() - Settings._fields:
        raise InvalidValue(f"a queue has no setting {unknown!r}")
    return _Queue(
        name, checked_settings(given), [text.stored_name("a tenant", each) for each in tenants]
    )
