"""The store calls of one round of the keeper's work."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ....messages import StoreError
from ....stores.contract import Store
from ....stores.steps import in_steps
from ...client.node_lease import Peer
from ...client.nodes import peers

T = TypeVar("T")

STEP = 500  # spots in one store call


class Round:
    """A call that fails is noted, and the round goes on, as other lanes may be up."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.boot = ""  # under whose lease it runs
        self.former_boots: set[str] = set()  # this host's earlier ones, which may still own spots
        self.errors: list[StoreError] = []
        self.lanes_down: set[int] = set()  # as far as `attempt_in` has seen

    def begin(self, boot: str) -> None:
        if self.boot not in ("", boot):
            self.former_boots.add(self.boot)
        self.boot, self.errors, self.lanes_down = boot, [], set()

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

    def attempt_in(self, lane: int, call: Callable[..., object], *args: object) -> None:
        """It leaves out a lane that is down, as each call to that may cost a timeout."""
        if lane not in self.lanes_down and not self.succeeds(call, *args):
            self.lanes_down.add(lane)

    def peers(self) -> list[Peer] | None:
        return self.attempt(peers, self.store)

    def by_lane(
        self,
        items: Iterable[T],
        id_of: Callable[[T], str],
        size_of: Callable[[T], int] = lambda _: 0,
    ) -> Iterator[list[T]]:
        """The items of each store call. A lane that has failed gets no more."""
        lanes: dict[int, list[T]] = {}
        for item in items:
            lanes.setdefault(self.store.spots.lane(id_of(item)), []).append(item)
        for group in lanes.values():
            failures = len(self.errors)
            for start in range(0, len(group), STEP):
                for step in in_steps(group[start : start + STEP], size_of):
                    if len(self.errors) == failures:
                        yield step
