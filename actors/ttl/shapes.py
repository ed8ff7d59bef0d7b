"""One batch of one shape: its cursor, its removal and its announcements."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from ...messages import RowsExpired
from ...stores import text
from ...stores.contract import NewEntry
from ...stores.steps import in_steps
from ...stores.tables.shape import Removal, Row, Scan, Shape
from ..client.batches import body_of
from ..client.link import StoreLink
from ..client.spaces import Space, machine_of, space_name
from .holdouts import Holdouts, Span
from .sizing import FEWEST, next_size


def space_of(link: StoreLink, shape: Shape) -> str:
    return space_name(
        "ttl", machine_of(link, shape.source.local), shape.name, shape.source.identity
    )


def combined(first: RowsExpired, second: RowsExpired) -> RowsExpired:
    def both(a: Any, b: Any) -> Any:
        if isinstance(a, bool):
            return a or b
        if isinstance(a, Mapping):
            a = cast("Mapping[str, Any]", a)
            return {**a, **{key: both(a[key], b[key]) if key in a else b[key] for key in b}}
        return a + b

    names = attrs.fields_dict(RowsExpired)
    return RowsExpired(
        **{name: both(getattr(first, name), getattr(second, name)) for name in names}
    )


def report_of(shape: Shape, scan: Scan, removal: Removal) -> RowsExpired:
    return RowsExpired(
        shapes_scanned=1,
        rows_examined=scan.examined,
        rows_expired=removal.expired,
        versions_dropped=removal.versions,
        rows_unreadable=scan.unreadable,
        rows_protected=removal.protected,
        bytes_found={shape.name: scan.size},
        bytes_reclaimed={shape.name: removal.reclaimed},
        protected_by={shape.name: removal.protected_by} if removal.protected_by else {},
        more=scan.end is not None,
    )


class ShapeWork:
    """Its space has the records "cursor" and, between the scan and the announcements, "intent"."""

    def __init__(self, link: StoreLink, name: str, owner: str) -> None:
        self.space = Space(link, name)
        self.holdouts = Holdouts()
        self.unreadable = ""  # why rows of the last batch were
        self._policy = ""
        self._size = FEWEST
        self._store = link.store
        self._owner = owner
        self._removed: tuple[str, Sequence[Row] | None] = ("", None)  # an intent, and what went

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
            self.forget_cursor()
            raise
        self.unreadable = scan.cause
        removal = self._remove(shape, cutoff, attrs.evolve(scan, refused=holdouts.refused))
        # What is announced is stored first, and an intent should be small.
        self._size = next_size(self._size, scan, removal) if shape.announce is None else FEWEST
        if scan.end is None:
            self.forget_cursor()
        else:
            space.write({"cursor": json.dumps([self._owner, policy, scan.end])})
        report = report_of(shape, scan, holdouts.note(scan, removal))
        return attrs.evolve(report, more=report.more or holdouts.next_visit is not None)

    def _visit_again(self, shape: Shape, cutoff: int, span: Span) -> RowsExpired:
        try:
            scan = shape.source.scan(shape, cutoff, span.cursor, span.rows)
        except Exception:
            self._policy = ""  # the walk begins anew
            raise
        removal = self.holdouts.note(scan, self._remove(shape, cutoff, scan))
        report = report_of(shape, Scan(start=None, end=None), removal)  # none is examined anew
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

    def forget_cursor(self) -> None:
        if "cursor" in self.space.records:
            self.space.write({"cursor": None})

    def is_ours(self) -> bool:
        return self.space.records.get("cursor", "").startswith(json.dumps([self._owner])[:-1])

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
            NewEntry(
                queue,
                text.stored_key("", row.key),
                0,
                body_of(os.urandom(12).hex(), kind, None, _payload(row)),
                None,
            )
            for row in gone
        ]
        for step in in_steps(entries, lambda entry: len(entry.body)):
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
