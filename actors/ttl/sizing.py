"""How many rows a batch examines, unless the user has said so."""

from ...stores.tables.shape import Removal, Scan

FEWEST, _MOST = 1000, 20_000
_LOCK_SECONDS = 0.02  # SQLite has a waiting writer try again after 18, 33 and 53 ms


def next_size(size: int, scan: Scan, removal: Removal) -> int:
    """As many as keep the source's writers waiting for about `_LOCK_SECONDS`.

    A commit costs much the same for few rows as for many, so small batches are slow.
    """
    if not removal.locked or not removal.expired:
        return size
    # In the next batch every row may be expired, which must take no more than twice as long.
    rows = min(scan.examined, 2 * removal.expired)
    fitting = round(rows * _LOCK_SECONDS / removal.locked)
    return max(FEWEST, min(fitting, size * 3 // 2, _MOST))
