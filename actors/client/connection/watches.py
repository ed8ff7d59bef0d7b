"""Follows the feeds of spots. However many watch a spot here, the store is read once for all."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import attrs

from ....messages import (
    ActorStopped,
    Forked,
    InvalidValue,
    Missed,
    StoreError,
    StoreUnavailable,
    checks,
)
from ....messages.locks import new_lock
from ....stores.contract import text, wakeups
from ....stores.contract.feeds import END, GAP, FeedPart, FeedPosition
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ...runtime.time.clock import Clock, ManualClock
from ...runtime.waiting.driver import Thread
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply, run_awaiting, run_blocking
from .calls import StoreCalls
from .messenger import Messenger
from .unread_broadcasts import Failure, Unread, Waiter, wake
from .wakeups import WakeUps

log = logging.getLogger("tickwright")

_POLL = 1.0  # seconds, in case a wake-up was missed
_KEEP = 30.0  # for which a feed outlasts its last watch, and so a watch can be cut off unharmed
_NOTHING = object()


@attrs.define
class _Followed:
    place: FeedPosition  # up to which it has been read
    has_existed: bool
    watches: dict[Unread, None] = attrs.Factory(dict[Unread, None])


class Watches:
    """One for each system. It has a thread while there is a watch."""

    def __init__(
        self,
        calls: StoreCalls,
        wakeups: WakeUps,
        messenger: Messenger,
        scheduler: Scheduler,
        clock: Clock,
    ) -> None:
        self.scheduler = scheduler
        self._calls = calls
        self._wakeups = wakeups
        self._messenger = messenger
        self._keep = int((checks.MAX_SECONDS if isinstance(clock, ManualClock) else _KEEP) * 1e6)
        self._followed: dict[str, _Followed] = {}
        self.reset()

    def reset(self) -> None:
        """In a forked child, where nobody would feed the watches that it has inherited."""
        for unread in (unread for it in self._followed.values() for unread in it.watches):
            unread.add(Failure(Forked("this watch belongs to the parent process: enter it anew")))
            unread.has_ended, unread.waiters = True, []
        self.lock = new_lock()
        self._followed = {}
        self._to_read: dict[str, None] = {}
        self._poked = Reply()
        self._threads: list[Thread] = []  # all but the last are ending
        self._is_reading = self._closed = False
        self._poll_at = self._renew_at = 0.0

    async def enter(self, id: str) -> Unread:
        def follow(store: Store) -> _Followed:
            (place,) = store.feeds.follow([id], self._keep)
            return _Followed(place, store.feeds.read([(id, place.number)])[0].spot_exists)

        found = await self._calls.quick(follow)
        with self.lock:
            if self._closed:
                raise ActorStopped("this system has been stopped: make a new one")
            if not self._is_reading:
                self._start_reading()
            followed = self._followed.setdefault(id, found)
            followed.has_existed |= found.has_existed
            unread = Unread(max(found.place, followed.place))
            followed.watches[unread] = self._to_read[id] = None
        self._poked.answer()
        return unread

    def leave(self, id: str, unread: Unread) -> None:
        with self.lock:
            self._end(id, [unread])

    def give_directly(self, id: str, value: str) -> None:
        """From a spot of this system that is not durable."""
        if id in self._followed:
            decoded = self._decode(value)
            with self.lock:
                watches = [*self._followed[id].watches] if id in self._followed else []
                self._give(id, watches, decoded)
                wake(watches)

    def close(self) -> list[str]:
        """Returns the threads that are still running."""
        with self.lock:
            self._closed = True
            for id, followed in list(self._followed.items()):
                stopped = Failure(ActorStopped("this system stopped during the watch"))
                self._give(id, [*followed.watches], stopped)
                self._end(id, [*followed.watches])
        for thread in self._threads:
            thread.join(self._calls.url.timeout)
        return [f"reading broadcasts (thread {it.name})" for it in self._threads if it.is_alive()]

    def _start_reading(self) -> None:
        thread = self.scheduler.new_thread("watches", self._run)
        try:
            thread.start()
        except RuntimeError as error:
            raise StoreUnavailable(f"{self._calls.url} can't be watched: {error}") from error
        self._is_reading = True
        self._threads = [*(it for it in self._threads if it.is_alive()), thread]

    def _end(self, id: str, watches: Sequence[Unread]) -> None:
        followed = self._followed.get(id)
        for unread in watches:
            unread.has_ended = True
            if followed:
                followed.watches.pop(unread, None)
        wake(watches)
        if followed and not followed.watches:
            del self._followed[id]
            self._poked.answer()

    def _give(self, id: str, watches: Sequence[Unread], value: object) -> None:
        if value is _NOTHING:
            return self._end(id, watches)
        for unread in watches:
            unread.add(value)

    def _decode(self, value: str) -> object:
        if value in (GAP, END):
            return Missed() if value == GAP else _NOTHING
        try:
            return self._messenger.unpack(text.load(value))
        except ValueError as error:
            return Failure(InvalidValue(f"a broadcast is unreadable: {error}"))

    def _hear(self, wakeup: wakeups.WakeUp) -> None:
        if type(wakeup) is wakeups.FeedGrew and wakeup.spot in self._followed:
            with self.lock:
                self._to_read[wakeup.spot] = None
                self._poked.answer()
        elif type(wakeup) is wakeups.Missed:
            self._poll_at = 0
            self._poked.answer()

    def _run(self) -> None:
        stop_listening, now = self._wakeups.listen(self._hear), self.scheduler.monotonic
        while True:
            with self.lock:
                if not self._followed:
                    self._is_reading = False
                    return stop_listening()
                poked = self._poked = Reply()
                if polls := now() >= self._poll_at:
                    self._poll_at = now() + _POLL
                ids, self._to_read = [*(self._followed if polls else self._to_read)], {}
            if polls and now() >= self._renew_at:
                self._renew_at = now() + _KEEP / 4
                self._in_partitions(ids, lambda store, some: store.feeds.follow(some, self._keep))
            self._in_partitions(ids, self._read)
            if not self._to_read:
                self.scheduler.answered(poked, self._poll_at - now()).block()

    def _in_partitions(self, ids: list[str], call: Callable[[Store, list[str]], object]) -> None:
        store, partitions = self._calls.store, dict[int, list[str]]()
        for id in ids:
            partitions.setdefault(store.spots.partition(id), []).append(id)
        for partition in partitions.values():
            try:
                for step in in_steps(partition, len):
                    call(store, step)
            except StoreError as error:  # a watch that loses something by it gets `Missed`
                self._renew_at = 0
                log.info("watches are cut off, and go on trying: %s", error)

    def _read(self, store: Store, ids: list[str]) -> None:
        with self.lock:
            asked = [(id, self._followed[id]) for id in ids if id in self._followed]
        wanted = [(id, followed.place.number) for id, followed in asked]
        parts = store.feeds.read(wanted) if wanted else []
        for (id, followed), part in zip(asked, parts, strict=False):
            values = [*map(self._decode, part.values)]
            with self.lock:
                if self._followed.get(id) is followed:
                    self._spread(id, followed, part, values)
        with self.lock:
            self._to_read |= {id: None for id, _ in asked[len(parts) :]}

    def _spread(self, id: str, followed: _Followed, part: FeedPart, values: list[object]) -> None:
        watches, end = [*followed.watches], part.end
        if end is None:  # it has lapsed
            self._renew_at = 0
            return
        if end.feed != followed.place.feed:  # so these were read from a wrong place
            end, values, part = FeedPosition(end.feed, 0), [], part._replace(more=True)
        followed.place = end
        if part.more:
            self._to_read[id] = None
        start = FeedPosition(end.feed, end.number - len(values))
        self._give(id, [it for it in watches if it.place < start], Missed())
        for number, value in enumerate(values, start.number + 1):
            place = (end.feed, number)
            self._give(id, [it for it in watches if it.place < place], value)
        for unread in watches:
            unread.place = max(unread.place, end)
        if followed.has_existed and not (part.spot_exists or part.more):
            self._end(id, watches)
        followed.has_existed |= part.spot_exists
        wake(watches)


class Watch:
    """Iterates over a spot's broadcasts, in order, until the spot stops or the watch is left.

    It gives `Missed()` in place of what it has lost, by being cut off or 1,000 values behind. The
    watches of one system share each value, so don't change it. Entering may raise
    `StoreUnavailable`. Iterating raises `InvalidValue` for a value that can't be decoded here, and
    can then go on, `ActorStopped` once the system has stopped, and `Forked` in a forked child.
    """

    def __init__(self, watches: Watches, id: str) -> None:
        self._watches = watches
        self._id = id
        self._unread: Unread | None = None

    def __enter__(self) -> Self:
        self.__exit__()
        self._unread = run_blocking(self._watches.enter(self._id))
        return self

    def __exit__(self, *_: object) -> None:
        if self._unread is not None:
            self._watches.leave(self._id, self._unread)

    async def __aenter__(self) -> Self:
        self.__exit__()
        self._unread = await run_awaiting(self._watches.enter(self._id))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while (value := self._take(arrived := Reply(), StopIteration)) is _NOTHING:
            self._watches.scheduler.answered(arrived).block()
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        new_future = asyncio.get_running_loop().create_future
        while (value := self._take(arrived := new_future(), StopAsyncIteration)) is _NOTHING:
            await arrived
        return value

    def _take(self, waiter: Waiter, end: type[Exception]) -> object:
        """If there is nothing yet, `waiter` will be woken."""
        if (unread := self._unread) is None:
            raise InvalidValue("a watch is live only once it is entered: use with or async with")
        with self._watches.lock:
            if unread:
                return unread.take()
            if unread.has_ended:
                raise end
            waiting = (it for it in unread.waiters if isinstance(it, Reply) or not it.done())
            unread.waiters = [*waiting, waiter]
            return _NOTHING
