"""One batch of one shape: its cursor, its removal and its announcements."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from ...messages import RowsExpired
from ...stores.contract import text
from ...stores.contract.backlog import NewTask
from ...stores.contract.steps import in_steps
from ...stores.tables.shape import Forecast, Forecasting, Removal, Row, Scan, Shape
from ..client.connection.link import StoreLink
from ..client.connection.record_spaces import Space, machine_of, space_name
from ..client.values.stored_tasks import task_content
from .holdouts import UNDECIDED, Holdouts, Span
from .sizing import FEWEST, next_size


def space_of(link: StoreLink, shape: Shape) -> str:
    return space_name(
        "ttl", machine_of(link, shape.source.local), shape.name, shape.source.identity
    )


def combined(first: RowsExpired, second: RowsExpired) -> RowsExpired:
    def both(a: Any, b: Any) -> Any:
        if isinstance(a, bool):
            return a or b
        if isinstance(a, tuple):  # of names, which each batch repeats
            return b
        if isinstance(a, Mapping):
            a = cast("Mapping[str, Any]", a)
            return {**a, **{key: both(a[key], b[key]) if key in a else b[key] for key in b}}
        return a + b

    names = attrs.fields_dict(RowsExpired)
    return RowsExpired(
        **{name: both(getattr(first, name), getattr(second, name)) for name in names}
    )


def dry_report_of(shape: Shape, cutoff: int, scan: Scan) -> RowsExpired:
    source, forecast = shape.source, Forecast({}, ())
    if scan.expired and isinstance(source, Forecasting):
        forecast = source.forecast(shape, cutoff, scan)
    protected = min(sum(forecast.protected_by.values()), scan.expired)
    removal = Removal(
        expired=scan.expired - protected,
        versions=scan.versions,
        protected=protected,
        protected_by=forecast.protected_by,
    )
    cascades_to = {shape.name: tuple(forecast.cascades_to)} if forecast.cascades_to else {}
    return attrs.evolve(_report_of(shape, scan, removal), cascades_to=cascades_to)


def _report_of(shape: Shape, scan: Scan, removal: Removal) -> RowsExpired:
    protected_by = Counter(removal.protected_by) + Counter({UNDECIDED: scan.undecided})
    return RowsExpired(
        shapes_scanned=1,
        rows_examined=scan.examined,
        rows_expired=removal.expired,
        versions_dropped=removal.versions,
        rows_unreadable=scan.unreadable,
        rows_protected=removal.protected + scan.undecided,
        bytes_found={shape.name: scan.size},
        bytes_reclaimed={shape.name: removal.reclaimed},
        protected_by={shape.name: dict(protected_by)} if protected_by else {},
        more=scan.end is not None,
    )


class ShapeWork:
    """Its space has the records "walked", with when the last walk ended, "cursor" during a walk,
    and "intent" between a scan and its announcements.
    """

    def __init__(self, link: StoreLink, name: str, owner: str) -> None:
        self.space = Space(link, name)
        self.holdouts = Holdouts()
        self._clock = link.clock
        self._own_walk: str | None = None  # the record "walked", as this last wrote it
        self._policy = ""
        self._size = FEWEST
        self._store = link.store
        self._owner = owner
        self._removed: tuple[str, Sequence[Row] | None] = ("", None)  # an intent, and what went

    def due_in(self, interval: float, first_in: float) -> float:
        """Seconds until the next walk, whichever process made the last. Hold the space first."""
        records, now = self.space.records, self._clock.time_ns() / 1e9
        if "cursor" in records or "intent" in records or self.holdouts.next_visit:
            return 0
        if "walked" not in records:
            self._note_walk(now + first_in - interval)
        _, walked = json.loads(records["walked"])
        return max(round(walked + interval - now, 3), 0) if walked <= now else 0

    @property
    def walked_last(self) -> bool:
        """Whether no other process has walked the shape since this one did."""
        return self.space.records.get("walked") == self._own_walk

    def _note_walk(self, at: float) -> None:
        self._own_walk = json.dumps([self._owner, at])
        self.space.write({"walked": self._own_walk, "cursor": None})

    def batch(self, shape: Shape, cutoff: int, limit: int | None, *, anew: bool) -> RowsExpired:
        """Call it with the space held. A failure of the removal leaves the cursor in place.

        Without a `limit`, the batch is sized by the time that the last one took.
        """
        space, holdouts = self.space, self.holdouts
        policy = repr((shape.ttl, shape.anchor, shape.keep, shape.announce, shape.tz))
        policy = hashlib.sha256(policy.encode()).hexdigest()[:16]
        changed, self._policy = policy != self._policy, policy
        self._announce(shape)
        if not anew and not changed and (span := holdouts.next_visit):
            return self._visit_again(shape, cutoff, span)
        try:
            _, stored_policy, cursor = json.loads(space.records.get("cursor", "[0, 0, 0]"))
            after = cursor if stored_policy == policy and not anew else None
            if after is None or changed:
                holdouts.begin_walk(cutoff, try_all=anew or changed)
            scan = shape.source.scan(shape, cutoff, after, limit or self._size)
        except Exception:
            self.forget("cursor")
            raise
        removal = self._remove(shape, cutoff, attrs.evolve(scan, refused=holdouts.refused))
        # What is announced is stored first, and an intent should be small.
        self._size = next_size(self._size, scan, removal) if shape.announce is None else FEWEST
        if scan.end is None:
            self._note_walk(self._clock.time_ns() / 1e9)
        else:
            space.write({"cursor": json.dumps([self._owner, policy, scan.end])})
        holdouts.note_doubts(scan)
        report = _report_of(shape, scan, holdouts.note(scan, removal))
        return attrs.evolve(report, more=report.more or holdouts.next_visit is not None)

    def _visit_again(self, shape: Shape, cutoff: int, span: Span) -> RowsExpired:
        try:
            scan = shape.source.scan(shape, cutoff, span.cursor, span.rows)
        except Exception:
            self._policy = ""  # the walk begins anew
            raise
        removal = self.holdouts.note(scan, self._remove(shape, cutoff, scan))
        report = _report_of(shape, Scan(start=None, end=None), removal)  # none is examined anew
        return attrs.evolve(report, more=self.holdouts.next_visit is not None)

    def _remove(self, shape: Shape, cutoff: int, scan: Scan) -> Removal:
        if not scan.expired:
            return Removal()
        if shape.announce is not None:
            self.space.write({"intent": json.dumps([shape.announce, scan.rows])})
        removal = shape.source.remove(shape, cutoff, scan)
        self._removed = (self.space.records.get("intent", ""), removal.rows)
        self._announce(shape)
        return removal

    def forget(self, *names: str) -> None:
        if stored := [name for name in names if name in self.space.records]:
            self.space.write(dict.fromkeys(stored))

    def is_ours(self) -> bool:
        last = self.space.records.get("cursor") or self.space.records.get("walked", "")
        return last.startswith(json.dumps([self._owner])[:-1])

    def _announce(self, shape: Shape) -> None:
        """Publish the intents whose rows are gone, whether just now or before a crash."""
        if (intent := self.space.records.get("intent")) is None:
            return
        queue, rows = json.loads(intent)
        known, gone = self._removed
        if gone is None or known != intent:
            gone = shape.source.gone([Row(*row) for row in rows])
        kind, queue = text.escape(shape.name), text.escape(queue)
        entries = [
            NewTask(
                queue,
                text.stored_key("", row.key),
                0,
                os.urandom(12).hex(),
                task_content(kind, None, _payload(row)),
            )
            for row in gone
        ]
        for step in in_steps(entries, lambda entry: len(entry.content)):
            self._store.backlog.publish(step)
        self.space.write({"intent": None})
        self._removed = ("", None)


def _payload(row: Row) -> str:
    """The row's content, less its largest values if it is too big for an entry."""
    content = dict(row.content)
    while True:
        try:
            return text.dump(content)
        except ValueError:
            size, name = max((len(json.dumps(value)), name) for name, value in content.items())
            if size < 100:
                raise
            content[name] = {"omitted_bytes": size}
