"""The batches that a worker holds: claiming, renewing and settling them. It outlives restarts."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...messages import BatchFailed, LeaseLost, StoreError, TaskDead
from ...stores import text
from ...stores.contract import CRASHED, Action, Claimed, Settlement
from ...stores.steps import in_steps
from ..access import batches
from ..access.batches import Terms
from ..runtime.actor import Context
from ..runtime.events import in_words
from ..runtime.ticker import Alarm
from .flight import Flight
from .runner import Runner
from .stragglers import see_out

_ALONE_PATIENCE = 10 * 10**9  # a last attempt that hasn't had its turn by then is handed back
_ALONE_RETRY_US = 5_000_000
_OUTLASTED = "its lease ran out before it could be renewed: did the handler keep the GIL?"
_BUSY_RETRY_US = 1_000_000


class Leases:
    """For the worker's own thread. The methods that call the store raise `StoreError`."""

    def __init__(self, context: Context, terms: Terms, runner: Runner) -> None:
        self.flights: dict[tuple[str, str], Flight] = {}
        self.figures = Counter(batches=0, tasks=0, failures=0, dead=0, lost=0)
        self.renew_at = 0
        self.stopping = False
        self._context = context
        self._now = context.clock.monotonic_ns
        self._store = context.link.store
        self._floor = context.link.floor
        self._terms = terms
        self._runner = runner
        self._unsettled: dict[Flight, Settlement] = {}
        self._alone: list[Flight] = []
        self._watchdog: Alarm | None = None

    def claim(self, keys: int, limit: int) -> tuple[Claimed, list[Flight]]:
        terms, now, revocations = self._terms, self._now(), self._runner.revocations
        got = self._store.backlog.claim(
            terms.queue, None, keys, terms.batch_limit(limit), terms.lease
        )
        for key in got.buried:
            self._dead(*text.split_key(key), CRASHED)
        if not self.flights:
            self.renew_at = now + terms.lease * 1000 // 3
        flights: list[Flight] = []
        ordinary: list[Flight] = []
        answered = self._now()
        for claim in got.claims:
            batch, damage = batches.open_batch(self._store, terms, claim)
            if damage:
                self._dead(batch.tenant, batch.key, damage)
            if not batch.tasks:
                continue
            flight = Flight(batch, (terms.queue, claim.key), answered, now + terms.lease * 1000)
            if earlier := self.flights.get(flight.name):
                self._lose(earlier)
            self.flights[flight.name] = flight
            flights.append(flight)
            if batches.must_run_alone(terms, claim):
                self._alone.append(flight)
                self._floor.last_attempts.append(flight)
            else:
                ordinary.append(flight)
        self._runner.admit(ordinary, revocations)
        if flights and self._watchdog is None:
            self._watch()
        return got, flights

    def settle(self) -> int:
        """Tell the store how the batches that have landed went. Returns how many ran."""
        landed, unsettled, ran = self._runner.landed, self._unsettled, 0
        for _ in range(len(landed)):
            flight = landed.popleft()
            ran += flight.ran
            if self.flights.get(flight.name) is flight:
                unsettled[flight] = self._outcome(flight)
            elif flight.failed:  # its lease is gone, and the error must not go with it
                self._report_failure(flight, None)
        if unsettled:
            self._send(dict(unsettled))
        return ran

    def renew(self) -> None:
        if self.flights and (now := self._now()) >= self.renew_at:
            lease = self._terms.lease
            held = [flight for flight in self.flights.values() if flight not in self._unsettled]
            self._send({f: batches.settlement(f.batch, Action.TOUCH, lease) for f in held})
            self.renew_at = now + lease * 1000 // 3

    def serve_alone(self, *, give_up: bool) -> None:
        """Start a last attempt once nothing else runs, and have the store note that it is alone."""
        floor = self._floor
        for flight in self._alone[:]:
            if flight.ran or flight.landed:
                continue
            now = self._now()
            if give_up or flight.called_off or now - flight.claimed > _ALONE_PATIENCE:
                with floor.lock:
                    self._runner.land(flight, None)
            elif floor.hold_for(flight, flight.claimed, now) and self._runner.has_room_for(flight):
                self._send(
                    {flight: batches.settlement(flight.batch, Action.ISOLATE, self._terms.lease)}
                )
                if not flight.called_off:
                    flight.ran, floor.started = True, flight
                    self._runner.start_alone(flight)

    def excuse(self) -> None:
        """It is no fault of the running handlers if they are called off before the next renewal."""
        for flight in self.flights.values():
            flight.excused |= not flight.landed or flight.called_off

    def leave_running(self) -> None:
        """The worker stops now. Store what the handlers that are still running have marked."""
        with self._floor.lock:
            running = [flight for flight in self.flights.values() if not flight.landed]
            for flight in running:
                see_out(flight, self._context.link)
        for flight in running:
            self._forget(flight)
        for step in self._in_steps(running):
            marks = [batches.handing_back(flight.batch, Action.ABANDON) for flight in step]
            self._store.backlog.settle(self._terms.queue, marks)

    def close(self) -> None:
        self._context.cancel(self._watchdog)
        for flight in list(self.flights.values()):
            self._forget(flight)

    def _outcome(self, flight: Flight) -> Settlement:
        batch = flight.batch
        if flight.completed:
            return batches.settlement(batch, Action.ACK_ALL)
        if flight.error and flight.failed and not flight.blameless:
            outcome = batches.failure(batch, in_words(flight.error))
            self._report_failure(flight, outcome)
            return outcome
        if flight.failed:
            self._report_failure(flight, batches.handing_back(batch))
        elif flight.ran and not flight.blameless:
            # Without an attempt spent, a handler that always does this would run for ever.
            self._report_loss(flight)
            return batches.failure(batch, _OUTLASTED, 0)
        delay = _BUSY_RETRY_US if flight.name in self._floor.running else 0
        if flight in self._alone and not flight.ran and not self.stopping:
            delay = _ALONE_RETRY_US
        return batches.handing_back(batch, delay=delay)

    def _report_failure(self, flight: Flight, outcome: Settlement | None) -> None:
        batch, error = flight.batch, flight.error
        assert error is not None
        last = outcome is not None and outcome.action is Action.BURY
        retry_in = None if last else outcome.delay / 1e6 if outcome else 0.0
        self.figures["failures"] += 1
        where = (batch.queue, batch.tenant, batch.key)
        self._context.emit(BatchFailed(*where, batch.attempt, in_words(error), retry_in), error)

    def _in_steps(self, flights: Iterable[Flight]) -> Iterator[list[Flight]]:
        lanes: dict[int, list[Flight]] = {}
        for flight in flights:
            lanes.setdefault(batches.lane_of(flight.batch), []).append(flight)
        for of_lane in lanes.values():
            yield from in_steps(of_lane, lambda flight: batches.size_of(flight.batch))

    def _send(self, outcomes: dict[Flight, Settlement]) -> None:
        """Lane by lane, so that one which fails holds up no other."""
        troubles: dict[int, StoreError] = {}
        for flights in self._in_steps(outcomes):
            if (lane := batches.lane_of(flights[0].batch)) in troubles:
                continue
            expires = self._now() + self._terms.lease * 1000
            try:
                left = self._store.backlog.settle(self._terms.queue, [outcomes[f] for f in flights])
            except StoreError as error:
                troubles[lane] = error
                continue
            for flight, count in zip(flights, left, strict=True):
                if count is None:
                    self._lose(flight)
                elif outcomes[flight].action >= Action.TOUCH:
                    flight.expires = expires
                    flight.excused &= flight.called_off
                else:
                    self._settled(flight, outcomes[flight])
        for error in troubles.values():
            raise error

    def _settled(self, flight: Flight, outcome: Settlement) -> None:
        self._forget(flight)
        if outcome.action is Action.BURY:
            batch, cause = flight.batch, flight.error if flight.failed else None
            self._dead(batch.tenant, batch.key, text.unescape(outcome.error), cause)
        else:
            self.figures["batches"] += outcome.action is Action.ACK_ALL
            self.figures["tasks"] += len(outcome.done)

    def _lose(self, flight: Flight) -> None:
        self._forget(flight)
        if not batches.held(flight.batch).ended_by_hand:
            flight.call_off()
            self._report_loss(flight)

    def _report_loss(self, flight: Flight) -> None:
        batch = flight.batch
        self.figures["lost"] += 1
        self._context.emit(LeaseLost(batch.queue, batch.tenant, batch.key, batch.fence))

    def _forget(self, flight: Flight) -> None:
        del self.flights[flight.name]
        self._unsettled.pop(flight, None)
        if self._alone and flight in self._alone:
            self._alone.remove(flight)
            self._floor.withdraw(flight)

    def _dead(self, tenant: str, key: str, error: str, cause: BaseException | None = None) -> None:
        self.figures["dead"] += 1
        self._context.emit(TaskDead(text.unescape(self._terms.queue), tenant, key, error), cause)

    def _watch(self) -> None:
        """Call off the handlers whose leases may have run out.

        This runs on the ticker, as the worker's thread may be waiting for the store just then.
        """
        self._watchdog, now = None, self._now()
        ends: list[int] = []
        for flight in list(self.flights.values()):
            if flight.expires > now:
                ends.append(flight.expires)
            elif not flight.landed:
                flight.call_off()
        if ends:
            self._watchdog = self._context.call_at(min(ends), self._watch)
