"""The store calls of one round of the keeper's work."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ....messages import StoreError
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ...client.connection.node_lease import Peer
from ...client.nodes.nodes import peers

T = TypeVar("T")

STEP = 500  # spots in one store call


_SLICE = 0.05  # real seconds, after which one kind of work leaves its rest to the next round


class Round:
    """A call that fails is noted, and the round goes on, as other partitions may be up.

    Each call is bounded by bytes and count, and each kind of work by time. So no spot, whatever it
    sends or is sent, keeps the others from their mail and their checkpoints.
    """

    def __init__(self, store: Store, real_time: Callable[[], float]) -> None:
        self.store = store
        self.has_more = False  # so the next round is to follow at once
        self._real_time = real_time
        self.boot = ""  # under whose lease it runs
        self.former_boots: set[str] = set()  # this host's earlier ones, which may still own spots
        self.errors: list[StoreError] = []
        self.partitions_down: set[int] = set()  # as far as `attempt_in` has seen

    def begin(self, boot: str) -> None:
        if self.boot not in ("", boot):
            self.former_boots.add(self.boot)
        self.boot, self.errors, self.partitions_down, self.has_more = boot, [], set(), False

    def attempt(self, call: Callable[..., T], *args: object) -> T | None:
        """None if the store failed."""
        try:
            return call(*args)
        except StoreError as error:
            self.errors.append(error)
            return None

    def succeeds(self, call: Callable[..., object], *args: object) -> bool:
        failures = len(self.errors)
        self.attempt(call, *args)
        return len(self.errors) == failures

    def attempt_in(self, partition: int, call: Callable[..., object], *args: object) -> bool:
        """It leaves out a partition that is down, as each call to that may cost a timeout."""
        if partition not in self.partitions_down and not self.succeeds(call, *args):
            self.partitions_down.add(partition)
        return partition not in self.partitions_down

    def in_time(self, steps: Iterable[T]) -> Iterator[T]:
        """At least the first. The time that a failing call takes doesn't count."""
        deadline = self._real_time() + _SLICE
        for index, step in enumerate(steps):
            if index and self._real_time() > deadline:
                self.has_more = True
                return
            failures = len(self.errors)
            yield step
            if len(self.errors) > failures:
                deadline = self._real_time() + _SLICE

    def peers(self) -> list[Peer] | None:
        return self.attempt(peers, self.store)

    def by_partition(
        self,
        items: Iterable[T],
        id_of: Callable[[T], str],
        size_of: Callable[[T], int] = lambda _: 0,
    ) -> Iterator[list[T]]:
        """The items of each store call, `in_time`. A partition that has failed gets no more."""
        partitions: dict[int, list[T]] = {}
        if self.store.is_partitioned:
            for item in items:
                partitions.setdefault(self.store.spots.partition(id_of(item)), []).append(item)
        else:
            partitions[0] = list(items)
        steps = (self._until_failure(group, size_of) for group in partitions.values())
        return self.in_time(itertools.chain.from_iterable(steps))

    def _until_failure(self, items: list[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
        failures = len(self.errors)
        for start in range(0, len(items), STEP):
            for step in in_steps(items[start : start + STEP], size_of):
                if len(self.errors) > failures:
                    return
                yield step
