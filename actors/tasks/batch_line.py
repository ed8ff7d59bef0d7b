"""The `TaskLine` of a task that a worker holds."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...messages import Batch, StoreError
from ...stores.contract.journals import Addition, Owner, Page, Reading
from ...stores.contract.store import Store
from ..actor import Context
from ..client.backlog import batches
from ..client.calls.line import Brood
from ..client.calls.options import Order
from ..client.connection.outage import backoff
from ..client.workflows import children
from ..runtime.waiting.waits import Reply, Wait

T = TypeVar("T")

log = logging.getLogger("tickwright")


class BatchLine:
    def __init__(self, context: Context, batch: Batch) -> None:
        self._link = context.link
        self._batch = batch
        held = batches.held(batch)
        self._owner = Owner(held.options.queue, held.key, held.ids[0])
        self._partition = context.link.store.partition(*self._owner[:2])
        self._store_time = 0
        held.has_journal = True  # from the start, as a stop may settle while its first step runs
        self.has_run_before = not held.is_untried

    def monotonic_ns(self) -> int:
        return self._link.clock.monotonic_ns()

    def is_stopping(self) -> bool:
        return self._batch.stopping

    def is_lost(self) -> bool:
        return self._batch.lost

    def is_called_off(self) -> bool:
        return batches.is_lost(self._batch)

    def note_progress(self, value: Any) -> None:
        self._batch.progress(self._batch.tasks[0], value)

    def around_step(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self._link.middleware.around_step(name)

    async def read_journal(self, after: int) -> Page | None:
        reading = Reading(self._owner, after)
        page = await self._insist(lambda: self._shared(_read, reading, 0))
        self._store_time = page.now if page else self._store_time
        return page

    async def add_to_journal(self, text: str) -> int | None:

        addition = Addition(self._owner, self._batch.fence, text)
        try:
            at = await self._shared(_add, addition, len(text))
        except StoreError:
            at = await self._insist(lambda: self._shared(_add, addition, len(text)))
        self._store_time = at or self._store_time
        return at

    async def start_children(
        self, brood: Brood, first: int, orders: Sequence[Order]
    ) -> bool | None:
        owner, valid_until = self._owner, self._store_time + children.RECEIPT_US // 2
        headers = {**self._batch[0].headers, **self._link.headers()}

        def start(store: Store) -> bool:
            children.start_children(store, owner, brood, first, orders, headers, valid_until)
            if (own := store.tasks.get(*owner)) and not own.state.has_ended:
                return True
            # Its cancel may have been acted on before these had started.
            slots = enumerate(orders, first)
            children.cancel_children(store, owner, ((brood.token, n, it.queue) for n, it in slots))
            return False

        return await self._insist(lambda: self._link.calls.read(start))

    async def finish_starting(self, brood: Brood) -> object:
        calls = self._link.calls
        return await self._insist(lambda: calls.read(lambda s: children.retire_receipts(s, brood)))

    async def look_for_children(self, brood: Brood, missing: list[tuple[int, str]]) -> object:
        def look(store: Store) -> None:
            children.look_for_children(store, self._owner, brood, missing)

        return await self._insist(lambda: self._link.calls.read(look))

    def _shared(
        self, call: Callable[[Store, list[Any]], Sequence[T]], item: Any, size: int
    ) -> Wait[T]:
        return self._link.calls.shared(call, item, size, self._partition)

    async def _insist(self, call: Callable[[], Wait[T]]) -> T | None:
        """The worker's own calls report an outage. It ends this once the lease has run out."""
        scheduler, tries = self._link.scheduler, 0
        while not (tries and self.is_called_off()):
            try:
                return await call()
            except StoreError as error:
                log.log(logging.DEBUG if tries else logging.WARNING, "a step waits: %s", error)
            await scheduler.answered(Reply(), backoff(0.02, 1, tries, scheduler.random()))
            tries += 1
        return None


def _read(store: Store, readings: list[Reading]) -> Sequence[Page]:
    return store.journals.read(readings)


def _add(store: Store, additions: list[Addition]) -> Sequence[int | None]:
    return store.journals.add(additions)
