"""The sweeps, on a thread of their own."""

import contextlib
import errno
import inspect
import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextvars import Context as Variables

from ...messages import (
    CaptureFailed,
    CaptureOff,
    DestinationUnavailable,
    SourceFailed,
    StoreError,
    SweepReport,
    Work,
)
from ...stores.files.source import CaptureSource, Item
from ..actor import Context
from ..client.capture.records import Attempts
from ..client.connection.record_spaces import LEASE
from ..runtime.execution.coroutines import Running
from ..runtime.execution.results import work_left_in
from ..runtime.execution.serial import SerialJob
from ..runtime.idle import activity_of, in_background
from ..runtime.mail.events import cause_of
from ..runtime.time.clock import nanoseconds
from ..runtime.time.ticker import Alarm
from ..runtime.waiting.waits import Answered, Reply
from .ledger import Ledger

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_SQLITE_DOWN = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)
_POSTGRES_DOWN = ("08", "53", "57P")  # no connection, out of resources, shutting down
_GRACE = 0.5  # seconds that a shutdown waits for a running import


def is_destinations(error: BaseException | None) -> bool:
    """Whether a failure is one that any item would have met."""
    for _ in range(10):
        if error is None:
            break
        if (
            isinstance(error, DestinationUnavailable | StoreError | ConnectionError)
            or (isinstance(error, OSError) and error.errno in _FULL)
            or getattr(error, "sqlite_errorcode", 0) & 0xFF in _SQLITE_DOWN
            or _is_postgres_down(error)
        ):
            return True
        error = error.__cause__
    return False


def _is_postgres_down(error: BaseException) -> bool:
    """By name, as the host's driver is not ours to import. A failure to connect has no state."""
    ours = any(
        kind.__module__.startswith("psycopg") and kind.__name__ == "OperationalError"
        for kind in type(error).__mro__
    )
    return ours and (getattr(error, "sqlstate", None) or "08").startswith(_POSTGRES_DOWN)


def _text(error: BaseException) -> str:
    return cause_of(error)[:2000]


class Sweeps:
    def __init__(
        self,
        context: Context,
        sources: Sequence[CaptureSource],
        is_quiet: Callable[[], object],
        batch: int,
        attempts: int,
        *,
        watches_requests: bool,
    ) -> None:
        self.figures = Counter(sweeps=0, captured=0, failed=0)
        self.ledgers = [Ledger(context.link, source) for source in sources]
        self._context = context
        self._is_quiet = is_quiet
        self._batch = batch
        self._attempts = attempts
        self._watches_requests = watches_requests
        self._askers: deque[Reply | None] = deque()
        self._destination_error: str | None = None
        self._said: dict[str, str] = {}
        self._importing: tuple[Ledger, Item, Attempts] | None = None
        self._coroutine: Running | None = None
        self._renewal: Alarm | None = None
        self._asker: Reply | None = None
        self._closing = False
        self._pool = context.pool(1)
        self.job = SerialJob("a sweep", self._pool.submit, self._step, context.clock.monotonic_ns)
        self._poke = self.job.poke

    def ask(self, reply: Reply | None) -> None:
        if reply or not self._askers:
            self._askers.append(reply)
        self._poke()

    def close(self) -> None:
        """A plain import that doesn't end in a moment is abandoned, and spends no attempt."""
        self._closing = True
        if self._coroutine:
            self._coroutine.cancel()
        self.ask(rested := Reply())
        if not Answered(rested, min(_GRACE, self._context.time_left or 0)).block():
            self._pool.patient = False
            self._context.cancel(self._renewal)
            if importing := self._importing:
                self._context.abandon(f"the import of {importing[1].id}")
                with contextlib.suppress(StoreError):  # then the attempt stays spent
                    importing[0].note(*importing[1:])
            for asker in (self._asker, *self._askers):
                if asker:
                    asker.answer(SweepReport(skipped="the sweeper is stopping"))

    def error_of(self, ledger: Ledger) -> str | None:
        """Why its source can't be listed, or its items can't be stored."""
        blocked = self._destination_error if ledger.ready else None
        return self._said.get(ledger.source.identity) or blocked

    def _step(self) -> None:
        while self._askers:
            self._asker = reply = self._askers.popleft()
            try:
                report = self._sweep()
                self._context.problem("quiet", None)
            except BaseException as error:  # from the host's `quiet`
                self._report("quiet", _text(error), error)
                report = SweepReport(skipped="the test for quiet failed", errors=(_text(error),))
            if reply:
                reply.answer(report)

    def _sweep(self) -> SweepReport:
        context = self._context
        idle = context.system.idle
        activity = activity_of(idle)
        if self._closing or not self._is_quiet():
            return SweepReport(
                skipped="the sweeper is stopping" if self._closing else "the host is not quiet"
            )
        counts, errors = Counter[str](), list[str]()
        with in_background(idle), contextlib.ExitStack() as held:
            self.figures["sweeps"] += 1
            ledgers = [ledger for ledger in self.ledgers if self._open(ledger, held, errors)]
            self._renew_later()
            held.callback(lambda: context.cancel(self._renewal))
            while counts["captured"] < self._batch and not counts["failed"]:
                if self._closing or (self._watches_requests and activity_of(idle) != activity):
                    break
                ready = [ledger for ledger in ledgers if ledger.ready]
                if not ready or (counts["captured"] and not self._is_quiet()):
                    break
                try:
                    self._take(min(ready, key=lambda ledger: ledger.ready[-1]), counts, errors)
                    context.problem("store", None)
                except StoreError as error:
                    errors.append(str(error))
                    context.problem("store", str(error))
                    break
        self.figures.update(captured=counts["captured"], failed=counts["failed"])
        taken = None if ledgers or errors else "another process is sweeping"
        waiting = sum(len(ledger.ready) for ledger in ledgers)
        return SweepReport(**counts, waiting=waiting, skipped=taken, errors=tuple(errors))

    def _open(self, ledger: Ledger, held: contextlib.ExitStack, errors: list[str]) -> bool:
        context, name = self._context, ledger.source.identity
        try:
            held.callback(ledger.space.release)
            if not ledger.space.hold():
                return False
            context.problem("store", None)
            pending = ledger.refresh(context.clock.time_ns() / 1e9)
        except Exception as error:
            errors.append(f"{name}: {_text(error)}")
            self._report(name, _text(error), error)
            return False
        if pending:
            errors += pending.problems
            self._report(name, "; ".join(pending.problems[:5]))
            if pending.absent and self._said.get(f"{name} absent") != pending.absent:
                self._said[f"{name} absent"] = pending.absent
                context.emit(CaptureOff(context.name, pending.absent))
        return True

    def _report(self, topic: str, problem: str, error: BaseException | None = None) -> None:
        if problem and self._said.get(topic) != problem:
            self._context.emit(SourceFailed(topic, problem), error)
        self._said[topic] = problem
        self._context.problem(topic, problem or None)

    def _note_destination(self, error: str | None) -> None:
        self._destination_error = error
        self._context.problem("destination", error)

    def _take(self, ledger: Ledger, counts: Counter[str], errors: list[str]) -> None:
        item = ledger.ready[-1]
        before = ledger.attempts(item)
        if before.spent >= self._attempts:  # its last attempt killed the process
            ledger.note(item, before._replace(quarantined=True))
            ledger.ready.pop()
            counts["quarantined"] += 1
            self._context.emit(CaptureFailed(item.id, before.error, quarantined=True))
            return
        ledger.note(item, Attempts(item.version, before.spent + 1))
        self._importing = (ledger, item, before)
        try:
            captured = Variables().run(self._import, ledger.source, item)
        except BaseException as error:
            self._importing, blameless = None, self._closing or is_destinations(error)
            last = not blameless and before.spent + 1 >= self._attempts
            counts.update(failed=1, quarantined=last)
            errors.append(f"{item.id}: {_text(error)}")
            self._context.emit(CaptureFailed(item.id, _text(error), last), error)
            self._note_destination(_text(error) if blameless else None)
            after = Attempts(item.version, before.spent + 1, _text(error), last)
            self._settle(ledger, item, before, None if blameless else after)
            if last:
                ledger.ready.pop()
            return
        self._importing = None
        self._note_destination(None)
        if captured:
            try:
                ledger.swept(item)
            except StoreError:
                ledger.owed[item] = before
                raise
            counts["captured"] += 1
        else:
            self._settle(ledger, item, before, None)
        ledger.ready.pop()

    def _settle(self, ledger: Ledger, item: Item, before: Attempts, after: Attempts | None) -> None:
        try:
            ledger.note(item, after or before)
        except StoreError:
            ledger.owed[item] = after or before
            raise

    def _import(self, source: CaptureSource, item: Item) -> bool:
        middleware, work = self._context.middleware, Work("capture", item.id)
        if middleware is None:
            taken = self._finish(item, source.capture(item))
        elif getattr(source, "_is_async", inspect.iscoroutinefunction(source.capture)):
            rest = source.capture(item)
            taken = self._finish(item, rest and middleware.awaiting(work, lambda: rest))
        else:
            outcome = middleware.run(work, lambda: self._finish(item, source.capture(item)))
            taken = outcome is not False  # it is None if the middleware swallows an error
        if taken:
            source.mark(item)
        return taken

    def _finish(self, item: Item, result: object) -> bool:
        if rest := work_left_in(result, futures=True):
            running = self._coroutine = self._context.run_async(f"the import of {item.id}", rest)
            if self._closing:
                running.cancel()
            running.wait()
        return result is not False

    def _renew_later(self) -> None:
        def renew() -> None:
            for ledger in self.ledgers:
                if ledger.space.held:
                    context.link.calls.background(ledger.space.renew)
            if any(ledger.space.held for ledger in self.ledgers) and not self._closing:
                self._renew_later()

        context = self._context
        self._renewal = context.call_at(
            context.clock.monotonic_ns() + nanoseconds(LEASE / 3), renew
        )
