"""What every store does for small named records. The conventions are those of `store.py`."""

from collections.abc import Mapping
from typing import Protocol


class RecordStore(Protocol):
    """Records lie in spaces. A space has a leased holder, and a version that each write changes."""

    def hold(self, space: str, holder: str, lease: int, replaces: str = "") -> tuple[str, int]:
        """Take the lease if it is free, ours or `replaces`'. Returns its holder and the version."""
        ...

    def release(self, space: str, holder: str) -> None: ...

    def write(
        self, space: str, holder: str | None, changes: Mapping[str, str | None]
    ) -> tuple[int, int] | None:
        """None deletes a record. Returns the versions before and after, or None if another holder
        has taken over. Without a `holder`, it writes whoever has the lease.
        """
        ...

    def read(self, space: str) -> dict[str, str]: ...

    def spaces(self, prefix: str) -> list[str]: ...
