"""Stored timers as callers see them, one by one and in pages."""

import heapq
import json
from collections.abc import Callable

from ....messages import InvalidValue, TimerPage, WaitingTimer, checks
from ....messages.instants import from_us
from ....stores.contract import text
from ....stores.contract.calls import id_of_delayed, load_terms, terms_in
from ....stores.contract.scope import Scope
from ....stores.contract.store import Store
from ....stores.contract.timers import StoredTimer
from ..values.addresses import Address

_MOST_PASSED = 20_000  # timers that are not wanted, after which a page ends


def page_of_timers(
    store: Store,
    scope: Scope,
    after: str | None,
    limit: int,
    is_wanted: Callable[[StoredTimer], bool] | None = None,
) -> TimerPage:
    start, expected = None if after is None else _position(after), 1000 if is_wanted else limit + 1
    found, last, following = list[WaitingTimer](), (), None
    scans = [store.timers.scan(each, start, expected) for each in scope.in_each_spelling()]
    for seen, timer in enumerate(heapq.merge(*scans, key=lambda timer: timer[:4])):
        if len(found) == limit or seen - len(found) == _MOST_PASSED:
            following = json.dumps(last)
            break
        if is_wanted is None or is_wanted(timer):
            found.append(waiting_timer(timer))
        last = timer[:4]
    return TimerPage(tuple(found), following)


def _position(after: str) -> tuple[int, str, str, str]:
    try:
        due, queue, key, name = json.loads(after)
        "".join((queue, key, name)).encode()
        return checks.whole("due", due, 0), queue, key, name
    except (ValueError, TypeError, RecursionError):
        raise InvalidValue("after must be the `next` of an earlier page") from None


def waiting_timer(timer: StoredTimer) -> WaitingTimer:
    zone, _, cron = (timer.cron or "").partition(" ")
    try:
        payload, headers = text.load_content(timer.content)
        function = load_terms(terms).function if (terms := terms_in(timer.content)) else None
    except ValueError:
        payload, headers, function = text.to_bytes(timer.content), {}, None
    task_id = function and id_of_delayed(timer.name)
    return WaitingTimer(
        text.unescape(timer.queue),
        *text.split_key(timer.key),
        text.unescape(timer.name),
        due_at=from_us(timer.due),
        set_at=from_us(timer.set_at),
        payload=payload,
        priority=timer.priority,
        every=timer.every and timer.every / 1e6,
        cron=cron or None,
        tz=zone or None,
        headers=headers,
        function=function,
        ref_id=str(Address.of(timer.queue, timer.key, task_id, None)) if task_id else None,
    )
