"""The children of a gather in the store: starting them, finding them, and telling their parent.

A child's id follows from its gather's token and its slot, and a receipt lets it start only once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ....messages import InvalidValue
from ....stores import enqueueing
from ....stores.contract import text
from ....stores.contract.backlog import ChildEnded, TaskName
from ....stores.contract.calls import OWN_KEY, Parent, Recipient
from ....stores.contract.journals import Owner, read_all
from ....stores.contract.relayed import Numbered
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.contract.tasks import State, TaskRecord
from ..calls.line import Brood
from ..calls.options import Order, new_call
from ..values.addresses import Address
from ..values.stored_tasks import keep_of, last_failure, terms_of
from .journal import Journal, Kind, entry
from .replies import Outcome, letter_of, post_outcomes

RECEIPT_US = 7 * 86_400_000_000


def start_children(
    store: Store,
    parent: Owner,
    brood: Brood,
    first: int,
    orders: Sequence[Order],
    headers: Mapping[str, str],
    valid_until: int,
) -> None:
    options = {"tenant": text.split_key(parent.key)[0], "headers": headers or None}
    calls: list[Numbered] = []
    for slot, order in enumerate(orders, first):
        reply = Parent(*parent, *brood, slot)
        kept = order._replace(keep=max(order.keep, 1))  # or no outcome would be made of it
        call = new_call(kept, options, _child_id(brood.token, slot), {}, reply)
        calls.append(Numbered(slot + 1, call.as_write()))
    for step in in_steps(calls, lambda each: len(getattr(each.call, "content", ""))):
        store.relayed.apply(_sender(brood.token), step, valid_until)


def retire_receipts(store: Store, brood: Brood) -> None:
    for partition in range(store.partitions):
        store.relayed.retire(partition, [(_sender(brood.token), brood.size)], RECEIPT_US)


def look_for_children(
    store: Store, parent: Owner, brood: Brood, missing: Iterable[tuple[int, str]]
) -> None:
    """Tells the parent of those that have ended or gone. Each is a slot and a queue."""
    ended, gone = list[ChildEnded](), list[ChildEnded]()
    for slot, queue in missing:
        stored, name = text.stored_name("queue", queue), child_name(parent, brood.token, slot)
        reply = Parent(*parent, *brood, slot)
        if (record := enqueueing.find(store, stored, name)) is None:
            error = f"task {str(Address.of(stored, *name, None))!r} is no longer in the store"
            told = entry(Kind.CHILD, token=brood.token, slot=slot, error=error)
            gone.append(ChildEnded(told, *brood, slot))
        elif record.state.has_ended:
            ended.append(_news_of(record, reply))
    if gone:  # some may be done, with their outcomes on the way. A parent keeps the first news.
        for partition in range(store.partitions):
            for records in store.journals.all_outcomes(partition):
                _deliver(store, partition, records)
    _tell(store, parent, ended + gone)


def cancel_children(store: Store, parent: Owner, places: Iterable[tuple[str, int, str]]) -> None:
    """Each is a token, a slot and a queue."""
    by_queue = defaultdict[str, list[TaskName]](list)
    for token, slot, queue in places:
        by_queue[text.stored_name("queue", queue)].append(child_name(parent, token, slot))
    for queue, names in by_queue.items():
        first = store.tasks.get(queue, *names[-1])
        store.backlog.cancel_many(queue, names, keep_of(first) if first else 1)


def deliver_outcomes(store: Store, partition: int) -> int | None:
    """A step of them. Returns how long until there may be more."""
    records, wait = store.journals.take_outcomes(partition)
    _deliver(store, partition, records)
    return 0 if records else wait


def deliver_all_outcomes(store: Store) -> dict[str, list[str]]:
    """Also those that another has taken, as a repeat changes nothing.

    Returns the letters of those whose spots have no room, by spot.
    """
    letters = defaultdict[str, list[str]](list)
    for partition in range(store.partitions):
        while deliver_outcomes(store, partition) == 0:  # as one may lead to others
            pass
        for records in store.journals.all_outcomes(partition):
            for spot, outcome in _deliver(store, partition, records):
                letters[spot].append(letter_of(outcome, store.relayed.now()))
    return letters


def _deliver(
    store: Store, partition: int, records: Mapping[int, TaskRecord]
) -> list[tuple[str, Outcome]]:
    """Returns those whose spots have no room."""
    by_parent = defaultdict[Owner, list[ChildEnded]](list)
    for_spots = dict[int, tuple[str, Outcome]]()
    for number, record in records.items():
        reply = (terms := terms_of(record)) and terms.reply
        if isinstance(reply, Parent):
            by_parent[Owner(*reply[:3])].append(_news_of(record, reply))
        elif isinstance(reply, Recipient):
            for_spots[number] = reply.spot, _outcome_of(record)
        if record.state is State.CANCELLED:
            _cancel_its_children(store, Owner(*record[:3]))
    for parent, news in by_parent.items():
        _tell(store, parent, news)
    waiting = post_outcomes(store, for_spots) if for_spots else ()
    if delivered := [number for number in records if number not in waiting]:
        store.journals.forget_outcomes(partition, delivered)
    return [for_spots[number] for number in sorted(waiting)]


def journal_of(store: Store, owner: Owner) -> Journal:
    """Raises `InvalidValue` if it can't be read."""
    journal = Journal()
    for _, at, stored in read_all(store.journals, owner):
        journal.read(at, stored)
    return journal


def _cancel_its_children(store: Store, parent: Owner) -> None:
    try:
        steps = journal_of(store, parent).steps.values()
    except InvalidValue:  # as `steps()` tells whoever asks. Its children then run to their ends.
        return

    def unfinished() -> Iterator[tuple[str, int, str]]:
        for step, round in ((step, step.round) for step in steps if step.round):
            for slot, queue in enumerate(round.queues):
                if round.indices[slot] not in step.children:
                    yield round.token, slot, queue

    cancel_children(store, parent, unfinished())
    for round in (step.round for step in steps if step.round and not step.round.is_started):
        retire_receipts(store, Brood(round.token, len(round.indices)))


def _tell(store: Store, parent: Owner, news: list[ChildEnded]) -> None:
    for step in in_steps(news, lambda each: len(each.text)):
        store.backlog.tell(parent.queue, TaskName(parent.key, parent.id), step)


def _outcome_of(record: TaskRecord) -> Outcome:
    result, error = record.notes.result and text.load_or_bytes(record.notes.result), None
    function = terms.function if (terms := terms_of(record)) else ""
    if record.state is not State.DONE or isinstance(result, bytes):
        why = "its result is damaged" if isinstance(result, bytes) else last_failure(record).error
        error = f"task {str(Address.of(*record[:3], None))!r} of {function} is {record.state.value}"
        result, error = None, f"{error}: {why}" if why else error
    return Outcome(record.id, function, result, error)


def _news_of(record: TaskRecord, reply: Parent) -> ChildEnded:
    _, _, result, error = _outcome_of(record)
    told = entry(Kind.CHILD, token=reply.token, slot=reply.slot, result=result, error=error)
    return ChildEnded(told, reply.token, reply.children, reply.slot)


def _child_id(token: str, slot: int) -> str:
    return f"{token}{slot:08x}"


def child_name(parent: Owner, token: str, slot: int) -> TaskName:
    id = _child_id(token, slot)
    return TaskName(f"{text.tenant_of(parent.key)}\t{OWN_KEY}{id}", id)


def _sender(token: str) -> str:
    return f"gather\t{token}"
