"""What a letter asks of its spot, as something to call."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

from ....messages import InvalidValue, RemoteCall, TaskFailed, TaskFinished
from ...client.calls.results import ResultType
from ...client.connection.messenger import Envelope, Kind
from ...client.tasks.definitions import is_task
from ...client.workflows.replies import Outcome
from ...runtime.mail.remote_calls import Unfit, bound_to
from .spot import DurableSpot


def handler_for(spot: DurableSpot, asked: Envelope) -> tuple[object, Callable[[], Any] | None]:
    """Its message, and None to call if it is a repeat. Call this in the letter's turn.

    Raises `Unfit` if newer code may be able to handle it, and otherwise `InvalidValue`.
    """
    target, context = spot.cell.spot, spot.cell.host.context
    if asked.kind is Kind.OUTCOME:
        finished = _task_finished(spot, Outcome.load(asked.content))
        return finished, finished and _to_on_message(spot, finished)
    if asked.kind is not Kind.MESSAGE:
        raise InvalidValue("it is damaged, or of a newer kind")
    if spot.tenant and asked.tenant not in ("", spot.tenant):
        raise InvalidValue(f"it is from tenant {asked.tenant!r}, and this spot has another")
    message = context.link.messenger.unpack(asked.content)
    if type(message) is not RemoteCall:
        return message, _to_on_message(spot, message)
    call = cast("RemoteCall[Any]", message)
    try:
        return call, bound_to(target, call)
    except Unfit as error:
        if call.owner in ("", *(getattr(base, "spot_type", "") for base in type(target).__mro__)):
            raise
        raise InvalidValue(f"it is for a spot of the type {call.owner!r}: {error}") from None


def _to_on_message(spot: DurableSpot, message: object) -> Callable[[], Any]:
    return functools.partial(spot.cell.spot.on_message, message)


def _task_finished(spot: DurableSpot, outcome: Outcome) -> TaskFinished | None:
    if (name := spot.outgoing.awaited.pop(outcome.task, None) if spot.outgoing else None) is None:
        return None
    if outcome.error is not None:
        return TaskFinished(name, None, TaskFailed(outcome.error, None))
    known = spot.cell.host.context.system._results  # pyright: ignore[reportPrivateUsage]
    result_type = _result_type(outcome.function, known, type(spot.cell.spot).__module__)
    try:
        return TaskFinished(name, result_type.decode(outcome.result))
    except InvalidValue as error:
        return TaskFinished(name, None, error)


def _result_type(function: str, known: Mapping[str, ResultType], spots_module: str) -> ResultType:
    """A node that has neither enqueued nor run the task looks among the modules that it has."""
    if function in known:
        return known[function]
    for module in (spots_module, function.rpartition(".")[0]):
        for member in filter(is_task, [*getattr(sys.modules.get(module), "__dict__", {}).values()]):
            if function in (member.name, *member._options.aliases):  # pyright: ignore[reportPrivateUsage]
                return member._signature.result  # pyright: ignore[reportPrivateUsage]
    return ResultType(None)
