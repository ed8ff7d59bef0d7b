"""One batch of one shape: its cursor, its removal and its announcements."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import attrs

from ...messages import RowsExpired
from ...stores import text
from ...stores.contract import NewEntry
from ...stores.steps import in_steps
from ...stores.tables.shape import Removal, Row, Scan, Shape
from ..access.batches import body_of
from ..access.link import StoreLink
from ..access.spaces import Space, machine_of, space_name


def space_of(link: StoreLink, shape: Shape) -> str:
    return space_name(
        "ttl", machine_of(link, shape.source.local), shape.name, shape.source.identity
    )


def combined(first: RowsExpired, second: RowsExpired) -> RowsExpired:
    def both(a: Any, b: Any) -> Any:
        if isinstance(a, bool):
            return a or b
        return (
            a + b
            if isinstance(a, int)
            else {**a, **{k: a[k] + b[k] if k in a else b[k] for k in b}}
        )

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
        more=scan.end is not None,
    )


class ShapeWork:
    """Its space has the records "cursor" and, between the scan and the announcements, "intent"."""

    def __init__(self, link: StoreLink, name: str, owner: str) -> None:
        self.space = Space(link, name)
        self._store = link.store
        self._owner = owner
        self._removed: tuple[str, Sequence[Row] | None] = ("", None)  # an intent, and what went

    def batch(self, shape: Shape, cutoff: int, limit: int, *, anew: bool) -> tuple[Scan, Removal]:
        """Call it with the space held. A failure of the removal leaves the cursor in place."""
        space, source = self.space, shape.source
        policy = repr((shape.ttl, shape.anchor, shape.keep, shape.announce, shape.tz))
        policy = hashlib.sha256(policy.encode()).hexdigest()[:16]
        self._announce(shape)
        try:
            _, stored_policy, cursor = json.loads(space.records.get("cursor", "[0, 0, 0]"))
            scan = source.scan(
                shape, cutoff, cursor if stored_policy == policy and not anew else None, limit
            )
        except Exception:
            self.forget_cursor()
            raise
        removal = Removal()
        if scan.expired:
            if shape.announce is not None:
                space.write({"intent": json.dumps([shape.announce, scan.rows])})
            removal = source.remove(shape, cutoff, scan)
            self._removed = (space.records.get("intent", ""), removal.rows)
            self._announce(shape)
        if scan.end is None:
            self.forget_cursor()
        else:
            space.write({"cursor": json.dumps([self._owner, policy, scan.end])})
        return scan, removal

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
