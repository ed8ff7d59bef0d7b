"""Removes from the store all that a tenant has."""

from collections import Counter
from collections.abc import Iterator

from ....messages import SpotNotFound
from ....stores.contract.queues import Limits
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.text import tenant_of, unescape
from ....stores.enqueueing import remove_names
from ...runtime.waiting.waits import Reply
from ..connection.link import StoreLink
from ..connection.messenger import Envelope, Messenger

_SPOTS_A_STEP = 100


def remove_all(store: Store, tenant: str, link: StoreLink) -> Iterator[Counter[str]]:
    """In steps, and in the order in which work moves. Each gives counts of what went."""
    scope = Scope(tenant=tenant)
    for partition in store.spots.partitions:
        answers = [*_answers_to_waiting_asks(store, partition, tenant, link.messenger)]
        yield from (Counter(spots=count) for count in store.spots.erase(partition, tenant))
        for box, answer in answers:
            store.nodes.send(box, [answer])
    yield from (Counter() for _ in link.declarations.forget(store, tenant))
    yield from (Counter(timers=count) for count in store.timers.purge(scope))
    for queue in store.backlog.queues():
        steps = store.backlog.purge(queue, scope._replace(queue=queue))
        yield from (Counter(tasks=step.tasks + step.kept) for step in steps)
    yield from (Counter() for _ in store.journals.purge(scope))
    yield from (Counter() for _ in remove_names(store, tenant))
    for partition in range(store.partitions):
        for outcomes in store.journals.all_outcomes(partition):
            if theirs := [number for number, it in outcomes.items() if tenant_of(it.key) == tenant]:
                store.journals.forget_outcomes(partition, theirs)
            yield Counter()
    for queue in store.queues.names():
        if tenant in store.queues.settings(queue).tenants:
            no_limits = {"tenants": {tenant: Limits()._asdict()}}
            yield from (Counter() for _ in store.queues.configure(queue, no_limits))
            yield Counter(settings=1)
        if tenant in store.queues.paused_tenants(queue):
            yield from (Counter() for _ in store.queues.pause_tenant(queue, tenant, False))
            yield Counter(settings=1)


def _answers_to_waiting_asks(
    store: Store, partition: int, tenant: str, messenger: Messenger
) -> Iterator[tuple[str, str]]:
    """Each with its asker's box."""
    last = None
    while ids := store.spots.page(partition, last, _SPOTS_A_STEP, tenant):
        last, wanted = ids[-1], dict.fromkeys(ids, 0)  # with the last letter that is read
        while wanted:
            asked_for = [*wanted.items()]
            for (id, read), record in zip(asked_for, store.spots.look(asked_for), strict=False):
                del wanted[id]
                if record and record.more:
                    wanted[id] = max(read, record.cursor) + len(record.letters)
                (gone := Reply()).fail(SpotNotFound(f"spot {unescape(id)!r} has been erased"))
                for asked in map(Envelope.load, record.letters if record else ()):
                    if asked.box and (answer := messenger.answer(asked, gone, by_handler=False)):
                        yield asked.box, answer
