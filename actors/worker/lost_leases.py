"""Batches whose lease is gone, by a purge or because another claim has taken over.

What their handlers have finished still ends as done. And a running limit goes on counting a purged
one until its handler has returned.
"""

from collections import deque
from collections.abc import Callable

from ...stores.contract.backlog import Action, Finished, Settlement
from ...stores.contract.store import Store
from ..client.backlog import batches
from .leased_batch import LeasedBatch


class LostLeases:
    """For the worker's own thread. The methods that call the store raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self.running: dict[LeasedBatch, None] = {}  # or waiting to, as far as the worker has seen
        self._store = store
        self._to_let_go: deque[LeasedBatch] = deque()
        self._to_finish: deque[tuple[LeasedBatch, Finished]] = deque()

    @property
    def are_settled(self) -> bool:
        return not (self._to_finish or self._to_let_go)

    def note_end(self, leased: LeasedBatch, *, has_limits: bool) -> None:
        """The store has had no settlement that would end its lease."""
        self.running.pop(leased, None)
        self._to_let_go += [leased] if has_limits else []
        self.note_refusal(leased)

    def note_refusal(self, leased: LeasedBatch) -> None:
        """The store has refused its last settlement."""
        if leased.ran:
            self._to_finish += ((leased, task) for task in _finished_tasks(leased))

    def renew(self) -> None:
        for leased in self.running:
            self._send(leased, Action.TOUCH, leased.options.lease)

    def settle(self, has_time: Callable[[], bool]) -> int:
        """Each task is a call to the store. Returns how many have ended as done."""
        done = 0
        while self._to_finish and has_time():
            leased, task = self._to_finish[0]
            done += self._store.backlog.finish(leased.options.queue, leased.claim.key, task)
            self._to_finish.popleft()
        while self._to_let_go and has_time():
            self._send(self._to_let_go[0], Action.RELEASE)
            self._to_let_go.popleft()
        return done

    def _send(self, leased: LeasedBatch, action: Action, delay: int = 0) -> None:
        settlement = Settlement(leased.claim.key, leased.claim.fence, action, delay=delay)
        batches.settle_one(self._store, leased.options.queue, settlement)


def finish_late(store: Store, leased: LeasedBatch) -> None:
    """End the tasks that its handler has finished, where that is still to be done."""
    for task in _finished_tasks(leased):
        store.backlog.finish(leased.options.queue, leased.claim.key, task)


def _finished_tasks(leased: LeasedBatch) -> list[Finished]:
    held = leased.held
    done = set(held.ids if leased.completed else batches.finished(leased.batch))
    return [
        Finished(id, set_at, (held.results or {}).get(id), held.options.keep)
        for id, set_at, _, _ in leased.claim.tasks
        if id in done
    ]
