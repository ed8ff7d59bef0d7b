"""A shape, and the protocol of its source."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import attrs

from ...messages import InvalidType, InvalidValue, checks
from ..rules.cron import zone_name


class Row(NamedTuple):
    """A row to announce, in JSON values. `id` finds it again, and `key` is its backlog key."""

    id: Any
    key: str
    content: Mapping[str, Any]


@attrs.frozen(kw_only=True)
class Scan:
    """The rows after the cursor `start`, up to and with `end`. Without an `end`, all the rest.

    Cursors are JSON values. For a shape that announces, `rows` has the expired rows, and `ids`
    whatever else the source needs to remove no others. Before the removal, the expirer fills in
    `refused`, with what earlier removals gave as that. `undecided` counts the old rows for which
    `keep` is neither true nor false.
    """

    start: Any
    end: Any
    examined: int = 0
    expired: int = 0
    versions: int = 0
    size: int = 0
    unreadable: int = 0
    undecided: int = 0
    cause: str = ""  # of the unreadable
    rows: Sequence[Row] = ()
    ids: Sequence[Any] = ()
    refused: Mapping[str, str] = attrs.field(factory=dict[str, str], hash=False)


@attrs.frozen(kw_only=True)
class Removal:
    """For a shape that announces, `rows` are those that went. Without it, `gone` is asked.

    `protected_by` counts the `protected` rows by what keeps them, but for what passes by itself.
    `refused` has those that should not be tried again soon, under any name, each with that reason.
    Where rows refer to each other, two cursors say what is worth another scan: `again` has this
    batch, of which more may go once other rows have, and `freed` what the removed rows referred to.
    `locked` is for how many seconds other writers were kept out, if all were. It sizes the batches.
    """

    expired: int = 0
    versions: int = 0
    protected: int = 0
    reclaimed: int = 0
    rows: Sequence[Row] | None = None
    protected_by: Mapping[str, int] = attrs.field(factory=dict[str, int], hash=False)
    refused: Mapping[str, str] = attrs.field(factory=dict[str, str], hash=False)
    again: Any = attrs.field(default=None, hash=False)
    freed: Any = attrs.field(default=None, hash=False)
    locked: float = attrs.field(default=0.0, eq=False)


@runtime_checkable
class RowSource(Protocol):
    """The rows of a `Shape`. `SqliteTable` and `PostgresTable` are two.

    A row is expired if its anchor is at or before the cutoff, in microseconds since 1970.
    """

    @property
    def identity(self) -> str:
        """Says which rows these are, over restarts too. It must hold no password."""
        ...

    @property
    def local(self) -> bool:
        """Whether each machine has its own rows under that identity."""
        ...

    def scan(self, shape: "Shape", cutoff: int, after: Any, limit: int) -> Scan:
        """Examine up to `limit` rows, and say which of them `shape` expires by `cutoff`.

        `after` is the `end` of the scan before, or None for the first. It changes nothing.
        """
        ...

    def remove(self, shape: "Shape", cutoff: int, scan: Scan) -> Removal:
        """Remove those rows of a `scan` that `shape` expires by `cutoff`.

        It must check that again, in the same step that removes a row.
        """
        ...

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Those `rows` that are no longer there, as asked after a crash."""
        ...

    def close(self) -> None:
        """Let go of connections until the next call."""


class Forecast(NamedTuple):
    """What a removal would meet: the rows that are sure to stay, counted by what keeps them, and
    the other tables that its cascades reach.
    """

    protected_by: Mapping[str, int]
    cascades_to: Sequence[str]


@runtime_checkable
class Forecasting(Protocol):
    """A source that can tell a dry run more than a scan does."""

    def forecast(self, shape: "Shape", cutoff: int, scan: Scan) -> Forecast: ...


def _keep(keep: str | tuple[str, Sequence[Any]] | None) -> tuple[str, tuple[Any, ...]] | None:
    match cast("object", keep):
        case None:
            return None
        case str(condition):
            return condition, ()
        case (str(condition), list() | tuple()) if keep is not None:
            return condition, tuple(keep[1])
        case _:
            raise InvalidType('keep must be a condition and its parameters: ("pinned = ?", [1])')


def _ttl(ttl: checks.Duration) -> float:
    return checks.seconds("ttl", ttl)


def _zone(tz: str | None) -> str | None:
    return None if tz is None else zone_name(checks.name("tz", tz))


@attrs.frozen
class Shape:
    """The rows of `source` expire once their `anchor` is `ttl` old, unless `keep` holds for them.

    The anchor is by default "updated" if the table has that column. `tz` is the zone of times that
    name none: by default whichever of UTC, the database's and the machine's keeps a row longest.
    With `announce`, each removed row is published on that backlog queue.
    """

    name: str
    source: RowSource
    ttl: float = attrs.field(converter=_ttl, kw_only=True)
    anchor: Literal["created", "updated"] | None = attrs.field(default=None, kw_only=True)
    keep: tuple[str, tuple[Any, ...]] | None = attrs.field(
        default=None, converter=_keep, kw_only=True
    )
    announce: str | None = attrs.field(default=None, kw_only=True)
    tz: str | None = attrs.field(default=None, converter=_zone, kw_only=True)

    def __attrs_post_init__(self) -> None:
        checks.name("name", self.name)
        checks.instance("source", self.source, RowSource)
        if self.announce is not None:
            checks.name("announce", self.announce)
        if self.anchor is not None:
            checks.choice("anchor", self.anchor, ("created", "updated"))
            if getattr(self.source, self.anchor, "") is None:
                raise InvalidValue(f"anchor is {self.anchor!r}, so give the table {self.anchor}=")
