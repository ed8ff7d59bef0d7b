"""Which foreign keys can keep a table's rows, and in which order its rows can go."""

import contextlib
import graphlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .statements import Sql, both, listed, quoted

T = TypeVar("T")


class ForeignKey(NamedTuple):
    """Tables are named as they stand in SQL, and columns plainly."""

    name: str  # in words
    child: str
    columns: Sequence[str]
    parent: str
    parent_columns: Sequence[str]
    cascades: bool  # or else it refuses a removal. Those that set a value are left out.
    visible: bool = True  # whether a query of ours finds just the rows that the key counts

    def refers_to(self, table: str, id: Sequence[str], ignoring: Sql | None) -> Sql:
        """A condition on a row of `table`. A reference from its rows `ignoring` doesn't count."""
        where = Sql(self._joining("referring", table))
        if ignoring:
            where = both(where, is_outside("referring", table, id, ignoring))
        exists = f"EXISTS (SELECT 1 FROM {self.child} AS referring WHERE {where.text})"
        return Sql(exists, where.parameters)

    def parents_of(self, rows: Sql) -> Sql:
        """For a key of a table to itself: the rows that these refer to."""
        referred = f"SELECT {listed(self.columns)} FROM {self.child} WHERE {rows.text}"
        return Sql(f"({listed(self.parent_columns)}) IN ({referred})", rows.parameters)

    def children_of(self, rows: Sql) -> Sql:
        """The rows of `child` that refer to these rows of `parent`."""
        referred = f"SELECT {listed(self.parent_columns)} FROM {self.parent} WHERE {rows.text}"
        return Sql(f"({listed(self.columns)}) IN ({referred})", rows.parameters)

    def pairs_among(self, rows: Sql, table: str, id: Sequence[str]) -> Sql:
        """For a key of `table` to itself: a join of these rows, as `child` and `parent`."""
        names = map(quoted, dict.fromkeys([*id, *self.columns, *self.parent_columns]))
        # SQLite would otherwise name a rowid after the column that stands for it.
        columns = ", ".join(f"{name} AS {name}" for name in names)
        some = f"(SELECT {columns} FROM {table} WHERE {rows.text})"
        join = f"{some} AS child JOIN {some} AS parent ON {self._joining('child', 'parent')}"
        return Sql(join, rows.parameters * 2)

    def _joining(self, child: str, parent: str) -> str:
        return f"({listed(self.parent_columns, parent)}) = ({listed(self.columns, child)})"


class Guards(NamedTuple):
    """The foreign keys that can refuse the removal of one table's row.

    A cascade must take no row of that table which is not expired, so it counts as a refusal.
    """

    table: str = ""
    possible: Sequence[ForeignKey] = ()
    certain: Sequence[ForeignKey] = ()  # a row that they refer to need not be tried
    own: Sequence[ForeignKey] = ()  # of the table to itself
    returning: Sequence[ForeignKey] = ()  # the cascades on a way that leads back to the table
    cascades_to: Sequence[str] = ()  # other tables

    @classmethod
    def of(cls, table: str, keys: Sequence[ForeignKey], triggered: Collection[str]) -> "Guards":
        """`triggered` are the tables where a removal runs a trigger."""
        cascades = [key for key in keys if key.cascades]
        to_itself = [key for key in cascades if key.parent == key.child == table]
        cascaded = reached(table, [(k.parent, k.child) for k in cascades if k not in to_itself])
        leading_back = {table, *reached(table, [(key.child, key.parent) for key in cascades])}
        touched = {table, *cascaded}
        possible = [key for key in keys if not key.cascades and key.parent in touched]
        direct = [key for key in possible if key.parent == table and key.visible]
        # A cascade or a trigger may take the referring row too, and only trying tells.
        certain = [key for key in direct if key.child not in cascaded]
        own = [key for key in direct if key.child == table]
        return cls(
            table,
            possible,
            [*to_itself, *(certain if touched.isdisjoint(triggered) else ())],
            [*to_itself, *own],
            [key for key in cascades if key.parent in touched and key.child in leading_back],
            sorted(name.replace('"', "") for name in cascaded - {table}),
        )


def reached(start: T, steps: Collection[tuple[T, T]]) -> set[T]:
    """What one or more of the `steps` lead to, each from its first to its second."""
    found: set[T] = set()
    while more := {to for origin, to in steps if origin == start or origin in found} - found:
        found |= more
    return found


def is_outside(alias: str, table: str, id: Sequence[str], rows: Sql) -> Sql:
    """A condition on the row `alias` of `table`: it is none of these `rows`."""
    same = f"({listed(id)}) = ({listed(id, alias)})"
    return Sql(f"NOT EXISTS (SELECT 1 FROM {table} WHERE {same} AND {rows.text})", rows.parameters)


def held_in_turn(held: Mapping[str, str], links: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    """A row that stays keeps those that it refers to. Rows are by id, with why they stay.

    Each link is a row, the row that it refers to, and the key's name.
    """
    parents: dict[str, list[tuple[str, str]]] = {}
    for child, parent, name in links:
        parents.setdefault(child, []).append((parent, name))
    found, unvisited = dict(held), list(held)
    while unvisited:
        for parent, name in parents.get(unvisited.pop(), ()):
            if parent not in found:
                found[parent] = name
                unvisited.append(parent)
    return found


def children_first(ids: Sequence[str], links: Sequence[tuple[str, str, str]]) -> list[list[str]]:
    """The rows in groups, mostly of one. A ring comes last, as a group with all that it keeps."""
    order = graphlib.TopologicalSorter[str](dict.fromkeys(ids, ()))
    for child, parent, _ in links:
        if child != parent:
            order.add(parent, child)
    with contextlib.suppress(graphlib.CycleError):  # it still gives what lies outside the rings
        order.prepare()
    groups: list[list[str]] = []
    left = dict.fromkeys(ids)
    while ready := order.get_ready():
        groups += ([id] for id in ready if id in left)
        order.done(*ready)
    for (id,) in groups:
        del left[id]
    neighbours: dict[str, list[str]] = {id: [] for id in left}
    for child, parent, _ in links:
        if child in left and parent in left:
            neighbours[child].append(parent)
            neighbours[parent].append(child)
    for first in left:
        group, unvisited = list[str](), [first]
        while unvisited:
            if (id := unvisited.pop()) in neighbours:
                group.append(id)
                unvisited += neighbours.pop(id)
        if group:
            groups.append(group)
    return groups
