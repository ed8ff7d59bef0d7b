"""`context.gather`."""

# pyright: reportPrivateUsage=false

import hashlib
import itertools
import json
from collections.abc import Iterable
from typing import Any

from ....messages import InvalidValue, TaskFailed, checks
from ....stores.contract.notes import Cause
from ....stores.contract.steps import in_steps
from ..calls.call import Call, order_of, result_of
from ..calls.line import Brood
from ..calls.options import Order
from ..workflows.journal import Kind, Round, Slot, Step, entry
from .run import Misuse, Run

MOST_CHILDREN = 1_000_000
# A purge tells no parent. So one that has waited this long looks for its children itself.
_LOOK_AFTER = 86_400_000_000


async def gather(
    run: Run, slot: Slot, task_id: str, given: Iterable[Call[Any]], *, return_exceptions: bool
) -> list[Any]:
    calls = list(itertools.islice(checks.several("calls", given), MOST_CHILDREN + 1))
    orders = list(map(order_of, calls))
    if len(calls) > MOST_CHILDREN:
        raise Misuse(f"a gather may have {MOST_CHILDREN:,} calls: divide them among several")
    if (step := await run.stored(slot)) is None or step.round is None:
        await run.check_may_go_on()
        token = hashlib.sha256(ascii((task_id, *slot[1:], run.journal.retries)).encode())
        await run.write(entry(Kind.BEGAN, slot, size=len(calls), token=token.hexdigest()[:16]))
        step = run.journal.steps[slot]
    if step.size != len(calls):
        raise Misuse(
            f"gather {slot.name!r} has {len(calls):,} calls, and had {step.size:,} when it began: "
            "make them from the task's arguments and its steps' results alone"
        )
    if step.round and step.ended_at is None:
        await _start(run, step.round, orders)
        await _wait(run, step, step.round)
    return _results(run, slot, step, calls, return_exceptions=return_exceptions)


async def _start(run: Run, round: Round, orders: list[Order]) -> None:
    """Each lot is noted first, so that a cancel finds it. The last noted may have to be redone."""
    if round.is_started:
        return
    brood, first = Brood(round.token, len(round.indices)), round.last_starting
    its = [orders[index] for index in round.indices]
    noted = [its[first : len(round.queues)]] * (len(round.queues) > first)
    rest = in_steps(its[len(round.queues) :], lambda order: len(json.dumps(order.payload)))
    for some in itertools.chain(noted, rest):
        await run.check_may_go_on()
        if first == len(round.queues):
            runs = itertools.groupby(order.queue for order in some)
            queues = [(queue, len(list(same))) for queue, same in runs]
            await run.write(entry(Kind.STARTING, token=round.token, first=first, queues=queues))
        in_their_queues = zip(some, round.queues[first : first + len(some)], strict=True)
        some = [order._replace(queue=queue) for order, queue in in_their_queues]
        if not await run.line.start_children(brood, first, some):
            run.let_go()
        first += len(some)
    await run.write(entry(Kind.STARTED, token=round.token))
    await run.line.finish_starting(brood)


async def _wait(run: Run, step: Step, round: Round) -> None:
    await run.catch_up()
    if step.ended_at is None and run.now >= step.started_at + _LOOK_AFTER:
        places = enumerate(zip(round.indices, round.queues, strict=True))
        missing = [(slot, queue) for slot, (index, queue) in places if index not in step.children]
        for some in in_steps(missing, lambda _: 0):
            await run.check_may_go_on()
            await run.line.look_for_children(Brood(round.token, len(round.indices)), some)
        await run.catch_up()
    if step.ended_at is None:
        await run.pause(Cause.CHILDREN, run.now + _LOOK_AFTER)


def _results(
    run: Run, slot: Slot, step: Step, calls: list[Call[Any]], *, return_exceptions: bool
) -> list[Any]:
    results: list[Any] = []
    for index, call in enumerate(calls):
        result, error = step.children[index]
        if error is None:
            try:
                results.append(result_of(call, result))
            except InvalidValue as misfit:
                raise Misuse(f"gather {slot.name!r}: {misfit}") from None
        elif return_exceptions:
            results.append(TaskFailed(error))
        else:
            raise run.blaming(slot, TaskFailed(error))
    return results
