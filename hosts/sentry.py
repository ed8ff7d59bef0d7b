"""Handlers' failures in Sentry. It needs the `sentry` extra."""

import asyncio
import contextlib
from collections.abc import Generator

import sentry_sdk

from ..actors.client.backlog import batches
from ..messages import Refused, Work

__all__ = ["Sentry"]


class Sentry:
    """A middleware that reports each exception or timeout of a handler, in its own scope.

    The tags say whose work it was. No payload is sent, beyond the local variables that the SDK
    is set to send. `RetryAfter` and `Refused` are no failures.

    Example:
        ActorSystem(url, middleware=[Sentry()])
    """

    @contextlib.contextmanager
    def __call__(self, work: Work) -> Generator[None]:
        """Around one piece of `work`."""
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_tags(_tags(work))
            if work.batch:
                _report_timeout(batches.held(work.batch), scope)
            try:
                yield
            except BaseException as error:
                is_expected = isinstance(error, Refused | asyncio.CancelledError)
                if not is_expected and batches.put_off_by(error) is None:
                    scope.set_tags(_tags(work))  # by now it may be at a later task
                    sentry_sdk.capture_exception(error)
                raise


def _report_timeout(held: batches.Held, scope: sentry_sdk.Scope) -> None:
    """A timeout raises nothing in the handler, which may never return."""
    unreported = [TimeoutError("the handler has taken longer than its timeout")]

    def report() -> None:
        if held.timed_out and unreported:
            scope.capture_exception(unreported.pop())

    held.on_call_off += (report,)


def _tags(work: Work) -> dict[str, object]:
    if (batch := work.batch) is None:
        return {f"tickwright.{work.kind}": work.name}
    tags = {"queue": batch.queue, "tenant": batch.tenant, "key": batch.key, "kind": batch[0].kind}
    tags |= batches.log_fields(batch)
    return {f"tickwright.{name}": value for name, value in tags.items() if value}
