"""Removes from the store all that a tenant has."""

from collections import Counter
from collections.abc import Iterator

from ....stores.contract.queues import Limits
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.enqueueing import remove_names
from ..connection.declarations import forget_declared
from ..workflows.children import deliver_outcomes


def remove_all(store: Store, tenant: str) -> Iterator[Counter[str]]:
    """In steps, and in the order in which work moves. Each gives counts of what went."""
    scope = Scope(tenant=tenant)
    for partition in store.spots.partitions:
        yield from (Counter(spots=count) for count in store.spots.erase(partition, tenant))
    yield from (Counter() for _ in forget_declared(store, tenant))
    yield from (Counter(timers=count) for count in store.timers.purge(scope))
    for queue in store.backlog.queues():
        steps = store.backlog.purge(queue, scope._replace(queue=queue))
        yield from (Counter(tasks=step.tasks + step.kept) for step in steps)
    yield from (Counter() for _ in store.journals.purge(scope))
    yield from (Counter() for _ in remove_names(store, tenant))
    for partition in range(store.partitions):  # theirs now find nobody, and so are dropped
        while deliver_outcomes(store, partition) == 0:
            yield Counter()
    for queue in store.queues.names():
        if tenant in store.queues.settings(queue).tenants:
            no_limits = {"tenants": {tenant: Limits()._asdict()}}
            yield from (Counter() for _ in store.queues.configure(queue, no_limits))
            yield Counter(settings=1)
        if tenant in store.queues.paused_tenants(queue):
            yield from (Counter() for _ in store.queues.pause_tenant(queue, tenant, False))
            yield Counter(settings=1)
