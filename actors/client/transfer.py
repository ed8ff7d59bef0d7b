"""A store's content as JSON Lines, and back."""

import collections
import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...messages import InvalidValue, StoreMismatch, checks
from ...messages.instants import from_us, to_us
from ...stores import text
from ...stores.cluster import NewSpot
from ...stores.contract import LAST_US, Death, KeptEntry, Scope, Store, StoredTimer
from ...stores.cron import next_after, stored_cron
from ...stores.paths import absolute
from ...stores.steps import in_steps
from ..runtime.twins import HasTwins, twin
from .batches import body_of, task_of
from .link import StoreLink
from .spaces import machine_of
from .timers import checked_priority, micros, waiting_timer

FORMAT = 1
_STEP = 1000
_MAX_LINE = 64 << 20
_HEADER = {"type": "tickwright", "format": FORMAT}

T = TypeVar("T")
Line = dict[str, Any]


class Transfer(HasTwins):
    """`system.transfer`. Stop the nodes first: an export is no snapshot of a store in use."""

    def __init__(self, link: StoreLink) -> None:
        self._link = link
        self._calls = link.calls

    @twin
    async def export(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Write all timers, entries, dead letters, spots and records to the file at `path`.

        Returns how many of each. The file appears only once it is whole.

        Raises:
            InvalidValue: Something that is no export is at that path.
            OSError: The file can't be written.
        """
        path = absolute(path)

        def export(store: Store) -> dict[str, int]:
            counts, draft = collections.Counter[str](), Path(f"{os.fspath(path)}.part")
            store.timers.overdue_by()  # fail before any file is made
            _check_replaceable(Path(path), Path(self._link.url.path))
            try:
                with draft.open("w", encoding="ascii", newline="\n") as file:
                    print(json.dumps(_HEADER), file=file)
                    for line in _with_pauses(_lines(store, machine_of(self._link))):
                        counts[line["type"]] += 1
                        print(json.dumps(line), file=file)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            return dict(counts)

        return await self._calls.read(export)

    @twin
    async def load(self, path: str | os.PathLike[str]) -> dict[str, int]:
        """Add the export at `path` to the store, once all its lines have been checked.

        A spot that exists is left alone. To repeat it within ten minutes adds nothing twice. The
        counts that it returns name such lines apart, as in "entry that exists".

        Raises:
            InvalidValue: The file is no export, or a line is damaged. Nothing has been added.
            OSError: The file can't be read.
        """
        path = absolute(path)

        def check(_: Store) -> None:
            if os.path.exists(path) and not os.path.isfile(path):
                raise InvalidValue(f"{path} must be a regular file, as it is read twice")
            collections.deque(_with_pauses(_read(path, machine)), maxlen=0)

        def load(store: Store) -> Iterator[None]:
            for step in in_steps(_read(path, machine), lambda row: row.size):
                counts.update(_load(store, step))
                yield

        machine, counts = machine_of(self._link), collections.Counter[str]()
        await self._calls.read(check)
        await self._calls.steps(load)
        return dict(counts)


class _Row(NamedTuple):
    """A line, in the form that the store takes."""

    kind: str
    content: Any
    size: int
    repeats: bool  # an earlier line's timer or record, which it replaces


def _load(store: Store, rows: list[_Row]) -> Iterator[str]:
    """Yields what to count each row as."""
    if timers := [row.content for row in rows if row.kind == "timer"]:
        store.timers.load(timers)
    for kind in ("entry", "dead"):
        if entries := [row.content for row in rows if row.kind == kind]:
            added = store.backlog.load(entries)
            yield from [kind] * added + [f"{kind} that exists"] * (len(entries) - added)
    for kind, content, _, repeats in rows:
        if kind == "record":
            space, name, value = content
            holder = store.records.hold(space, "import", 10**6)[0]
            store.records.write(space, holder, {name: value})
            store.records.release(space, "import")
        if kind == "spot":
            yield "spot" if store.spots.create([content])[0] else "spot that exists"
        elif kind in ("timer", "record"):
            yield f"{kind} that repeats an earlier line" if repeats else kind


def _with_pauses(lines: Iterator[T]) -> Iterator[T]:
    """A thread that drops the GIL often, and only for a moment, is never made to hand it over."""
    pause_at = 0.0
    for line in lines:
        yield line
        if time.monotonic() > pause_at:
            time.sleep(0.0002)
            pause_at = time.monotonic() + 0.002


def _check_replaceable(path: Path, store: Path) -> None:
    """The store's own file isn't even read: to close it would drop this process's locks."""
    if not path.exists():
        return
    if path.is_file() and not (store.is_file() and path.samefile(store)):
        with path.open("rb") as file:
            if not (start := file.read(100)) or b'"type": "tickwright"' in start:
                return
    raise InvalidValue(f"{path} exists and is no export: name another file")


def _lines(store: Store, machine: str) -> Iterator[Line]:
    """In the order in which work moves, so what moves meanwhile is written twice, not never."""
    yield from map(_timer_line, store.timers.scan(Scope(), None, _STEP))
    yield from map(_entry_line, store.backlog.entries())
    for queue in store.backlog.queues():
        for dead in store.backlog.dead(queue, Scope()):
            death = Death(dead.died_at, dead.attempts, dead.error)
            yield _entry_line(
                KeptEntry(
                    queue, dead.key, dead.priority, dead.set_at, dead.due_at, dead.body, death
                )
            )
    for lane in store.spots.lanes:
        last = None
        while ids := store.spots.page(lane, last, 200):
            last = ids[-1]
            for record in filter(None, store.spots.look([(id, None) for id in ids])):
                letters, part = list(record.letters), record
                while part and part.more:
                    (part,) = store.spots.look([(record.id, record.cursor + len(letters))])
                    letters += part.letters if part else ()
                names = {"id": text.unescape(record.id), "spot_type": text.unescape(record.type)}
                yield {
                    "type": "spot",
                    **names,
                    "epoch": record.epoch,
                    "state": record.state,
                    "letters": letters,
                }
    for space in store.records.spaces(""):
        named = space.replace(f":{machine}:", f":{socket.gethostname()}:")
        for name, value in store.records.read(space).items():
            yield {"type": "record", "space": named, "name": name, "value": value}


def _timer_line(stored: StoredTimer) -> Line:
    timer = waiting_timer(stored)
    line: Line = {"type": "timer"}
    for field in ("queue", "tenant", "key", "name", "priority", "every", "cron", "tz"):
        line[field] = getattr(timer, field)
    times = {"due_at": stored.due, "set_at": stored.set_at, "first_set_at": stored.first_set_at}
    line |= {field: from_us(unix_us).isoformat() for field, unix_us in times.items()}
    damaged = isinstance(timer.payload, bytes)
    return line | ({"damaged": stored.payload} if damaged else {"payload": timer.payload})


def _entry_line(entry: KeptEntry) -> Line:
    tenant, key = text.split_key(entry.key)
    line: Line = {"type": "dead" if entry.death else "entry", "queue": text.unescape(entry.queue)}
    line |= {"tenant": tenant, "key": key, "priority": entry.priority}
    line |= {
        "set_at": from_us(entry.set_at).isoformat(),
        "due_at": from_us(entry.due_at).isoformat(),
    }
    if entry.death:
        died_at, attempts, error = entry.death
        line |= {
            "died_at": from_us(died_at).isoformat(),
            "attempts": attempts,
            "error": text.unescape(error),
        }
    try:
        task = task_of(0, 0, 0, 0, entry.body)
    except ValueError:
        return line | {"damaged": entry.body}
    return line | {"id": task.id, "kind": task.kind, "seq": task.seq, "payload": task.payload}


def _read(path: str | os.PathLike[str], machine: str) -> Iterator[_Row]:
    number, started, so_far = 0, False, hashlib.sha256()
    seen = collections.Counter[bytes]()
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, raw in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):  # noqa: B007
                if not raw.strip():
                    continue
                line: Any = checks.instance("a line", json.loads(raw), dict)  # pyright: ignore
                kind = line.pop("type")
                if kind == _HEADER["type"]:
                    if line["format"] != FORMAT:
                        raise StoreMismatch(
                            f"{path} has format {line['format']!r}, "
                            f"and this Tickwright reads format {FORMAT}"
                        )
                    started = True
                    continue
                if not started:
                    raise InvalidValue(f"an export begins with {json.dumps(_HEADER)}")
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
                yield _Row(kind, row, len(raw), before > 0)
    except UnicodeDecodeError:
        raise InvalidValue(f"{path} is not UTF-8: save it in that encoding") from None
    except KeyError as error:
        raise InvalidValue(f"{path}, line {number}: the field {error} is missing") from None
    except (ValueError, TypeError, RecursionError) as error:
        what = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidValue(f"{path}, line {number}: {what}") from None
    if not started:
        raise InvalidValue(f"{path} is empty")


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

    checks.choice("type", kind, ("timer", "entry", "dead", "spot", "record"))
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
        return NewSpot(
            name("id"),
            name("spot_type"),
            "",
            *content,
            checks.whole("epoch", line.pop("epoch", 0), 0, 10**13),
        )
    where = (name("queue"), f"{name('tenant', '')}\t{name('key')}")
    priority, due = checked_priority(line.pop("priority", 0)), instant("due_at")
    set_at, damaged = instant("set_at", due), line.pop("damaged", None)
    payload = (
        text.dump(line.pop("payload", None)) if damaged is None else stored("damaged", damaged)
    )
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
        error = text.escape(checks.instance("error", line.pop("error"), str))
        death = Death(
            instant("died_at"),
            checks.whole("attempts", line.pop("attempts"), 0, 10**9),
            error,
        )
    return KeptEntry(*where, priority, set_at, due, payload, death, unique)
