"""The part of `system.backlog` that lists and searches."""

import bisect
import builtins
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ....messages import Found, InvalidValue, TaskPage, checks
from ....messages.queues import TaskState
from ....stores.contract import text
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.tasks import Listing, State, TaskRecord
from ...runtime.waiting.twins import HasTwins, twin
from ..connection.link import StoreLink
from ..timers.listing import page_of_timers
from ..values.arguments import scope_of
from .reasons import explained

T = TypeVar("T")

_EVERYWHERE = (Listing.QUEUED, Listing.KEPT, Listing.DEAD)  # in the order in which tasks move
_LISTINGS = {
    State.WAITING: Listing.QUEUED,
    State.RETRYING: Listing.QUEUED,
    State.RUNNING: Listing.LEASED,
    State.DONE: Listing.KEPT,
    State.CANCELLED: Listing.KEPT,
    State.DEAD: Listing.DEAD,
}
_CALLS_A_PAGE, _CALLS_A_SEARCH = 64, 1024  # after which a page ends, however short


class _Place(NamedTuple):
    """Where a listing goes on."""

    queue: str = ""
    listing: int = 0
    cursor: Any = None


class FindingCalls(HasTwins):
    _link: StoreLink

    @twin
    async def list(
        self,
        queue: str,
        *,
        state: TaskState | None = None,
        tenant: str | None = None,
        key: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> TaskPage:
        """A page of a `queue`'s tasks. A key's unfinished ones are in order, and keys are in none.

        A page may be short, or empty, and still have a `next`. It is no snapshot: a task that
        moves on between two pages may show on both.

        Args:
            state: Only the tasks in this state.
            tenant: Only this tenant's.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            after: The `next` of the page before.
            limit: The most on a page, up to 1,000.
        """
        queues, scope = [text.stored_name("queue", queue)], scope_of(queue, key, tenant)
        wanted, most = _checked_state(state), checks.whole("limit", limit, most=1000)

        def page(store: Store) -> TaskPage:
            start = _Place() if after is None else _Place._make(json.loads(after))
            records, place = _walk(store, queues, scope, wanted, start, most, _CALLS_A_PAGE)
            return TaskPage(tuple(explained(store, records)), place and json.dumps(place))

        return await self._read_page(page, after)

    @twin
    async def find(
        self,
        *,
        tenant: str | None = None,
        key: str | None = None,
        prefix: str = "",
        queue: str | None = None,
        state: TaskState | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Found:
        """A page of the tasks of all queues, and of the timers that are yet to become tasks.

        A delayed function task is among the timers. As in `list`, a short page may have a `next`.

        Args:
            tenant: Only this tenant's.
            key: Only this key's. Without `tenant`, that is the default tenant's key.
            prefix: In place of `key`, only those of the keys that begin so.
            queue: Only this queue's.
            state: Only the tasks in this state. Timers count as "waiting".
            after: The `next` of the page before.
            limit: The most tasks on a page, and the most timers, up to 1,000.
        """
        scope = scope_of(queue, key, tenant, prefix)
        wanted, most = _checked_state(state), checks.whole("limit", limit, most=1000)

        def page(store: Store) -> Found:
            # Timers come first, so that one which fires meanwhile is found as its task.
            first = (_Place(), "" if wanted in (None, State.WAITING) else None)
            place, last_timer = first if after is None else json.loads(after)
            timers, records = (), builtins.list[TaskRecord]()
            if last_timer is not None:
                found = page_of_timers(store, scope, last_timer or None, most)
                timers, last_timer = found.timers, found.next
            if place is not None:
                queues = sorted(store.backlog.queues()) if scope.queue is None else [scope.queue]
                start = _Place._make(place)
                records, place = _walk(store, queues, scope, wanted, start, most, _CALLS_A_SEARCH)
            following = json.dumps([place, last_timer]) if place or last_timer else None
            return Found(tuple(explained(store, records)), timers, following)

        return await self._read_page(page, after)

    async def _read_page(self, page: Callable[[Store], T], after: str | None) -> T:
        try:
            return await self._link.calls.read(page)
        except (ValueError, TypeError, LookupError, RecursionError):
            if after is None:
                raise
            raise InvalidValue(
                "after must be the `next` of an earlier page of this listing"
            ) from None


def _checked_state(state: TaskState | None) -> State | None:
    known = [each.value for each in State]
    return None if state is None else State(checks.choice("state", state, known))


def _walk(
    store: Store,
    queues: Sequence[str],
    scope: Scope,
    wanted: State | None,
    start: _Place,
    limit: int,
    calls: int,
) -> tuple[list[TaskRecord], _Place | None]:
    kinds = _EVERYWHERE if wanted is None else (_LISTINGS[wanted],)
    listings = [(kind, each) for kind in kinds for each in scope.in_each_spelling()]
    records: list[TaskRecord] = []
    for queue in queues[bisect.bisect_left(queues, start.queue) :]:
        _, index, cursor = start if queue == start.queue else _Place()
        while index < len(listings):
            if not calls or len(records) == limit:
                return records, _Place(queue, index, cursor)
            room, calls = limit - len(records), calls - 1
            found, cursor = store.tasks.page(queue, *listings[index], cursor, room)
            records += (record for record in found if wanted in (None, record.state))
            index += cursor is None
    return records, None
