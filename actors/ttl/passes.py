"""The expirer's passes, on a thread of their own: shapes and sources are the host's code."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ...messages import (
    ActorStopped,
    InvalidValue,
    RowsExpired,
    RowsUnreadable,
    ShapeFailed,
    StoreError,
    TickwrightError,
    checks,
)
from ...stores.tables.rows import same_table
from ...stores.tables.shape import RowSource, Shape
from ..actor import Context
from ..client.connection.record_spaces import machine_of
from ..runtime.execution.serial import SerialJob
from ..runtime.mail.events import cause_of
from ..runtime.time.clock import nanoseconds
from ..runtime.time.ticker import Alarm
from ..runtime.waiting.waits import Reply
from .holdouts import Holdouts
from .pace import Pace
from .shapes import ShapeWork, combined, dry_report_of, space_of
from .sizing import FEWEST

_LIST = "the list of shapes"


def checked_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    listed = [checks.instance("each of shapes", shape, Shape) for shape in shapes]
    for name, count in Counter(shape.name for shape in listed).items():
        if count > 1:
            raise InvalidValue(f"two shapes are named {name!r}")
    return listed


@attrs.define
class Run:
    """A `Tick`, which is one pass; or with `to_the_end` an `ExpireAll`, which is many."""

    reply: Reply | None
    to_the_end: bool = False
    dry: bool = False
    paced: bool = False  # it passes over the shapes that are not due
    only: set[str] | None = None  # the shapes that have more
    cursors: dict[str, Any] = attrs.Factory(dict[str, Any])  # of a dry run
    total: RowsExpired | None = None


class Passes:
    def __init__(
        self,
        context: Context,
        shapes: Callable[[], Iterable[Shape]],
        batch: int | None,
        rate: int | None,
    ) -> None:
        self.figures = Counter(
            passes=0, rows_examined=0, rows_expired=0, rows_unreadable=0, errors=0
        )
        self.unfinished: set[str] = set()
        self.by_shape: dict[str, dict[str, Any]] = {}  # replaced whole, as any thread reads it
        self._context = context
        self._shapes = shapes
        self._batch = batch or (FEWEST if rate else None)  # a rate is kept in small steps
        self._rate = rate
        self._asked: deque[Run] = deque()
        self._next: Run | None = None  # to go on with
        self._not_before = 0
        self._alarm: Alarm | None = None
        self._work: dict[str, ShapeWork] = {}  # by space
        self._open: list[RowSource] = []
        self._errors: dict[str, str] = {}
        self._warned: set[str] = set()
        self._with_holdouts: set[str] = set()
        self._pruned = False
        self._closing: Reply | None = None
        self.job = SerialJob(
            "a pass", context.pool(1).submit, self._step, context.clock.monotonic_ns
        )
        self._poke = self.job.poke
        self._pace = Pace(context, lambda: self.ask(Run(None, paced=True)))

    def ask(self, run: Run) -> None:
        if run.dry:
            self._pace.call_off()
        if run.reply or run.to_the_end or not self._asked:  # ticks don't pile up
            self._asked.append(run)
        self._poke()

    def close(self) -> Reply:
        self._closing = closing = Reply()
        self._pace.call_off()
        self._poke()
        return closing

    def _step(self) -> None:
        context = self._context
        context.cancel(self._alarm)
        if self._closing:
            for run in (self._next, *self._asked):
                if run and run.reply:
                    run.reply.fail(ActorStopped(f"{context.name!r} stopped before it had finished"))
            self._rest()
            self._closing.answer()
            return
        run = self._next
        if self._asked and not (run and run.to_the_end):
            # A periodic tick brings in the other shapes, at the pace that the rate allows.
            if not self._asked[0].reply and not self._asked[0].to_the_end:
                self._next = run = self._asked.popleft()
            else:
                run, self._not_before = self._asked.popleft(), 0
        elif run and context.paused and not run.to_the_end:
            run = None
        if run is None:
            return self._rest()
        if context.clock.monotonic_ns() >= self._not_before:
            self._take(run)
        if self._next is None:
            self._rest()
        if self._next and not (self._next.to_the_end and not self._rate) and not self._asked_next():
            self._alarm = context.call_at(self._not_before, self._poke)
        elif self._next or self._asked:
            self._poke()

    def _asked_next(self) -> bool:
        return bool(self._asked) and not (self._next and self._next.to_the_end)

    def _take(self, run: Run) -> None:
        context = self._context
        began, report = context.clock.monotonic_ns(), self._pass(run)
        if run.paced and not (report.shapes_scanned or report.shapes_skipped or report.errors):
            self._next = None
            return
        context.emit(report)
        self._not_before = began + nanoseconds(
            report.rows_examined / self._rate if self._rate else 0
        )
        self.unfinished = set(run.only or ())
        if not run.dry:
            counts = {
                name: getattr(report, name) for name in self.figures if name.startswith("rows")
            }
            self.figures.update(counts, passes=1, errors=len(report.errors))
        if run.total:  # a shape counts once, however many passes it takes
            report = attrs.evolve(
                combined(run.total, report),
                shapes_scanned=run.total.shapes_scanned,
                more=report.more,
            )
        run.total = report
        if run.to_the_end and report.more:
            self._next = run
            return
        self._next = Run(None, only=run.only) if report.more and not context.paused else None
        if self._next is None:
            self._rest()
        if run.reply:
            run.reply.answer(report)

    def _pass(self, run: Run) -> RowsExpired:
        report, more = RowsExpired(dry_run=run.dry), set[str]()
        try:
            shapes = checked_shapes(self._shapes())
            self._failing(_LIST, None)
        except BaseException as error:
            return attrs.evolve(report, errors={_LIST: self._failing(_LIST, error)})
        shapes = list(map(self._with_open_source, shapes))
        self._close_sources(but=[shape.source for shape in shapes])
        if not run.dry:
            self._prune(shapes)
            self.by_shape = {shape.name: self._figures_of(shape) for shape in shapes}
        for shape in shapes:
            if self._closing or (run.only is not None and shape.name not in run.only):
                continue
            try:
                one = self._one(shape, run)
                self._failing(shape.name, None)
            except BaseException as error:
                one = RowsExpired(
                    shapes_skipped=1, errors={shape.name: self._failing(shape.name, error)}
                )
            if not run.dry:
                self._count(shape.name, one)
            more |= {shape.name} if one.more else set()
            report = combined(report, one)
        run.only = more
        return report

    def _figures_of(self, shape: Shape) -> dict[str, Any]:
        so_far = self.by_shape.get(shape.name, {"rows_expired": 0, "error": None, "kept": None})
        return so_far | {"ttl": shape.ttl}

    def _count(self, name: str, report: RowsExpired) -> None:
        figures = self.by_shape[name]
        figures["rows_expired"] += report.rows_expired

    def _with_open_source(self, shape: Shape) -> Shape:
        """A function may build its tables anew each time, and they would forget to pause."""
        same = (source for source in self._open if same_table(source, shape.source))
        source = next(same, shape.source)
        return shape if source is shape.source else attrs.evolve(shape, source=source)

    def _one(self, shape: Shape, run: Run) -> RowsExpired:
        context, link = self._context, self._context.link
        cutoff = context.clock.time_ns() // 1000 - round(shape.ttl * 1e6)
        if run.dry:
            scan = shape.source.scan(
                shape, cutoff, run.cursors.get(shape.name), self._batch or FEWEST
            )
            run.cursors[shape.name] = scan.end
            report, cause = dry_report_of(shape, cutoff, scan), scan.cause
        else:
            name = space_of(link, shape)
            work = self._work.get(name) or ShapeWork(link, name, context.name)
            self._work[name] = work
            if not work.space.hold():
                self._holding_out(shape.name, Holdouts())  # the node that works on it tells
                return RowsExpired(shapes_skipped=1)
            # One that has failed is tried again, or to pass it over would count as its recovery.
            if run.paced and shape.name not in self._errors and not self._pace.is_due(work):
                if not work.walked_last:
                    self._holding_out(shape.name, Holdouts())
                work.space.release()
                return RowsExpired()
            anew = run.to_the_end and run.only is None
            report = work.batch(shape, cutoff, self._batch, anew=anew)
            cause = work.holdouts.unreadable
            self._holding_out(shape.name, work.holdouts)
            if not report.more:
                work.space.release()
        if report.rows_unreadable and shape.name not in self._warned:
            self._warned.add(shape.name)
            context.emit(RowsUnreadable(shape.name, cause))
        return report

    def _holding_out(self, name: str, holdouts: Holdouts) -> None:
        most, cause = holdouts.reasons.most_common(3), holdouts.unreadable
        told = "; ".join(f"{count:,} by {reason[:300]}" for reason, count in most)
        problem = f"{name}: expired rows are kept: {told}" if most else None
        self._context.problem(f"rows of {name}", problem)
        unreadable = f"{name}: rows whose time can't be read are kept: {cause}" if cause else None
        self._context.problem(f"times of {name}", unreadable)
        if name in self.by_shape:
            self.by_shape[name]["kept"] = "; ".join(filter(None, (problem, unreadable))) or None
        self._with_holdouts.add(name) if most or cause else self._with_holdouts.discard(name)

    def _prune(self, shapes: list[Shape]) -> None:
        """Forget the records of shapes that have gone: since the last pass, or the last start."""
        context, link = self._context, self._context.link
        for name in {*self._errors, *self._with_holdouts} - {shape.name for shape in shapes}:
            self._failing(name, None)
            self._holding_out(name, Holdouts())
        with contextlib.suppress(StoreError):  # the shapes meet it too, and it is tried again
            for machine in () if self._pruned else {"", machine_of(link)}:
                for name in link.store.records.spaces(f"ttl:{machine}:"):
                    self._work.setdefault(name, ShapeWork(link, name, context.name))
            self._pruned = True
            for name in self._work.keys() - {space_of(link, shape) for shape in shapes}:
                work = self._work[name]
                if work.space.hold() and work.is_ours():
                    work.forget("cursor", "walked")
                self._work.pop(name).space.release()

    def _failing(self, name: str, error: BaseException | None) -> str:
        text = None
        if error is None:
            self._errors.pop(name, None)
        else:
            ours = isinstance(error, TickwrightError)
            text = cause_of(error)
            if self._errors.get(name) != text:
                self._context.emit(ShapeFailed(name, text), None if ours else error)
            self._errors[name] = text
        if name in self.by_shape:
            self.by_shape[name]["error"] = text
        self._context.problem(name, text and f"{name}: {text}")
        return text or ""

    def _close_sources(self, but: list[RowSource]) -> None:
        closing, self._open = [s for s in self._open if not any(s is kept for kept in but)], but
        for source in closing:
            try:
                source.close()
            except Exception as error:
                self._context.emit(ShapeFailed(source.identity, str(error)), error)

    def _rest(self) -> None:
        self._next = None
        self._close_sources(but=[])
        for work in self._work.values():
            work.space.release()
