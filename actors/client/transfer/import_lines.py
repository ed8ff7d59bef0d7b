"""An export's lines, checked and in the form that the store takes."""

import collections
import hashlib
import json
import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from ....messages import InvalidValue, QueueSettings, StoreMismatch, checks
from ....stores.contract import text
from ....stores.contract.journals import Addition, Owner
from ....stores.contract.timers import StoredTimer
from ....stores.migrations.contents import with_plain_headers
from ....stores.rules.cron import next_after, stored_cron
from ..backlog.queues import checked_settings
from ..values.arguments import checked_priority, micros
from .export_lines import END, FORMAT, HEADER
from .line_fields import Line, LineFields
from .spot_lines import DATA_KINDS, data_of_line, spot_of_line
from .task_lines import STATES, task_of_line

_OF_TASKS = (*STATES, "journal", "name")
_KINDS = ("tickwright", "end", "queue", "timer", *_OF_TASKS, *DATA_KINDS, "spot", "record")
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
                kind = checks.choice("type", line.pop("type"), _KINDS)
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
                fields = LineFields(line, f"a {kind}")
                if kind in STATES:
                    new_id = _new_id(line, before, so_far.hexdigest())
                    row = task_of_line(STATES[kind], fields, new_id)
                    row = row._replace(id=new_id) if before else row
                else:
                    row = _row(kind, fields, machine)
                fields.check_all_taken()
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


def _identity(kind: str, line: Line) -> bytes:
    """The same for two lines of which a store would keep one."""
    fields = {"space": None, "queue": None, "tenant": "", "key": None}
    fields |= {"id": None} if kind in STATES else {"name": "timer"}
    named = [kind in STATES or kind, *(line.get(name, default) for name, default in fields.items())]
    return hashlib.sha256(repr(named).encode()).digest()[:12]


def _new_id(line: Line, earlier: int, digest_so_far: str) -> str:
    """For a task that has no id, or that of so many earlier lines. Each import gives the same."""
    if not line.get("id"):
        return digest_so_far[:24]
    return f"{text.stored_name('id', line['id'])}-{earlier + 1}"


def _row(kind: str, fields: LineFields, machine: str) -> Any:
    if kind == "queue":
        return _queue_row(fields.name("queue"), fields.take("settings"))
    if kind == "journal":
        owner = Owner(fields.name("queue"), fields.key(), fields.name("id"))
        return Addition(owner, None, fields.text("entry"), fields.instant("at"))
    if kind == "name":
        return fields.text("name"), fields.text("value")
    if kind == "record":
        space = fields.text("space").replace(f":{socket.gethostname()}:", f":{machine}:")
        return space, fields.text("name"), fields.text("value")
    if kind in DATA_KINDS:
        return data_of_line(kind, fields)
    return spot_of_line(fields) if kind == "spot" else _timer_row(fields)


def _timer_row(fields: LineFields) -> StoredTimer:
    which = (fields.name("queue"), fields.key(), fields.name("name", "timer"))
    priority, due = checked_priority(fields.take("priority", 0)), fields.instant("due_at")
    set_at, is_damaged = fields.instant("set_at", due), "damaged" in fields
    content = with_plain_headers(fields.text("damaged")) if is_damaged else fields.content()
    every, cron, tz = (fields.take(field, None) for field in ("every", "cron", "tz"))
    if cron is not None and every is not None:
        raise InvalidValue("a timer has every or cron, not both")
    if cron is not None:
        next_after(cron := stored_cron(cron, tz), 0)
    every = None if every is None else micros("every", every)
    first = fields.instant("first_set_at", set_at)
    return StoredTimer(due, *which, set_at, priority, every, cron, content, first)


def _queue_row(name: str, settings: Any) -> _Queue:
    given: dict[str, Any] = {**checks.instance("settings", settings, dict)}  # pyright: ignore
    tenants = checks.several("paused_tenants", given.pop("paused_tenants", ()))
    for unknown in given.keys() - attrs.fields_dict(QueueSettings):
        raise InvalidValue(f"a queue has no setting {unknown!r}")
    return _Queue(
        name, checked_settings(given), [text.stored_name("a tenant", each) for each in tenants]
    )
