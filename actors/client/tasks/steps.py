"""`context.step`, `sleep` and `receive`."""

import asyncio
import contextvars
import functools
import inspect
import traceback
import zlib
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import attrs

from ....messages import InvalidType, InvalidValue, StepFailed, checks
from ....messages.instants import to_us
from ....stores.contract import text
from ....stores.contract.notes import Cause
from ...runtime.mail.events import describe
from ...runtime.waiting.waits import Blocking, Wait
from ..backlog import batches
from ..calls.options import TaskOptions
from ..calls.results import ResultType, result_type_of
from ..connection.outage import backoff
from ..values.arguments import micros
from ..workflows.journal import Kind, Slot, Step, entry
from .run import Misuse, Run, in_step


class Rules(NamedTuple):
    """Of the task."""

    id: str
    options: TaskOptions


@attrs.define
class _Calling(Wait[Any]):
    """In an `async` task, a plain function gets a thread."""

    function: "functools.partial[Any]"

    def block(self) -> Any:
        returned = self.function()
        return asyncio.run(_awaited(returned)) if inspect.isawaitable(returned) else returned

    async def aio(self) -> Any:
        if inspect.iscoroutinefunction(inspect.unwrap(self.function.func)):
            return await _awaited(self.function())
        variables = contextvars.copy_context()
        return await _awaited(await Blocking(lambda: variables.run(self.function)).aio())


async def _awaited(returned: Any) -> Any:
    while inspect.isawaitable(returned):
        returned = await returned
    return returned


async def run_step(
    run: Run, slot: Slot, rules: Rules, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    try:
        checks.function("function", function)
        result_type, cause = result_type_of(function), None
    except InvalidType as error:
        raise Misuse(f"step {slot.name!r}: {error}") from None
    while (step := await run.stored(slot)) is None or step.ended_at is None:
        if step and step.due_at and step.due_at > run.now:
            await run.pause(Cause.BACKOFF, step.due_at)
        await run.check_may_go_on()
        calling = _Calling(functools.partial(function, *args, **kwargs))
        cause = await _attempt(run, rules, slot, calling, result_type)
    if step.error is not None:
        raise run.blaming(slot, StepFailed(slot.name, step.error, step.error_type)) from cause
    try:
        return result_type.decode(step.result)
    except InvalidValue as error:
        raise Misuse(f"step {slot.name!r}: {error}. Give the step another name") from None


async def sleep(run: Run, slot: Slot, how_long: checks.Duration | datetime) -> None:
    step = await run.stored(slot)
    if step is None:
        if isinstance(how_long, datetime):
            await run.catch_up()
            span = max(to_us(checks.instant("until", how_long)) - run.now, 0)
        else:
            span = micros("duration", how_long, zero=True)
        step = await _begin(run, slot, span)
    if step.ended_at is None:
        if (step.due_at or 0) > run.now:
            await run.pause(Cause.TIME, step.due_at)
        await run.write(entry(Kind.DONE, slot))


async def receive(run: Run, slot: Slot, timeout: checks.Duration | None) -> Any:
    span = None if timeout is None else micros("timeout", timeout, zero=True)
    step = await run.stored(slot) or await _begin(run, slot, span)
    is_fresh = False
    while step.ended_at is None:
        if signal := run.journal.next_signal(slot):
            await run.write(entry(Kind.DONE, slot, signal=signal))
        elif not is_fresh:
            await run.catch_up()
            is_fresh = True
        elif step.due_at is not None and step.due_at <= run.now:
            await run.write(entry(Kind.TIMED_OUT, slot), is_ordered=True)
        else:
            await run.pause(Cause.SIGNAL, step.due_at)
    if step.error is not None:
        raise run.blaming(slot, TimeoutError(f"no signal {slot.name!r} came in time"))
    return step.result


async def _begin(run: Run, slot: Slot, span: int | None) -> Step:
    await run.write(entry(Kind.BEGAN, slot, span=span))
    return run.journal.steps[slot]


async def _attempt(
    run: Run, rules: Rules, slot: Slot, calling: _Calling, result_type: ResultType
) -> Exception | None:
    """Runs the step once, and stores how that went. Returns its error."""
    began, is_last = run.line.monotonic_ns(), True

    def took() -> int:
        """The store has the time of its end, and from that the time of its start."""
        return (run.line.monotonic_ns() - began) // 1000

    try:
        token = in_step.set(slot.name)
        try:
            with run.line.around_step(slot.name):
                returned = await calling
        except Exception as error:
            is_retried = batches.is_retried(error, rules.options.retry_on)
            is_last = batches.gives_up(error) or not is_retried
            raise
        finally:
            in_step.reset(token)
        if (result := result_type.encode(returned)) is not None:
            result = text.load(text.dump_named("its result", result))
    except Misuse:
        raise
    except Exception as error:
        if (seconds := batches.put_off_by(error)) is not None:
            await run.catch_up()
            await run.pause(Cause.TIME, run.now + round(seconds * 1e6))
        await run.write(_failure(run, rules, slot, error, took(), is_last=is_last))
        return error
    await run.write_result(slot, took(), result)
    return None


def _failure(
    run: Run, rules: Rules, slot: Slot, error: Exception, took: int, *, is_last: bool
) -> str:
    attempt = 1 + (step.attempts if (step := run.journal.steps.get(slot)) else 0)
    retry_in = None
    if not is_last and attempt < rules.options.attempts:
        first = checks.seconds("backoff", rules.options.backoff, zero=True)
        chance = zlib.crc32(ascii((rules.id, slot, attempt)).encode()) / 2**32
        retry_in = round(backoff(first, max(first, batches.MAX_BACKOFF), attempt - 1, chance) * 1e6)
    error_type, words = describe(error)
    return entry(
        Kind.FAILED,
        slot,
        attempt=attempt,
        error=f"{error_type}: {words}"[: batches.MAX_ERROR],
        error_type=error_type,
        traceback="".join(traceback.format_exception(error))[-batches.MAX_TRACEBACK :],
        retry_in=retry_in,
        took=took or None,
    )
