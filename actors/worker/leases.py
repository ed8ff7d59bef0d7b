"""The batches that a worker holds: claiming, renewing and settling them. It outlives restarts."""

import asyncio
from collections import Counter

from ...messages import BatchFailed, LeaseLost, StoreError, TaskDead
from ...stores import text
from ...stores.contract import CRASHED, Action, Claimed, Settlement
from ..access import batches
from ..access.batches import Terms
from ..runtime.actor import Context
from ..runtime.events import in_words
from ..runtime.ticker import Alarm
from .runner import Flight, Runner

_ALONE_PATIENCE = 30 * 10**9  # that all other work is held back for one last attempt
_ALONE_RETRY_US = 60_000_000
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
        terms, now = self._terms, self._now()
        got = self._store.backlog.claim(terms.queue, None, keys, limit, terms.lease)
        for key in got.buried:
            self._dead(*text.split_key(key), CRASHED)
        if not self.flights:
            self.renew_at = now + terms.lease * 1000 // 3
        flights: list[Flight] = []
        for claim in got.claims:
            batch, damage = batches.open_batch(self._store, terms, claim)
            if damage:
                self._dead(batch.tenant, batch.key, damage)
            if not batch.tasks:
                continue
            flight = Flight(batch, (terms.queue, claim.key), now, now + terms.lease * 1000)
            if earlier := self.flights.get(flight.name):
                self._lose(earlier)
            self.flights[flight.name] = flight
            flights.append(flight)
            if batches.must_run_alone(terms, claim):
                self._alone.append(flight)
                self._floor.wanted_alone.append(flight)
            else:
                self._runner.waiting.append(flight)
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
            if give_up or flight.batch.lost or self._now() - flight.claimed > _ALONE_PATIENCE:
                with floor.lock:
                    self._runner.land(flight, None)
            elif floor.wanted_alone[0] is flight and not floor.running:
                self._send(
                    {flight: batches.settlement(flight.batch, Action.ISOLATE, self._terms.lease)}
                )
                if not flight.batch.lost:
                    flight.ran = True
                    self._runner.start_alone(flight)

    def close(self) -> None:
        self._context.cancel(self._watchdog)
        for flight in list(self.flights.values()):
            self._forget(flight)

    def _outcome(self, flight: Flight) -> Settlement:
        batch, error = flight.batch, flight.error
        if flight.ran and error is None and not batch.lost:
            return batches.settlement(batch, Action.ACK_ALL)
        called_off = (self.stopping or batch.lost) and isinstance(error, asyncio.CancelledError)
        if error is None or called_off:
            # A handler that saw `lost` may have returned early, so only what it marked is done.
            delay = _BUSY_RETRY_US if flight.name in self._floor.running else 0
            if flight in self._alone and self._now() - flight.claimed > _ALONE_PATIENCE:
                delay = _ALONE_RETRY_US
            handed_back = batches.settlement(batch, Action.RELEASE, delay)
            return handed_back._replace(done=batches.finished(batch))
        reason = in_words(error)
        outcome = batches.failure(batch, reason)
        retry_in = outcome.delay / 1e6 if outcome.action is Action.FAIL else None
        self.figures["failures"] += 1
        self._context.emit(
            BatchFailed(batch.queue, batch.tenant, batch.key, batch.attempt, reason, retry_in),
            error,
        )
        return outcome

    def _send(self, outcomes: dict[Flight, Settlement]) -> None:
        """Lane by lane, so that one which fails holds up no other."""
        lanes: dict[int, list[Flight]] = {}
        for flight in outcomes:
            lanes.setdefault(batches.lane_of(flight.batch), []).append(flight)
        trouble = None
        for flights in lanes.values():
            expires = self._now() + self._terms.lease * 1000
            try:
                left = self._store.backlog.settle(self._terms.queue, [outcomes[f] for f in flights])
            except StoreError as error:
                trouble = error
                continue
            for flight, count in zip(flights, left, strict=True):
                if count is None:
                    self._lose(flight)
                elif outcomes[flight].action >= Action.TOUCH:
                    flight.expires = expires
                else:
                    self._settled(flight, outcomes[flight])
        if trouble:
            raise trouble

    def _settled(self, flight: Flight, outcome: Settlement) -> None:
        self._forget(flight)
        if outcome.action is Action.BURY:
            self._dead(flight.batch.tenant, flight.batch.key, text.unescape(outcome.error))
        else:
            self.figures["batches"] += outcome.action is Action.ACK_ALL
            self.figures["tasks"] += len(outcome.done)

    def _lose(self, flight: Flight) -> None:
        batch = flight.batch
        self._forget(flight)
        flight.call_off()
        self.figures["lost"] += 1
        self._context.emit(LeaseLost(batch.queue, batch.tenant, batch.key, batch.fence))

    def _forget(self, flight: Flight) -> None:
        del self.flights[flight.name]
        self._unsettled.pop(flight, None)
        if self._alone and flight in self._alone:
            self._alone.remove(flight)
            self._floor.wanted_alone.remove(flight)
            self._floor.notify()

    def _dead(self, tenant: str, key: str, error: str) -> None:
        self.figures["dead"] += 1
        self._context.emit(TaskDead(text.unescape(self._terms.queue), tenant, key, error))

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
