"""What every store does. Each method is one atomic step for each key that it touches.

Names are in their stored form (see `text`), and `key` is the tenant and the key joined by a tab.
Times are microseconds on the store's clock. A method raises `StoreError` or one of its kinds.

The caller divides what it writes into `steps`. Where only the store knows the sizes, it does so
itself: it stops early and says so, or gives an iterator that takes a step at a time.

A call that fails may have acted, and may yet. One that sets or cancels a timer, publishes, steers a
queue or posts to a spot must land before its sender's next call or never, or it could undo what was
confirmed later. All others carry a fence or an epoch, and may land at any time.

`rules/backlog.py` has the backlog's rules, and docs/architecture.md says how a store is added.
"""

from typing import Protocol

from ...messages import StoreError, StoreMismatch
from .backlog import BacklogStore
from .feeds import FeedStore
from .journals import JournalStore
from .names import NameStore
from .nodes import NodeStore
from .queues import QueueStore
from .records import RecordStore
from .relayed import RelayStore
from .spot_data import SpotDataStore
from .spots import SpotStore
from .tasks import TaskStore
from .timers import TimerStore

FORMAT = 3
IF_NO_STORE = ". Check the URL, or first start the service that is to use it"


class Offloaded(Protocol):
    """An awaited call, in two parts, so that the calls of many callers can share one sync."""

    def run(self) -> None: ...

    def report(self, error: StoreError | None) -> None:
        """Tell the callers its outcome, or the error with which the sync has failed."""


class Store(Protocol):
    """Making one does no I/O. It connects on first use, and any thread may call it."""

    @property
    def timers(self) -> TimerStore: ...
    @property
    def backlog(self) -> BacklogStore: ...
    @property
    def queues(self) -> QueueStore: ...
    @property
    def tasks(self) -> TaskStore: ...
    @property
    def nodes(self) -> NodeStore: ...
    @property
    def spots(self) -> SpotStore: ...
    @property
    def spot_data(self) -> SpotDataStore: ...
    @property
    def feeds(self) -> FeedStore: ...
    @property
    def records(self) -> RecordStore: ...
    @property
    def relayed(self) -> RelayStore: ...
    @property
    def names(self) -> NameStore: ...
    @property
    def journals(self) -> JournalStore: ...

    @property
    def is_partitioned(self) -> bool:
        """Whether some keys may be out of reach while others are not."""
        ...

    @property
    def partitions(self) -> int: ...

    def partition(self, queue: str, key: str) -> int:
        """Writes to the keys of one partition go to one server, in one call."""
        ...

    @property
    def troubled(self) -> bool:
        """Whether what it has seen so far gives a reason to `probe`. This does no I/O."""
        ...

    @property
    def times_emptied(self) -> int:
        """How often it has seen a part of the store come back empty. This does no I/O."""
        ...

    def probe(self) -> None:
        """Try a write. Raises if that is refused, or if the store has lost what it held."""

    def listen(self) -> None:
        """From now on, also hear of what other processes do. This is a best effort."""

    def offload(self, job: Offloaded) -> bool:
        """Run an awaiting caller's job on the store's own thread. False if any thread will do."""
        ...

    def close(self) -> None: ...


def check_recorded(where: object, format: object, shards: object, wanted_shards: int) -> None:
    if str(format) not in map(str, range(1, FORMAT + 1)):
        raise StoreMismatch(
            f"{where} has format {format}, and this Tickwright reads up to {FORMAT}: upgrade it"
        )
    if str(shards) != str(wanted_shards):
        raise StoreMismatch(
            f"{where} was made with {shards} shards, not {wanted_shards}: "
            f"put shards={shards} in its URL"
        )
