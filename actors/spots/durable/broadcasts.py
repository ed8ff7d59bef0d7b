"""Takes what spots broadcast to their feeds. What the store doesn't take becomes a `GAP`."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ....messages.locks import new_lock
from ....stores.contract.feeds import GAP, MAX_VALUES, Broadcast
from ....stores.contract.steps import ROW_BYTES, STEP_BYTES
from .agenda import Agenda
from .rounds import Round

_MAX_BYTES = 16 * STEP_BYTES  # that one spot has waiting

Callback = Callable[[], object]


class Values:
    """One spot's, in order. Once they are too many, a `GAP` takes the place of the older half."""

    def __init__(self) -> None:
        self.waiting: deque[str] = deque()
        self.gone = 0  # how many have been taken or dropped
        self._size = 0

    def add(self, value: str) -> None:
        if len(self.waiting) >= 2 * MAX_VALUES or self._size > _MAX_BYTES:
            for _ in range(len(self.waiting) // 2):
                self._pop()
            self.put_back([GAP])
        self.waiting.append(value)
        self._size += len(value)

    def take_step(self) -> list[str]:
        step, room = list[str](), STEP_BYTES
        while self.waiting and (not step or len(self.waiting[0]) + ROW_BYTES <= room):
            step.append(self._pop())
            room -= len(step[-1]) + ROW_BYTES
        return step

    def put_back(self, values: list[str]) -> None:
        self.waiting.extendleft(reversed(values))
        self._size += sum(map(len, values))
        self.gone -= len(values)

    def _pop(self) -> str:
        value = self.waiting.popleft()
        self._size -= len(value)
        self.gone += 1
        return value


class _Feed(NamedTuple):
    epoch: int
    values: Values
    callbacks: deque[tuple[int, Callback]]  # each is due once so many values are gone


class Broadcasts:
    """`send` and `give_up_waiting` are for the keeper's thread, and the rest for any."""

    def __init__(self, round: Round, agenda: Agenda) -> None:
        self._round = round
        self._agenda = agenda
        self._held: dict[object, Values] = {}  # by spot: until its next checkpoint takes them
        self._feeds: dict[str, _Feed] = {}  # by id: what may be sent
        self._lock = new_lock()

    def hold(self, spot: object, value: str) -> bool:
        """Returns whether it is the first since `take_held`."""
        with self._lock:
            is_first = spot not in self._held
            self._held.setdefault(spot, Values()).add(value)
        return is_first

    def holds(self, spot: object) -> bool:
        return spot in self._held

    def take_held(self, spot: object) -> Iterable[str]:
        if spot not in self._held:
            return ()
        with self._lock:
            held = self._held.pop(spot, None)
        return held.waiting if held else ()

    def add(self, id: str, epoch: int, values: Iterable[str]) -> None:
        with self._lock:
            feed = self._feeds.get(id) or _Feed(epoch, Values(), deque())
            if epoch < feed.epoch:
                values = [GAP]
            elif epoch > feed.epoch:  # the store would take none of those that wait
                overdue = deque((0, callback) for _, callback in feed.callbacks)
                feed, values = _Feed(epoch, Values(), overdue), [GAP, *values]
            for value in values:
                feed.values.add(value)
            self._feeds[id] = feed
        self._agenda.wake()

    def after_sending(self, id: str, callback: Callback) -> None:
        """Once that spot's values so far have been tried."""
        with self._lock:
            if feed := self._feeds.get(id):
                feed.callbacks.append((feed.values.gone + len(feed.values.waiting), callback))
        if feed is None:
            callback()

    def has_unsent(self, id: str) -> bool:
        with self._lock:
            return id in self._feeds and any(it != GAP for it in self._feeds[id].values.waiting)

    def send(self) -> None:
        """A step of each spot's."""
        if not self._feeds:
            return
        round, failures = self._round, len(self._round.errors)
        with self._lock:
            feeds = dict(self._feeds)
            steps = {id: feed.values.take_step() for id, feed in feeds.items()}
        parts = [Broadcast(id, feeds[id].epoch, values) for id, values in steps.items()]
        tried: list[str] = []
        for step in round.by_partition(parts, _id_of, _size_of):
            is_stored = round.succeeds(round.store.feeds.add, step)
            steps |= {part.id: [] if is_stored else [GAP] for part in step}
            tried += map(_id_of, step)
        with self._lock:
            for id, unsent in steps.items():
                feeds[id].values.put_back(unsent)
            due = [callback for id in tried for callback in self._note_try(id)]
        for callback in due:
            callback()
        if len(round.errors) > failures:
            self.give_up_waiting()
        else:
            round.has_more |= bool(self._feeds)

    def give_up_waiting(self) -> None:
        """The store is failing, and no answer is to wait for it."""
        with self._lock:
            due = [callback for feed in self._feeds.values() for _, callback in feed.callbacks]
            for feed in self._feeds.values():
                feed.callbacks.clear()
        for callback in due:
            callback()

    def _note_try(self, id: str) -> list[Callback]:
        """The spot goes behind the others. Returns the callbacks that are due."""
        feed, due = self._feeds.pop(id), list[Callback]()
        while feed.callbacks and feed.callbacks[0][0] <= feed.values.gone:
            due.append(feed.callbacks.popleft()[1])
        if feed.values.waiting:
            self._feeds[id] = feed
        return due


def _id_of(part: Broadcast) -> str:
    return part.id


def _size_of(part: Broadcast) -> int:
    return sum(len(value) + ROW_BYTES for value in part.values)
