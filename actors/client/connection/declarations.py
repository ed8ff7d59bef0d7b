"""Groups of timers that are declared as a whole. Each has a space, with a record for each timer.

The record of a timer that doesn't repeat is the digest of its declaration, once that has been set.
So it is not set again, and doesn't fire again, until its declaration changes.
"""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import NamedTuple

from ....messages import InvalidValue, StoreUnavailable
from ....stores.contract import text
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ....stores.contract.timers import NewTimer, StoredTimer
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply

_GROUPS = "declared:"
_EXISTS = ""  # a record that even an empty group has
_LOCK = "declaring"  # a space whose holder may change the groups
_LEASE_US = 10_000_000
_PATIENCE = 30.0

_LISTED = "1"  # the record of any other timer


class Declaration(NamedTuple):
    make: Callable[[], list[NewTimer]]  # anew each time, as a cron's first time moves on
    digests: Mapping[str, str]  # of those that don't repeat


def digests_of(timers: Iterable[NewTimer]) -> dict[str, str]:
    """Give them without the headers of middleware, which differ from call to call."""
    return {
        _name_of(timer): hashlib.sha256(
            json.dumps([timer.relative, timer.due, timer.priority, timer.content]).encode()
        ).hexdigest()[:32]
        for timer in timers
        if timer.every is None and timer.cron is None
    }


class Declarations:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._own: dict[str, Declaration] = {}  # this system's last, by group
        self._last_holder = ""  # whose release may have failed
        self._stored_at: dict[str, int] = {}  # the store's `times_emptied`, when each was whole

    def declare(
        self, group: str, declaration: Declaration, *, is_restoring: bool = False
    ) -> Callable[[Store], Iterator[None]]:
        """Checks the timers, and returns the steps that store them once no other is declaring."""
        for name, count in Counter(map(_name_of, timers := declaration.make())).items():
            if count > 1:
                queue, _, key, timer = map(text.unescape, name.split("\t"))
                raise InvalidValue(
                    f"timer {timer!r} of key {key!r} in queue {queue!r} is listed twice"
                )

        def steps(store: Store) -> Iterator[None]:
            times_emptied = store.times_emptied
            with self._locked(store, 0 if is_restoring else _PATIENCE) as renew:
                for _ in _replace(store, group, timers, declaration.digests, anew=is_restoring):
                    yield renew()
            self._own[group], self._stored_at[group] = declaration, times_emptied

        return steps

    def restore(self, store: Store) -> None:
        """Declare again the groups that have gone with an emptied store."""
        for group, declaration in list(self._own.items()):
            is_there = _GROUPS + group in store.records.spaces(_GROUPS + group)
            if not is_there or self._stored_at.get(group) != store.times_emptied:
                self._stored_at.pop(group, None)  # so that it is tried until it works
                list(self.declare(group, declaration, is_restoring=True)(store))

    @contextlib.contextmanager
    def _locked(self, store: Store, patience: float) -> Generator[Callable[[], None]]:
        scheduler, holder = self._scheduler, self._scheduler.new_id(8)
        deadline = scheduler.monotonic() + patience

        def hold() -> None:
            while store.records.hold(_LOCK, holder, _LEASE_US, self._last_holder)[0] != holder:
                if scheduler.monotonic() >= deadline:
                    raise StoreUnavailable(
                        f"another process is still declaring timers after {patience} s"
                    )
                scheduler.answered(Reply(), 0.02 * scheduler.random()).block()

        try:
            hold()
            yield hold
        finally:
            self._last_holder = holder
            store.records.release(_LOCK, holder)


def declared_timers(store: Store, prefix: str) -> Iterator[tuple[str, StoredTimer]]:
    """Those that still exist, of the groups whose names begin so. Each comes with its group."""
    for space in store.records.spaces(_GROUPS + prefix):
        for name in store.records.read(space).keys() - {_EXISTS}:
            queue, tenant, key, its_name = name.split("\t")
            if timer := store.timers.get(queue, f"{tenant}\t{key}", its_name):
                yield space.removeprefix(_GROUPS), timer


def forget_declared(store: Store, tenant: str) -> Iterator[None]:
    """The records of that tenant's timers, a group at a time."""
    for space in store.records.spaces(_GROUPS):
        if names := [it for it in store.records.read(space) if it.split("\t")[1:2] == [tenant]]:
            _write(store, space, dict.fromkeys(names))
        yield


def _replace(
    store: Store, group: str, timers: list[NewTimer], digests: Mapping[str, str], *, anew: bool
) -> Iterator[None]:
    """In this order, a crash at any step leaves no timer that the group has forgotten."""
    space, names = _GROUPS + group, dict.fromkeys(map(_name_of, timers), _LISTED)
    groups = {each: store.records.read(each) for each in store.records.spaces(_GROUPS)}
    unlisted = sorted(groups.get(space, {}).keys() - names.keys() - {_EXISTS})
    set_before = {
        name: digest
        for records in groups.values()
        for name, digest in records.items()
        if digests.get(name) == digest and not anew
    }
    _write(store, space, names | set_before | {_EXISTS: _LISTED})
    for other, records in groups.items():
        if other != space and (moved := records.keys() & names.keys()):
            _write(store, other, dict.fromkeys(sorted(moved)))
    to_set = (timer for timer in timers if _name_of(timer) not in set_before)
    for step in in_steps(to_set, lambda timer: len(timer.content)):
        store.timers.set(step)
        if once := {name: digests[name] for name in map(_name_of, step) if name in digests}:
            _write(store, space, once)
        yield
    for name in unlisted:
        queue, tenant, key, timer = name.split("\t")
        store.timers.cancel(queue, f"{tenant}\t{key}", timer)
        yield
    if unlisted:
        _write(store, space, dict.fromkeys(unlisted))


def _write(store: Store, space: str, changes: Mapping[str, str | None]) -> None:
    store.records.hold(space, _LOCK, 1)  # which makes the space
    store.records.write(space, None, changes)


def _name_of(timer: NewTimer) -> str:
    return f"{timer.queue}\t{timer.key}\t{timer.name}"
