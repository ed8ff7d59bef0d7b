"""Runs one function task, which a worker has as a batch of one."""

# pyright: reportPrivateUsage=false

import inspect
from collections.abc import Awaitable
from typing import Any, Protocol

from ...messages import Batch, GiveUp, InvalidType, InvalidValue
from ..client.backlog import batches
from ..client.calls.line import TaskFacts
from ..client.calls.options import TaskOptions
from ..client.tasks.context import TaskContext
from ..client.tasks.definitions import AnyTaskFunction
from ..client.values.addresses import Address
from ..runtime.execution.results import must_await
from .batch_line import BatchLine
from .calling import awaited, call_with, encoded_result
from .children import Children
from .pipes import Request


class Runnable(Protocol):
    """What a stored name leads to."""

    @property
    def options(self) -> TaskOptions: ...
    @property
    def is_async(self) -> bool: ...
    @property
    def is_brief(self) -> bool:
        """Whether a run may well leave nothing to store but that it is done."""
        ...

    def run(self, batch: Batch, children: Children) -> Awaitable[None] | None:
        """It may raise `Misfit`, before it has done anything."""


class FunctionRunner:
    def __init__(self, function: AnyTaskFunction) -> None:
        self.options = options = function._options
        self.is_async = inspect.iscoroutinefunction(function._function) and not options.process
        self._function = function._function
        self._signature = function._signature
        is_plain = self._signature.result.hint is Any and not self._signature.takes_context
        self.is_brief = is_plain and not options.process

    def run(self, batch: Batch, children: Children) -> Awaitable[None] | None:
        signature, payload, context = self._signature, batch.tasks[0].payload, None
        args, kwargs = signature.decode(payload)
        if self.options.process:
            request = Request.to_call(self._function, self.options.name, payload, facts_of(batch))
            return note_result(batch, children.run(batch, request))
        if signature.takes_context:
            context = TaskContext(facts_of(batch), BatchLine(children.context, batch), self.options)
            returned = call_with(context, self._function, (args, kwargs))
        else:
            returned = self._function(*args, **kwargs)
        if returned is None:
            return None
        if must_await(returned, futures=True):  # also as from a decorator around an async def
            return self._finish_later(batch, context, returned)
        return note_result(batch, encoded_result(signature.result, returned))

    async def _finish_later(self, batch: Batch, context: TaskContext | None, rest: Any) -> None:
        note_result(batch, encoded_result(self._signature.result, await awaited(context, rest)))


def note_result(batch: Batch, result: Any) -> None:
    """It is stored as the task is acknowledged."""
    if result is not None:
        held = batches.held(batch)
        try:
            held.note_result(0, result)
        except (InvalidValue, InvalidType) as error:
            raise GiveUp(f"{batch[0].kind}: its result can't be stored: {error}") from None
        held.marks += 1


def facts_of(batch: Batch) -> TaskFacts:
    held, task = batches.held(batch), batch.tasks[0]
    terms = held.options.terms
    address = Address.of(held.options.queue, held.key, held.ids[0], terms and terms.given_id)
    key = None if terms and terms.is_keyless else batch.key
    return TaskFacts(str(address), batch.attempt, key, batch.tenant, task.headers, task.progress)
