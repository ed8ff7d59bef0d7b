"""One run of a workflow, from the top of its function until it ends or lets go.

A plain function lets go by an exception from the call that has to wait. In an `async` one, that
call only parks its branch, and the function is cancelled once no other branch is busy.
"""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, cast

import attrs

from ....messages import GiveUp, InvalidValue, checks
from ....messages.locks import new_lock
from ....stores.contract.notes import Cause
from ...runtime.mail.events import in_words
from ...runtime.waiting.waits import Wait
from ..backlog.batches import Waits
from ..calls.line import Misfit, TaskLine
from ..workflows.journal import Journal, Kind, NewerEntry, Slot, Step, Way, entry

MOST_STEPS = 1_000_000
_SHORT = 256  # a name of that length needs no check
_QUIET = 0.05  # seconds with no busy branch, after which none is expected to come
_LOOK_EVERY = 0.002

in_step = contextvars.ContextVar[str | None]("tickwright step", default=None)


class Misuse(GiveUp, InvalidValue):
    """No retry would help."""


class LettingGo(asyncio.CancelledError):
    """No `except Exception` stops it."""


class _Pause(NamedTuple):
    cause: Cause
    until: int | None  # on the store's clock


@attrs.frozen
class _Either(Wait[Any]):
    plain: Callable[[], Any]
    awaited: Callable[[], Any]

    def block(self) -> Any:
        return self.plain()

    async def aio(self) -> Any:
        return await self.awaited()


async def _current_task() -> asyncio.Task[Any] | None:
    return asyncio.current_task()


BRANCH = _Either(threading.current_thread, _current_task)
_A_MOMENT = _Either(lambda: time.sleep(_LOOK_EVERY), lambda: asyncio.sleep(_LOOK_EVERY))


class Run:
    """`root` is the asyncio task of an `async` function."""

    def __init__(self, line: TaskLine, root: asyncio.Task[Any] | None) -> None:
        self.line = line
        self.journal = Journal()
        self.now = 0  # on the store's clock, as of the last call, if there has been one
        self._root = root
        self._lock = new_lock()
        self._last_read: int | None = None
        self._users: dict[tuple[Way, str], tuple[object, int]] = {}  # with counts
        self._calls = 0
        self._busy: set[object] = set()  # branches
        self._has_branches = False
        self._pauses: dict[object, _Pause] = {}
        self._raised: dict[int, tuple[BaseException, Slot, int]] = {}  # with `_calls` by then
        self._quiet: asyncio.TimerHandle | None = None
        self._is_letting_go = self._is_over = self._has_cancelled = False
        self._misfit: Misfit | None = None

    def begin(self, way: Way, name: str, branch: object) -> Slot:
        """For each call of the context. Its branch is busy until it is given to `rest`."""

        if type(name) is not str or len(name) > _SHORT:
            checks.name("name", name)
        if outer := in_step.get():
            raise Misuse(
                f"context.{way}({name!r}) is called within the step {outer!r}: call it from the "
                "task's function, "
                "or call the inner function directly"
            )
        if self._root and isinstance(branch, threading.Thread):
            raise Misuse(
                f"context.{way} would block an async task: write await context.{way}.aio(...)"
            )
        if self._is_letting_go or self._is_over:
            raise LettingGo
        with self._lock:
            user, count = self._users.get((way, name), (branch, 0))
            if user is not branch:
                raise Misuse(
                    f"context.{way}({name!r}) is used by two asyncio tasks or threads, whose order "
                    "may change: "
                    f'put the item into the name, as in f"{name}:{{item}}"'
                )
            if self._calls == MOST_STEPS:
                raise Misuse(
                    f"a task may have {MOST_STEPS:,} steps: enqueue a new task for the rest"
                )
            self._users[way, name], self._calls = (branch, count + 1), self._calls + 1
        self._has_branches |= branch is not self._root
        self._busy.add(branch)
        if self._quiet:
            self._quiet.cancel()
        return Slot(way, name, count)

    def rest(self, branch: object) -> None:
        self._busy.discard(branch)
        if self._pauses:
            self._let_go_if_quiet()

    async def stored(self, slot: Slot) -> Step | None:
        if self._last_read is None and self.line.has_run_before:
            await self.catch_up()
        return self.journal.steps.get(slot)

    async def catch_up(self) -> None:
        has_more = True
        while has_more:
            if (page := await self.line.read_journal(self._last_read or 0)) is None:
                self.let_go()
            with self._lock:
                for number, at, stored in page.entries:
                    if number > (self._last_read or 0):
                        self._read(at, stored)
                        self._last_read = number
            self.now, has_more = max(self.now, page.now), page.has_more
        self._last_read = self._last_read or 0

    async def write(self, stored: str, *, is_ordered: bool = False) -> None:
        """What `is_ordered` means depends on the entries before it, which others may have added."""
        if (at := await self.line.add_to_journal(stored)) is None:
            self.let_go()
        if is_ordered:
            return await self.catch_up()
        with self._lock:
            self._read(at, stored)
            self.now = max(self.now, at)

    async def write_result(self, slot: Slot, took: int, result: Any) -> None:
        stored = entry(Kind.DONE, slot, result=result, took=took or None)
        if (at := await self.line.add_to_journal(stored)) is None:
            self.let_go()
        with self._lock:
            self.journal.note_done(slot, at - took, at, result)
            self.now = max(self.now, at)

    async def check_may_go_on(self) -> None:
        """Before new work."""
        if self.line.is_lost():
            self.let_go()
        if self.line.is_stopping():
            await self.pause(Cause.TIME, self.now)

    async def pause(self, cause: Cause, until: int | None) -> NoReturn:
        """A later run goes on from here."""
        branch = await BRANCH
        self._pauses[branch] = _Pause(cause, until)
        if self._root and self._has_branches and not self._is_over:
            self._busy.discard(branch)
            self._let_go_if_quiet()
            try:
                await _Either(bool, asyncio.Event().wait)
            finally:
                if not self._is_letting_go:  # the function has cancelled this branch
                    del self._pauses[branch]
        self.let_go()

    def let_go(self) -> NoReturn:
        self._cancel_root()
        raise LettingGo

    def blaming(self, slot: Slot, error: Exception) -> Exception:
        """That error is a stored outcome, and so each run gets it again."""
        self._raised[id(error)] = error, slot, self._calls
        return error

    async def end(self, error: BaseException | None) -> None:
        """After the function has returned or raised. Raises what is to take the place of that."""
        self._is_over = True
        if self._quiet:
            self._quiet.cancel()
        is_called_off = self.line.is_called_off()
        for branch in [*self._pauses, *(self._busy if is_called_off else ())]:
            if isinstance(branch, asyncio.Task) and branch is not self._root:
                branch.cancel()
        if self._root and self._has_cancelled:
            with contextlib.suppress(asyncio.CancelledError):  # it may not have arrived yet
                await _Either(bool, lambda: asyncio.sleep(0))
            self._root.uncancel()
        while self._busy and not self.line.is_called_off():
            await _A_MOMENT
        if self._misfit:
            raise self._misfit
        if self._is_letting_go:
            raise self._waits() from None
        if error is not None:
            await self._note_escape(error)

    def _read(self, at: int, stored: str) -> None:
        try:
            self.journal.read(at, stored)
        except NewerEntry as error:
            self._misfit = Misfit(str(error))
            self.let_go()
        except InvalidValue as error:
            raise Misuse(str(error)) from None

    def _let_go_if_quiet(self) -> None:
        if self._root and self._pauses and not (self._busy or self._is_letting_go or self._is_over):
            if self._quiet:
                self._quiet.cancel()
            self._quiet = self._root.get_loop().call_later(_QUIET, self._cancel_if_paused)

    def _cancel_if_paused(self) -> None:
        if self._pauses:
            self._cancel_root()

    def _cancel_root(self) -> None:
        was_told, self._is_letting_go = self._is_letting_go or self._is_over, True
        if self._root and not was_told and asyncio.current_task() is not self._root:
            self._has_cancelled = self._root.cancel()

    def _waits(self) -> Waits:
        pauses = list(self._pauses.values()) or [_Pause(Cause.TIME, self.now)]
        until = min((pause.until for pause in pauses if pause.until is not None), default=None)
        seconds = checks.MAX_SECONDS if until is None else max(until - self.now, 0) / 1e6
        causes = tuple(cause for cause in Cause if cause in {pause.cause for pause in pauses})
        return Waits(min(seconds, checks.MAX_SECONDS), causes)

    async def _note_escape(self, error: BaseException) -> None:
        for each, is_itself in _within(error):
            if found := self._raised.get(id(each)):
                _, slot, calls = found
                stored = entry(Kind.ESCAPED, slot, is_followed=self._calls > calls)
                if await self.line.add_to_journal(stored) is None:
                    raise self._waits() from None
                if is_itself:  # another attempt would only meet it again
                    raise GiveUp(in_words(each)) from error
                return


def _within(error: BaseException) -> Iterator[tuple[BaseException, bool]]:
    """Each with whether it has been raised itself or in a group, rather than caused another."""
    seen, left = set[int](), [(error, True)]
    while left:
        each, is_itself = left.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each, is_itself
            left += ((cause, False) for cause in (each.__context__, each.__cause__) if cause)
            if isinstance(each, BaseExceptionGroup):
                group = cast("BaseExceptionGroup[BaseException]", each)
                left += ((member, is_itself) for member in reversed(group.exceptions))
