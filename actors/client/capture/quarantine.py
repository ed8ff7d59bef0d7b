"""`system.quarantine`."""

import builtins
import os
from collections.abc import Iterator

from ....messages import Quarantined
from ....stores.contract import text
from ....stores.contract.store import Store
from ....stores.paths import absolute
from ...runtime.waiting.twins import HasTwins, twin
from ..connection.link import StoreLink
from .records import Attempts, parse_record


class Quarantine(HasTwins):
    """The items that the sweepers on this store have given up on."""

    def __init__(self, link: StoreLink) -> None:
        self._calls = link.calls

    @twin
    async def list(self) -> builtins.list[Quarantined]:
        """Each such item, with its machine, its attempts and its last error."""
        return await self._calls.quick(
            lambda store: [found for _, found in quarantined_items(store)]
        )

    @twin
    async def retry(self, item: str | os.PathLike[str] | None = None) -> int:
        """Give one `item`, or all, new attempts at the next sweep. Returns how many there were."""

        def retry(store: Store) -> int:
            count = 0
            for space, found in quarantined_items(store):
                if item is None or found.item in (item, os.path.abspath(absolute(item))):
                    count += bool(store.records.write(space, None, {text.escape(found.item): None}))
            return count

        return await self._calls.quick(retry)


def quarantined_items(store: Store) -> Iterator[tuple[str, Quarantined]]:
    for space in store.records.spaces("capture:"):
        machine = text.unescape(space.partition(":")[2].rpartition(":")[0]).strip(".")
        for name, record in sorted(store.records.read(space).items()):
            if isinstance(attempts := parse_record(record), Attempts) and attempts.quarantined:
                yield (
                    space,
                    Quarantined(text.unescape(name), machine, attempts.spent, attempts.error),
                )
