"""Scanning and removing in SQL, for both databases."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from ...messages import SourceError
from .hints import likely_cause
from .references import children_first, held_in_turn, is_outside
from .rows import MOST_IDS, Refusal, SqlRows
from .shape import Forecast, Removal, Row, Scan, Shape
from .statements import Sql, both, listed, quoted

_MOST_WAITS = 40  # for locked rows, before a removal counts as failed
_LONGEST_CASCADE = 8  # keys that are followed, before the rest counts as in doubt
_QUIETLY = "a trigger or a row-level policy that passes over them"


@attrs.define
class _Tally:
    keys: int = 0
    count: int = 0
    waits: int = 0
    last_reason: str = ""  # of a refusal
    rows: list[Row] = attrs.Factory(list[Row])
    refused: dict[str, str] = attrs.Factory(dict[str, str])  # by id as JSON, with the reason


class SqlTable(SqlRows):
    """A cursor is the id after which a batch begins. One that returns to rows is a mapping, with
    `after` and `until`, or with `among`.
    """

    _locked = 0.0  # seconds for which this removal has kept all other writers out

    def scan(self, shape: Shape, cutoff: int, after: Any, limit: int) -> Scan:
        """As `RowSource.scan`: up to `limit` rows `after` a cursor, by `shape` and `cutoff`."""
        with self._using():
            self._require_full_view(shape)
            scan = Scan(start=after, end=None)
            if not isinstance(after, dict):
                order = f"ORDER BY {listed(self._id)} LIMIT 2 OFFSET {limit - 1}"
                last = self._ids(self._between(after, None), order)
                scan = Scan(start=after, end=last[0] if len(last) == 2 else None)
            span, anchor = self._span(scan), quoted(self._anchor(shape))
            due, kept = self._is_due(shape, cutoff), self._is_kept(shape)
            newest = self._is_newest(shape, cutoff)
            # For each row: its size if it is expired, -2 if its time can't be read, -3 if `keep`
            # doesn't decide, and otherwise -1 or NULL.
            verdict = (
                f"CASE {due} WHEN 0 THEN -1 WHEN 1 THEN CASE {kept.text} WHEN 1 THEN -1"
                f" WHEN 0 THEN CASE WHEN {newest} THEN {self._size()} END"
                f" ELSE CASE WHEN {newest} THEN -3 END END"
                f" ELSE CASE WHEN {anchor} IS NULL OR ({kept.text}) = 1 THEN -1 ELSE -2 END END"
            )
            counts = (
                "count(*), count(*) FILTER (WHERE v >= 0), count(*) FILTER (WHERE v = -2),"
                " count(*) FILTER (WHERE v = -3), coalesce(sum(v) FILTER (WHERE v >= 0), 0)"
            )
            rows = f"SELECT {verdict} AS v FROM {self._table} WHERE {span.text} LIMIT {2**62}"
            sql = Sql(
                f"SELECT {counts} FROM ({rows}) AS judged", kept.parameters * 2 + span.parameters
            )
            names = ("examined", "expired", "unreadable", "undecided", "size")
            scan = attrs.evolve(
                scan, **dict(zip(names, map(int, self._query(sql)[0]), strict=True))
            )
            if scan.unreadable:
                odd = f"{anchor} IS NOT NULL AND ({due}) IS NULL AND coalesce({kept.text}, 0) = 0"
                where = both(span, Sql(odd, kept.parameters))
                for (value,) in self._select(self._sample(anchor), where, "LIMIT 1"):
                    now = cutoff + round(shape.ttl * 1e6)
                    cause = likely_cause(self._anchor(shape), value, self._unit, now)
                    scan = attrs.evolve(scan, cause=cause)
            return self._detail(shape, cutoff, scan) if scan.expired else scan

    def remove(self, shape: Shape, cutoff: int, scan: Scan) -> Removal:
        """As `RowSource.remove`: those rows of a `scan` that `shape` expires by `cutoff`."""
        with self._using():
            self._require_full_view(shape)
            self._require_visible_cascades()
            span, tally, self._locked = self._span(scan), _Tally(), 0.0
            expired = self._expired(shape, cutoff, span)
            links = self._links(expired)
            held = self._held(expired, links, going=expired)
            is_return = isinstance(scan.start, dict)
            freed = self._referred_to(expired, held) if is_return else []
            in_doubt = held or scan.refused or shape.announce is not None
            if in_doubt or not self._try_remove(shape, cutoff, span, tally):
                found = self._ids(expired) if shape.announce is None else scan.ids
                ids = (id for id in map(json.dumps, found) if id not in held)
                free = children_first([id for id in ids if id not in scan.refused], links)
                self._remove_each(shape, cutoff, free, tally)
            if shape.announce is not None:
                removed = {json.dumps(row.id) for row in tally.rows}
                # A cascade may have taken some of the others first.
                tally.rows += self._absent(
                    [r for r in scan.rows if json.dumps(r.id) not in removed]
                )
            left = [*map(json.dumps, self._ids(expired))] if tally.keys < scan.expired else []
            reasons = (
                held.get(id) or scan.refused.get(id) or tally.refused.get(id, _QUIETLY)
                for id in left
            )
            if left and self._guards.own:  # a trigger may have put back what was removed
                tally.keys = min(tally.keys, max(scan.expired - len(left), 0))
            again = scan.start if is_return else {"after": scan.start, "until": scan.end}
            return Removal(
                expired=tally.keys,
                versions=tally.count if self._key else 0,
                protected=len(left),
                protected_by=dict(Counter(filter(None, reasons))),
                refused={id: reason for id, reason in tally.refused.items() if reason},
                again=again if left and self._guards.own else None,
                freed={"among": freed} if freed and tally.keys else None,
                reclaimed=self._reclaim() if tally.count else 0,
                rows=tally.rows,
                locked=self._locked,
            )

    def forecast(self, shape: Shape, cutoff: int, scan: Scan) -> Forecast:
        """What would stay of a `scan`, were the rows removed that `shape` expires by `cutoff`."""
        with self._using():
            self._require_visible_cascades()
            expired = self._expired(shape, cutoff, self._span(scan))
            going = self._expired(shape, cutoff, Sql("TRUE"))
            held = self._held(expired, self._links(expired), going=going)
            return Forecast(Counter(held.values()), self._guards.cascades_to)

    def _require_visible_cascades(self) -> None:
        for key in self._guards.returning:
            if not key.visible:
                raise SourceError(
                    f"a cascade through {key.name} leads back to {self._table}, and not all rows "
                    "on its way can be read. It could take rows that must stay, so none is removed"
                )

    def _refuse_cascade_to_others(self, going: Sql) -> None:
        """Raises `Refusal` if a cascade from these rows would take another row of the table."""
        guards = self._guards
        unvisited = [(guards.table, going, 1)]
        while unvisited:
            parent, rows, length = unvisited.pop()
            for key in (key for key in guards.returning if key.parent == parent):
                children = taken = key.children_of(rows)
                if key.child == guards.table:
                    taken = both(children, is_outside("taken", self._table, self._id, going))
                any_row = f"SELECT 1 FROM {key.child} AS taken WHERE {taken.text} LIMIT 1"
                if not self._query(Sql(any_row, taken.parameters)):
                    continue
                if key.child == guards.table or length == _LONGEST_CASCADE:
                    raise Refusal(key.name)
                unvisited.append((key.child, children, length + 1))

    def _span(self, scan: Scan) -> Sql:
        match scan.start:
            case {"among": ids}:
                return self._among(ids)
            case {"after": after, "until": until}:
                return self._between(after, until)
            case after:
                return self._between(after, scan.end)

    def _referred_to(self, rows: Sql, held: Collection[str]) -> list[Any]:
        """What the free ones among these rows refer to, if they are few. Many pay for a round."""
        free = [id for id in self._ids(rows) if json.dumps(id) not in held]
        if not 0 < len(free) <= MOST_IDS:
            return []
        parents = (self._ids(key.parents_of(self._among(free))) for key in self._guards.own)
        return [id for ids in parents for id in ids][:MOST_IDS]

    def _links(self, rows: Sql) -> list[tuple[str, str, str]]:
        """Where one of these rows refers to another of them: their ids, and the key's name."""
        links: list[tuple[str, str, str]] = []
        width = len(self._id)
        for key in self._guards.own:
            ids = f"{self._id_columns('child')}, {self._id_columns('parent')}"
            pairs = key.pairs_among(rows, self._table, self._id)
            for found in self._query(Sql(f"SELECT {ids} FROM {pairs.text}", pairs.parameters)):
                child, parent = self._id_of(found[:width]), self._id_of(found[width:])
                links.append((json.dumps(child), json.dumps(parent), key.name))
        return links

    def _held(
        self, rows: Sql, links: Sequence[tuple[str, str, str]], *, going: Sql
    ) -> dict[str, str]:
        """Those that a foreign key is sure to keep, by id, with its name."""
        held: dict[str, str] = {}
        for key in self._guards.certain:
            ignoring = self._with_versions(going) if key in self._guards.own else None
            for id in self._ids(both(rows, key.refers_to(self._table, self._id, ignoring))):
                held.setdefault(json.dumps(id), key.name)
        return held_in_turn(held, links)

    def _detail(self, shape: Shape, cutoff: int, scan: Scan) -> Scan:
        expired = self._expired(shape, cutoff, self._span(scan))
        if self._key:
            totals = f"count(*), coalesce(sum({self._size()}), 0)"
            versions, size = self._select(totals, self._with_versions(expired))[0]
            scan = attrs.evolve(scan, versions=versions, size=int(size))
        if shape.announce is None:
            return scan
        ids, rows = self._ids(expired), list[Row]()
        for start in range(0, len(ids), MOST_IDS):
            rows += self._rows(self._with_versions(self._among(ids[start : start + MOST_IDS])))
        return attrs.evolve(scan, ids=ids, rows=rows)

    def _remove_each(
        self, shape: Shape, cutoff: int, groups: Sequence[Sequence[str]], tally: _Tally
    ) -> None:
        """Halves what is refused, until it has found the rows that must stay."""
        ids = [json.loads(id) for group in groups for id in group]
        if not ids or (
            len(ids) <= MOST_IDS and self._try_remove(shape, cutoff, self._among(ids), tally)
        ):
            return
        if len(ids) == 1:
            tally.refused[groups[0][0]] = tally.last_reason
            return
        if len(groups) == 1:
            groups = [[id] for id in groups[0]]
        self._remove_each(shape, cutoff, groups[: len(groups) // 2], tally)
        self._remove_each(shape, cutoff, groups[len(groups) // 2 :], tally)

    def _try_remove(self, shape: Shape, cutoff: int, which: Sql, tally: _Tally) -> bool:
        try:
            self._delete(shape, self._expired(shape, cutoff, which), tally)
        except Refusal as refusal:
            tally.last_reason = refusal.reason
            tally.waits += refusal.waited
            if tally.waits > _MOST_WAITS:
                raise SourceError(f"many rows of {self._table} are locked") from refusal.__cause__
            return False
        return True

    def _delete(self, shape: Shape, expired: Sql, tally: _Tally) -> None:
        where, rows = self._with_versions(expired), list[Row]()
        delete = f"DELETE FROM {self._table} WHERE {where.text}"
        with self._deleting(shape):
            self._refuse_cascade_to_others(where)
            keys = self._select("count(*)", expired)[0][0] if self._key else None
            # SQLite's own count leaves out the rows that a cascade has taken first.
            before = self._select("count(*)", where)[0][0] if self._guards.returning else 0
            if shape.announce is None:
                count = self._execute(Sql(delete, where.parameters)).rowcount
            else:
                sql = Sql(f"{delete} RETURNING {self._whole_row()}", where.parameters)
                rows = list(map(self._row_of, self._query(sql)))
                count = len(rows)
            if before > count:
                count = before - self._select("count(*)", where)[0][0]
        tally.keys += count if keys is None else min(keys, count)
        tally.count += count
        tally.rows += rows
