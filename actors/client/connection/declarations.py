"""Groups of timers that are declared as a whole. Each has a space, with a record for each timer.

The record of a timer that doesn't repeat is the digest of its declaration, once that has been set.
So it is not set again, and doesn't fire again, until its declaration changes.

A group that is declared empty, or whose last timers are erased, has ended. Its space goes, and the
end is noted for two days, so that a system which declared it earlier doesn't restore it as lost.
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
from ...runtime.time.clock import Clock
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply

_GROUPS = "declared:"
_EXISTS = ""  # a record that a group has even once its timers have moved to others
_ENDS = "ended groups"  # a space with the time of each end, by the digest of the group's name
_DAY_NS = 86_400 * 10**9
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
        _name_of(timer): _digest([timer.relative, timer.due, timer.priority, timer.content])
        for timer in timers
        if timer.every is None and timer.cron is None
    }


class _Own:
    """This system's last declaration of a group."""

    def __init__(self, declaration: Declaration, times_emptied: int, now: int) -> None:
        self.declaration = declaration
        self.whole_at: int | None = times_emptied  # the store's count; None until it is restored
        self.seen_at = now  # when the store last had the group


class Declarations:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self._scheduler = scheduler
        self._now = clock.time_ns
        self._own: dict[str, _Own] = {}  # by group
        self._last_holder = ""  # whose release may have failed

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
                if timers:
                    self._own[group] = _Own(declaration, times_emptied, self._now())
                else:
                    _end_group(store, _GROUPS + group, self._now())
                    self._own.pop(group, None)
            if not is_restoring:
                self._review(store)  # as a system without actors never restores

        return steps

    def restore(self, store: Store) -> None:
        """Declare again the groups that have gone with an emptied store."""
        self._review(store)
        for group, own in list(self._own.items()):
            if own.whole_at is None:
                list(self.declare(group, own.declaration, is_restoring=True)(store))

    def forget(self, store: Store, tenant: str) -> Iterator[None]:
        """The records of that tenant's timers, a group at a time."""
        for space in store.records.spaces(_GROUPS):
            if _names_of_tenant(store.records.read(space), tenant):
                with self._locked(store, _PATIENCE):
                    records = store.records.read(space)
                    names = _names_of_tenant(records, tenant)
                    _write(store, space, dict.fromkeys(names))
                    if records.keys() <= {*names, _EXISTS}:
                        _end_group(store, space, self._now())
            yield

    def _review(self, store: Store) -> None:
        """Mark the own groups that the store has lost, and forget those that have ended."""
        if not (groups := list(self._own.items())):
            return
        now, spaces = self._now(), set(store.records.spaces(_GROUPS))
        is_any_missing = any(_GROUPS + group not in spaces for group, _ in groups)
        ends = store.records.read(_ENDS) if is_any_missing else {}
        for group, own in groups:
            space = _GROUPS + group
            if own.whole_at != store.times_emptied:
                own.whole_at = None
            elif space in spaces:
                own.seen_at = now
            elif _digest(space) not in ends and now < own.seen_at + _DAY_NS:
                own.whole_at = None
            elif self._own.get(group) is own:  # after so long, the note of its end may have gone
                self._own.pop(group, None)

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


def _end_group(store: Store, space: str, now: int) -> None:
    """It must list no timer. Times are padded, so that they compare as text."""
    oldest = f"{now - 2 * _DAY_NS:020}"
    old = [name for name, ended in store.records.read(_ENDS).items() if ended < oldest]
    _write(store, _ENDS, dict.fromkeys(old) | {_digest(space): f"{now:020}"})
    _write(store, space, {_EXISTS: None})
    store.records.release(space, _LOCK)  # which removes an empty space


def _names_of_tenant(records: Mapping[str, str], tenant: str) -> list[str]:
    return [name for name in records if name.split("\t")[1:2] == [tenant]]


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


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _name_of(timer: NewTimer) -> str:
    return f"{timer.queue}\t{timer.key}\t{timer.name}"
