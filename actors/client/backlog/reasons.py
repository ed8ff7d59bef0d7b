"""What a task waits for. Its key tells a part of that, and its queue the rest."""

import functools
from collections.abc import Sequence

import attrs

from ....messages import TaskInfo, checks
from ....messages.instants import from_us
from ....messages.queues import WaitsFor
from ....stores.contract.notes import Cause
from ....stores.contract.queues import WHOLE_QUEUE, Allowance
from ....stores.contract.store import Store
from ....stores.contract.tasks import State, TaskRecord
from ....stores.contract.text import tenant_of, unescape
from ....stores.contract.timers import LAST_US
from ..nodes.functions import Offered, live_actors
from ..values.stored_tasks import task_info, terms_of

_Reason = tuple[WaitsFor, int | None]  # and when it ends


def explained(store: Store, records: Sequence[TaskRecord]) -> list[TaskInfo]:
    """Each with its `waits_for` and `next_at`."""
    waiting: dict[str, list[TaskRecord]] = {}
    for record in filter(_waits, records):
        waiting.setdefault(record.queue, []).append(record)
    queues = {queue: _Queue(store, queue, its) for queue, its in waiting.items()}

    def explain(record: TaskRecord) -> TaskInfo:
        if not _waits(record):
            return task_info(record)
        waits_for, end = queues[record.queue].reason_of(record)
        never = min(record.set_at + int(checks.MAX_SECONDS * 1e6), LAST_US - 1)
        next_at = from_us(end) if end is not None and end < never else None
        return attrs.evolve(task_info(record), waits_for=waits_for, next_at=next_at)

    return [*map(explain, records)]


def _waits(record: TaskRecord) -> bool:
    return record.state in (State.WAITING, State.RETRYING)


class _Queue:
    """It reads only what its tasks need, and that once."""

    def __init__(self, store: Store, queue: str, waiting: Sequence[TaskRecord]) -> None:
        self._store = store
        self._queue = queue
        self._tenants = [*{tenant_of(record.key) for record in waiting}]
        self._settings = store.queues.settings(queue)
        self._paused = set(store.queues.paused_tenants(queue))

    def reason_of(self, record: TaskRecord) -> _Reason:
        tenant, (is_behind, cause, until) = tenant_of(record.key), record.hold
        if self._settings.paused or tenant in self._paused:
            return "pause", None
        if is_behind:
            return "key", None
        if cause is Cause.BACKOFF and not record.attempts and self._has_no_node(record):
            return "worker", None  # the nodes that lack its function put it off
        if cause:
            return cause.value, None if cause is Cause.CHILDREN else until
        limits = [self._allowances[it] for it in (WHOLE_QUEUE, tenant) if self._settings.has_limits]
        if waits := [limit.wait for limit in limits if not limit.tasks]:
            is_known = all(limit.keys for limit in limits)
            return "rate", self._now + max(waits) if is_known else None
        return "worker" if all(limit.keys for limit in limits) else "running_limit", None

    def _has_no_node(self, record: TaskRecord) -> bool:
        terms = None if record.notes.waits_for else terms_of(record)
        return terms is not None and not self._offered.runs(unescape(self._queue), terms.function)

    @functools.cached_property
    def _offered(self) -> Offered:
        return Offered.by(live_actors(self._store, ()))

    @functools.cached_property
    def _allowances(self) -> dict[str, Allowance]:
        return self._store.queues.allowances(self._queue, self._tenants)

    @functools.cached_property
    def _now(self) -> int:
        return self._store.relayed.now()
