"""Checks the arguments of timers and tasks, and puts them in their stored form."""

from collections.abc import Callable, Mapping
from typing import Any

from ....messages import Entry, InvalidValue, Timer, checks
from ....messages.instants import to_us
from ....stores.contract import text
from ....stores.contract.backlog import NewTask
from ....stores.contract.scope import Scope
from ....stores.contract.tasks import TaskRecord
from ....stores.contract.timers import LAST_US, IfExists, NewTimer
from ....stores.contract.tuples import new_tuple
from ....stores.rules.cron import next_after, stored_cron
from .stored_tasks import task_content

ID_BYTES = 12  # of a task's id, if we make it

_IF_EXISTS = {
    choice.name.lower(): int(choice) for choice in IfExists if choice is not IfExists.UPDATE_AT
}


def micros(option: str, value: object, *, zero: bool = False) -> int:
    if (type(value) is int or type(value) is float) and 1e-6 <= value <= checks.MAX_SECONDS:
        return round(value * 1e6)  # the usual case, which bulk calls feel
    return round(checks.seconds(option, value, zero=zero) * 1e6) or int(not zero)


def checked_priority(priority: object) -> int:
    return checks.whole("priority", priority, -32768, 32767)


def scope_of(queue: str | None, key: str | None, tenant: str | None, prefix: str = "") -> Scope:
    """A key or a prefix without a tenant is the default tenant's."""
    if key is not None and prefix:
        raise InvalidValue("give a key or a prefix, not both")
    tenant = "" if tenant is None and (key is not None or prefix) else tenant
    return Scope(
        None if queue is None else text.stored_name("queue", queue),
        None if tenant is None else text.stored_name("tenant", tenant),
        None if key is None else text.stored_key(tenant, key),
        text.stored_name("prefix", prefix),
    )


def size_of(task: NewTask | TaskRecord) -> int:
    return len(task.content) + len(task.key)


def checked_entry(entry: Entry, new_id: str, headers: Mapping[str, str]) -> tuple[str, NewTask]:
    """With its id. That is `new_id` unless it has its own."""
    if entry.id == "":
        raise InvalidValue("id must not be empty: leave it out to have one made")
    own_id, priority = entry.id, entry.priority
    stored_id = new_id if own_id is None else text.stored_name("id", own_id)
    seq = None if entry.seq is None else checks.whole("seq", entry.seq, -(2**63), 2**64)
    content = text.content_of(entry.payload, entry.headers, headers)
    queue, key, kind = text.stored_identity(
        entry.queue, entry.tenant, entry.key, entry.kind, "kind"
    )
    if type(priority) is not int or priority:
        checked_priority(priority)
    fields = (queue, key, priority, stored_id, task_content(kind, seq, content), own_id is not None)
    return own_id or new_id, new_tuple(NewTask, fields)


class TimerChecker:
    def __init__(self, time_ns: Callable[[], int]) -> None:
        self._time_ns = time_ns

    def for_timers(self, added: Mapping[str, str]) -> Callable[[Timer], NewTimer]:
        """A function that checks a `Timer`, and adds these headers."""

        def check(t: Timer) -> NewTimer:
            if type(t) is not Timer:
                checks.instance("each timer", t, Timer)
            when = (t.delay, t.at, t.every, t.cron, t.tz, t.max_wait)
            content = text.content_of(t.payload, t.headers, added)
            return self.check(
                t.queue, t.tenant, t.key, t.name, when, content, t.if_exists, t.priority
            )

        return check

    def check(
        self,
        queue: str,
        tenant: str,
        key: str,
        name: str,
        when: tuple[Any, ...],
        content: str,
        if_exists: str,
        priority: int,
    ) -> NewTimer:
        which = text.stored_identity(queue, tenant, key, name)
        if type(if_exists) is not str or if_exists not in _IF_EXISTS:
            checks.choice("if_exists", if_exists, _IF_EXISTS)
        if type(priority) is not int or priority:
            checked_priority(priority)
        choice, at = _IF_EXISTS[if_exists], when[1]
        if at is not None and choice == IfExists.UPDATE:
            choice = IfExists.UPDATE_AT
        return NewTimer._make((*which, choice, priority, content, *self._schedule(*when), 0))

    def _schedule(
        self, delay: Any, at: Any, every: Any, cron: Any, tz: Any, max_wait: Any
    ) -> tuple[bool, int, int | None, int | None, str | None]:
        if cron is not None:
            if (delay, at, every, max_wait) != (None,) * 4:
                raise InvalidValue("cron goes without delay, at, every and max_wait")
            cron = stored_cron(cron, tz)
            return False, next_after(cron, self._time_ns() // 1000), None, None, cron
        if tz is not None:
            raise InvalidValue("tz goes only with cron")
        if every is not None:
            every = micros("every", every)
            if every < 1000 or max_wait is not None:
                raise InvalidValue(
                    "every must be at least 0.001 seconds, and goes without max_wait"
                )
        if at is not None:
            due = max(to_us(checks.instant("at", at)), 0)
            if delay is not None or due >= LAST_US:
                raise InvalidValue("at must be before the year 2200, and goes without delay")
            wait = due - self._time_ns() // 1000
        elif delay is not None:
            due = wait = micros("delay", delay, zero=True)
        elif every is not None:
            due = wait = int(every)
        else:
            raise InvalidValue("a timer needs one of delay, at, every and cron")
        if max_wait is not None and (max_wait := micros("max_wait", max_wait, zero=True)) < wait:
            raise InvalidValue(f"max_wait is {max_wait / 1e6} s, below the delay of {wait / 1e6} s")
        return at is None, due, max_wait, every, None
