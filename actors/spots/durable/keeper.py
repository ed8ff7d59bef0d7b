"""Keeps a host's spots and the store's records of them in step, on one thread of its own.

The store decides. Whenever an outcome is unknown or a write is refused, the keeper looks at the
record and does what it says.
"""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ....messages import SpotLost, StoreError
from ....stores.cluster import LETTERS_A_LOOK, ORPHANS, Change, SpotRecord, Verb
from ....stores.contract import EVERYTHING, NewEntry
from ....stores.steps import in_steps
from ...access.outage import Outage
from ...runtime.clock import NEVER, nanoseconds
from ...runtime.strand import Strand
from ...runtime.ticker import Alarm
from ...runtime.waits import Reply
from ..site import Site
from ..turns import SpotCell, Step
from .adoption import Adoption
from .arrivals import Arrivals
from .letters import Letters
from .moves import Moves
from .replays import Replays
from .tenure import Tenure

T = TypeVar("T")

STEP = 500  # spots in one store call
_POLL = 10**9
_MOST_DELAYS = 4  # of one checkpoint


class Keeper:
    def __init__(self, site: Site, checkpoint: float, lease: float) -> None:
        context = self.context = site.context
        self.site = site
        self.now = context.clock.monotonic_ns
        self.store = context.link.store
        self.presence = context.link.presence
        self.lease = nanoseconds(lease)
        self.boot = ""
        self.tenures: dict[str, Tenure] = {}
        self.dirty: deque[Tenure] = deque()
        self.stalled: deque[SpotCell] = deque()  # with a turn that waits for the lease
        self.wanted: set[str] = set()  # to look at
        self.loose: list[Change] = []  # of spots that aren't held here
        self.parking: list[NewEntry] = []  # letters that can't be decoded
        self.traffic = 0  # moves begun, in or out, since a checkpoint was last due
        self.joined = Reply()
        self.figures = Counter(checkpoints=0, moved_out=0, moved_in=0, adopted=0, lost=0)
        self.arrivals = Arrivals(self)
        self.letters = Letters(self)
        self.replays = Replays(self)
        self.moves = Moves(self)
        self.adoption = Adoption(self)
        self.poke = Strand("keeping spots", context.pool(1).submit, self._pass).poke
        self._checkpoint = nanoseconds(checkpoint)
        self._checkpoint_at = self._poll_at = self._retry_at = self._delays = 0
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._to_write: dict[Tenure, None] = {}
        self._writes = itertools.count(1)
        self._with_news: set[int] = set()  # lanes
        self._in_doubt: set[int] = set()  # lanes whose news may have been lost
        self._errors: list[StoreError] = []
        self._outage = Outage(context)
        self._alarm: tuple[int, Alarm | None] = (NEVER, None)
        self._closed = False
        self._stop_listening = context.link.listen(self._hear)

    # For any thread

    def later(self, function: Callable[..., object], *args: Any) -> None:
        self._commands.append((function, args))
        self.poke()

    def stall(self, cell: SpotCell) -> None:
        self.stalled.append(cell)
        self.poke()

    def close(self) -> None:
        self._closed = True
        self._stop_listening()
        self.context.cancel(self._alarm[1])

    def _hear(self, topic: str, lane: int) -> None:
        if topic == f"s{self.boot}":
            self.later(self._with_news.add, lane)
        elif topic in (EVERYTHING, ORPHANS):
            self.later(self.poll_now)

    # For its own

    @property
    def failing(self) -> bool:
        return bool(self._errors)

    def poll_now(self) -> None:
        self._poll_at = 0

    def write(self, tenure: Tenure) -> None:
        if self.tenures.get(tenure.id) is tenure:
            self._to_write[tenure] = None
        else:
            tenure.settle(tenure.void())

    def doubt(self, lanes: Iterable[int]) -> None:
        self._in_doubt.update(lanes)

    def checkpoint(self, done: Reply | None = None) -> None:
        """Have each changed spot saved between its turns."""
        self._checkpoint_at = self.now() + self._checkpoint
        left = itertools.count(len(self.dirty), -1)

        def stored(_: object = None) -> None:
            if next(left) == 0 and done:
                done.answer()

        for _ in range(len(self.dirty)):
            tenure = self.dirty.popleft()
            ran = Reply() if done else None
            if ran:
                ran.watch(lambda ran=ran: ran.error and stored())
            step = Step("checkpoint", functools.partial(tenure.save, stored if done else None), ran)
            if not tenure.dirty or not tenure.cell.try_step(step):
                stored()
        stored()

    def attempt(self, call: Callable[[], T]) -> T | None:
        """None if the store failed, which the pass then deals with."""
        try:
            return call()
        except StoreError as error:
            self._errors.append(error)
            return None

    def by_lane(
        self,
        items: Iterable[T],
        id_of: Callable[[T], str],
        size_of: Callable[[T], int] = lambda _: 0,
    ) -> Iterator[list[T]]:
        """The items of each store call. A lane that has failed gets no more."""
        lanes: dict[int, list[T]] = {}
        for item in items:
            lanes.setdefault(self.store.spots.lane(id_of(item)), []).append(item)
        for group in lanes.values():
            failures = len(self._errors)
            for start in range(0, len(group), STEP):
                for step in in_steps(group[start : start + STEP], size_of):
                    if len(self._errors) == failures:
                        yield step

    def drop(self, tenure: Tenure) -> None:
        """Forget a spot that is no longer ours. Mail from this process follows it."""
        del self.tenures[tenure.id]
        self._to_write.pop(tenure, None)
        self.replays.forget(tenure)
        self.context.problem(f"spot {tenure.id}", None)
        self.letters.forward(tenure, tenure.cell.dispose())
        tenure.settle(tenure.void())
        self.poke()

    def _pass(self) -> None:
        if self._closed:
            return
        for _ in range(len(self._commands)):
            function, args = self._commands.popleft()
            function(*args)
        now = self.now()
        boot, until = self.presence.lease
        if self.joined.done and now < until and now >= self._retry_at:
            self._errors = []
            self._work(boot, now)
            if self._errors:
                retry_at = self._outage.failed(self._errors[0])
                # With many lanes, one that is down must not slow the others.
                self._retry_at = retry_at if len(self.store.spots.lanes) == 1 else 0
                self._poll_at = min(self._poll_at, retry_at)
            else:
                self._outage.worked()
        else:
            self.arrivals.refuse_all()
        self.moves.time_out(now)
        for _ in range(len(self.stalled)):
            cell = self.stalled.popleft()
            ready = cell.ended or (cell.tenure and cell.tenure.admits())
            self.site.submit(cell) if ready else self.stalled.append(cell)
        self._plan(now)

    def _work(self, boot: str, now: int) -> None:
        lanes = self.store.spots.lanes
        if boot != self.boot:
            self.adoption.former |= {self.boot} - {""}
            self.boot, self._poll_at = boot, 0
        if now >= self._checkpoint_at:
            self._checkpoint_unless_rushed(now)
        self._flush()
        self.arrivals.create()
        if now >= self._poll_at:
            self._poll_at = now + _POLL
            self._poll_at = min(self._poll_at, self.adoption.sweep())
            self._with_news.update(lanes)
            self.moves.check_targets()
        self._fetch_news()
        self._look()
        self.moves.advance()
        self.replays.advance()
        self._flush()
        self.letters.send()
        if not self._commands:
            self.moves.report_release()
        if (self._with_news or self.wanted) and not self._errors:
            self.poke()

    def _checkpoint_unless_rushed(self, now: int) -> None:
        """On a busy node, checkpoints would keep a drain from ending before the stop does."""
        rushed, self.traffic = self.traffic >= STEP, 0
        if rushed and self._delays < _MOST_DELAYS:
            self._checkpoint_at = now + min(self._checkpoint, _POLL)
            self._delays += 1
        else:
            self._delays = 0
            self.checkpoint()

    def _plan(self, now: int) -> None:
        times = (self._checkpoint_at, self._poll_at, self._retry_at, self.moves.next_deadline())
        at = min((at for at in times if at > now), default=NEVER)
        if self._poll_at <= now < self.presence.lease[1] and self._retry_at <= now:
            at = now
        if at != self._alarm[0] or at <= now:
            self.context.cancel(self._alarm[1])
            self._alarm = (at, self.context.call_at(at, self.poke) if at < NEVER else None)

    def _flush(self) -> None:
        spots, backlog = self.store.spots, self.store.backlog
        for step in in_steps(self.parking[:], lambda entry: len(entry.body)):
            if not self.attempt(lambda step=step: backlog.publish(step) or True):
                return  # a checkpoint would let go of those letters
            del self.parking[: len(step)]
        ready = [t for t in self._to_write if t.boot == self.boot or t.offer is not None]
        for tenures in self.by_lane(
            ready, lambda t: t.id, lambda t: len(t.unsaved[0]) if t.unsaved else 0
        ):
            write = next(self._writes)
            changes = [tenure.change(write) for tenure in tenures]
            if results := self.attempt(lambda changes=changes: spots.change(changes)):
                for tenure, change, result in zip(tenures, changes, results, strict=True):
                    del self._to_write[tenure]
                    self._written(tenure, change, result)
        loose, self.loose = self.loose, []
        for changes in self.by_lane(loose, lambda change: change.id):
            if self.attempt(lambda changes=changes: spots.change(changes)) is None:
                self.wanted.update(change.id for change in loose)

    def _written(self, tenure: Tenure, change: Change, unread: list[str] | None) -> None:
        if unread is None:
            tenure.boot = ""  # no more turns
            self.wanted.add(tenure.id)
        elif change.verb is Verb.ACCEPT:
            self.figures["moved_in"] += 1
            self.traffic += 1
            self.arrivals.begin(tenure, change.epoch + 1)
        else:
            self.figures["checkpoints"] += change.state is not None
            if change.verb is Verb.DELETE:
                self.letters.undeliverable(tenure, unread)
            tenure.settle(None)
            if tenure.move:
                self.moves.written(tenure, change)
            if change.verb is not Verb.SAVE:
                self.drop(tenure)

    def _fetch_news(self) -> None:
        spots, boot = self.store.spots, self.boot
        for lane in list(self._in_doubt):
            if self.attempt(lambda lane=lane: spots.remind(lane, boot) or True):
                self._in_doubt.remove(lane)
                self._with_news.add(lane)
        for lane in list(self._with_news):
            ids = self.attempt(lambda lane=lane: spots.news(lane, boot, STEP))
            if ids is None:
                self._in_doubt.add(lane)
            if ids is None or len(ids) < STEP:
                self._with_news.remove(lane)
            self.wanted.update(ids or ())

    def _look(self) -> None:
        for ids in self.by_lane(list(self.wanted), str):
            held = [self.tenures.get(id) for id in ids]
            asked = [(id, tenure and tenure.read) for id, tenure in zip(ids, held, strict=True)]
            if records := self.attempt(lambda asked=asked: self.store.spots.look(asked)):
                self.wanted.difference_update(ids)
                for tenure, record in zip(held, records, strict=True):
                    if tenure:
                        self._compare(tenure, record)
                    elif record:
                        self.arrivals.consider(record)

    def _compare(self, tenure: Tenure, record: SpotRecord | None) -> None:
        cell = tenure.cell
        ours = record is not None and record.owner == self.boot and tenure.offer is None
        # Under a new boot, the very next epoch means that nobody else had it in between.
        reclaimed = tenure.boot != self.boot and record and record.epoch == cell.epoch + 1
        if record and ours and (record.epoch == cell.epoch or reclaimed):
            cell.epoch, tenure.boot = record.epoch, self.boot
            if tenure.move:
                self.moves.looked(tenure, record)
            if tenure.waiters or tenure.unsaved or tenure.ended:
                self.write(tenure)
            tenure.unread = True  # before the test, as the spot is working meanwhile
            if tenure.read - tenure.cursor < LETTERS_A_LOOK:
                self.letters.deliver(tenure, record)
            return
        if record and record.owner in self.adoption.former and record.epoch == cell.epoch:
            return  # it is about to be reclaimed
        if tenure.ended and record is None:
            self._written(tenure, tenure.change(0), [])  # a deletion whose reply was lost
            return
        if not (tenure.move and self.moves.departed(tenure)) and tenure.offer is None:
            self.figures["lost"] += 1
            self.context.emit(SpotLost(cell.id, cell.epoch))
        self.drop(tenure)
        if record and self.boot in (record.owner, record.offer):
            self.wanted.add(record.id)
