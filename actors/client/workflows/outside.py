"""What others see of a workflow, and do to it."""

import heapq
from typing import Any

from ....messages import InvalidValue, Signal, StepInfo, checks
from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.calls import NewSignal
from ....stores.contract.journals import Addition, Owner
from ....stores.contract.store import Store
from ....stores.contract.tasks import TaskRecord
from ..values.addresses import Address
from .children import child_name, journal_of
from .journal import Kind, Slot, Step, Way, entry

_CHILDREN_NAMED = 20


def new_signal(address: Address, name: str, value: Any, id: str | None, new_id: str) -> NewSignal:
    text.dump_named("the signal's value", value)
    if id == "":
        raise InvalidValue("id must not be empty: leave it out to have none")
    its_id = new_id if id is None else checks.name("id", id)
    stored = entry(Kind.SIGNAL, name=checks.name("name", name), id=its_id, value=value)
    key = f"{address.tenant}\t{address.key or ''}"
    return NewSignal(address.queue, key, address.id, address.key is None, stored)


def steps_of(store: Store, record: TaskRecord) -> list[StepInfo]:
    steps = journal_of(store, owner := Owner(*record[:3])).steps
    return [_step_info(slot, step, _child_ids(owner, step)) for slot, step in steps.items()]


def unread_signals(store: Store, record: TaskRecord) -> tuple[Signal, ...]:
    found = journal_of(store, Owner(*record[:3])).unread_signals()
    return tuple(Signal(name, sent.value, id, from_us(sent.at)) for name, id, sent in found)


def prepare_retry(store: Store, record: TaskRecord, *, start_over: bool) -> None:
    """For a dead letter. Raises `InvalidValue` if it can't be retried so."""
    if not (record.notes.has_journal or start_over):
        return
    owner = Owner(*record[:3])
    journal = journal_of(store, owner)
    if start_over and journal.steps:
        store.journals.add([Addition(owner, None, entry(Kind.RESTARTED))])
    elif journal.escape and journal.escape.is_followed:
        raise InvalidValue(
            f"task {text.unescape(record.id)!r} has stored later steps since its step "
            f"{journal.escape.slot.name!r} failed, and so can't go on from there: retry it with "
            "start_over to run all its steps again"
        )
    elif journal.escape:
        store.journals.add([Addition(owner, None, entry(Kind.RETRIED, journal.escape.slot))])


def _child_ids(parent: Owner, step: Step) -> tuple[str, ...]:
    if (round := step.round) is None:
        return ()

    def interest(slot: int) -> int:
        child = step.children.get(round.indices[slot])
        return 1 if child is None else 2 if child.error is None else 0

    def id_at(slot: int) -> str:
        queue = text.stored_name("queue", round.queues[slot])
        return str(Address.of(queue, *child_name(parent, round.token, slot), None))

    return tuple(map(id_at, heapq.nsmallest(_CHILDREN_NAMED, range(len(round.queues)), interest)))


def _step_info(slot: Slot, step: Step, child_ids: tuple[str, ...]) -> StepInfo:
    result = step.result
    if step.ended_at is None:
        state = "retrying" if step.attempts else "waiting"
    else:
        state = "done" if step.error is None else "failed"
        if slot.way is Way.GATHER:
            result = [step.children[index].result for index in range(step.size)]
    return StepInfo(
        name=slot.name,
        kind=slot.way.value,
        state=state,
        result=result,
        error=step.error,
        traceback=step.traceback if step.error else None,
        attempts=step.attempts,
        started_at=from_us(step.started_at),
        ended_at=None if step.ended_at is None else from_us(step.ended_at),
        due_at=from_us(step.due_at) if step.due_at and step.ended_at is None else None,
        children=step.size,
        children_ended=len(step.children),
        child_ids=child_ids,
    )
