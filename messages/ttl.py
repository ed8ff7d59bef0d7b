"""The `TtlExpirer`'s command and reports."""

import logging
from collections.abc import Mapping

import attrs

from .events import Event


@attrs.frozen
class ExpireAll:
    """Take every shape from its start to its end. Answered with the totals, as `RowsExpired`."""

    dry_run: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen(kw_only=True)
class RowsExpired(Event):
    """One pass, as an event and as the answer to `Tick`. The mappings are by shape.

    In a table with versions a key counts as one row, and `versions_dropped` counts all its rows.
    `bytes_found` is the size of the expired rows' values. `bytes_reclaimed` is the file's loss.
    `protected_by` counts `rows_protected` by what keeps them, such as a constraint.
    In a dry run, `cascades_to` names the other tables whose rows a removal can take.
    """

    log_level = logging.DEBUG
    shapes_scanned: int = 0
    shapes_skipped: int = 0
    rows_examined: int = 0
    rows_expired: int = 0
    versions_dropped: int = 0
    rows_unreadable: int = 0
    rows_protected: int = 0
    bytes_found: Mapping[str, int] = attrs.Factory(dict[str, int])
    bytes_reclaimed: Mapping[str, int] = attrs.Factory(dict[str, int])
    errors: Mapping[str, str] = attrs.Factory(dict[str, str])
    protected_by: Mapping[str, Mapping[str, int]] = attrs.field(
        factory=dict[str, Mapping[str, int]], hash=False
    )
    cascades_to: Mapping[str, tuple[str, ...]] = attrs.field(
        factory=dict[str, tuple[str, ...]], hash=False
    )
    more: bool = False
    dry_run: bool = False


@attrs.frozen
class ShapeFailed(Event):
    """Emitted when a shape begins to fail, or fails in a new way."""

    log_level = logging.ERROR
    shape: str
    error: str


@attrs.frozen
class RowsUnreadable(Event):
    """Emitted once for a shape whose anchor holds values that are no times. Those rows are kept."""

    log_level = logging.WARNING
    shape: str
    cause: str
