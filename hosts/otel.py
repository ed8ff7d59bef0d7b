"""OpenTelemetry traces that follow work through the store. It needs the `otel` extra."""

import contextlib
from collections.abc import Generator, Mapping
from typing import NamedTuple

from opentelemetry import context, propagate, trace
from opentelemetry.util.types import AttributeValue

from ..actors.client.backlog import batches
from ..messages import Batch, RetryAfter, Work

__all__ = ["Tracing"]

_MOST_BAGGAGE = 4096  # characters: half of what a task's headers may have


class _Plan(NamedTuple):
    """A span that is to be started."""

    name: str
    kind: trace.SpanKind
    attributes: Mapping[str, AttributeValue]
    origins: list[Mapping[str, str]]  # the headers of what it handles


class Tracing:
    """A middleware that puts the current trace into headers, and a span around each handler.

    Batches and captures get a span, and so does a spot's message that was sent in a trace. The span
    links to each span that published its work. If that is just one, it is also its parent.

    Args:
        tracer_provider: By default OpenTelemetry's global one. The propagator is the global one.

    Example:
        ActorSystem(url, middleware=[Tracing()])
    """

    def __init__(self, *, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("tickwright", tracer_provider=tracer_provider)

    def headers(self) -> dict[str, str]:
        """The current trace. Baggage of over 4,096 characters is left out."""
        headers: dict[str, str] = {}
        propagate.inject(headers)
        if len(headers.get("baggage", "")) > _MOST_BAGGAGE:
            del headers["baggage"]
        return headers

    @contextlib.contextmanager
    def __call__(self, work: Work) -> Generator[None]:
        if (plan := _plan(work)) is None:
            yield
            return
        origins = _traces_in(plan.origins)
        token = context.attach(next(iter(origins.values())) if len(origins) == 1 else _no_trace())
        try:
            links = [trace.Link(_span_of(origin)) for origin in origins.values()]
            span = self._tracer.start_span(
                plan.name, kind=plan.kind, attributes=plan.attributes, links=links
            )
            with _as_current(span):
                yield
        finally:
            context.detach(token)

    def around_step(self, name: str) -> contextlib.AbstractContextManager[None]:
        """The span of an attempt at a workflow's step of that `name`."""
        # What follows a colon is an item, and the names of spans should be few.
        title, attributes = f"step {name.partition(':')[0]}", {"tickwright.step": name}
        return _as_current(self._tracer.start_span(title, attributes=attributes))


def _plan(work: Work) -> _Plan | None:
    if work.batch is not None:
        origins: list[Mapping[str, str]] = [task.headers for task in work.batch]
        attributes = _processing(work.name) | _about(work.batch)
        name = attributes.get("code.function.name", work.name)
        return _Plan(f"process {name}", trace.SpanKind.CONSUMER, attributes, origins)
    if work.kind == "spot" and _traces_in([work.headers]):
        # Ids are many, and the names of spans should be few.
        return _Plan(
            "process spot", trace.SpanKind.CONSUMER, _processing(work.name), [work.headers]
        )
    if work.kind == "capture":
        return _Plan("capture", trace.SpanKind.INTERNAL, {"tickwright.item": work.name}, [])
    return None


def _processing(destination: str) -> dict[str, AttributeValue]:
    return {
        "messaging.system": "tickwright",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": destination,
    }


def _about(batch: Batch) -> dict[str, AttributeValue]:
    attributes: dict[str, AttributeValue] = {
        "messaging.tickwright.tenant": batch.tenant,
        "messaging.tickwright.key": batch.key,
        "messaging.tickwright.attempt": batch.attempt,
    }
    if function := batches.log_fields(batch).get("function"):
        attributes["code.function.name"] = function
    if len(batch) == 1:
        return attributes | {"messaging.message.id": batch[0].id}
    return attributes | {"messaging.batch.message_count": len(batch)}


def _traces_in(headers: list[Mapping[str, str]]) -> dict[tuple[int, int], context.Context]:
    """The contexts that they carry, by trace and span."""
    found = (propagate.extract(each, _no_trace()) for each in headers)
    return {(span.trace_id, span.span_id): it for it in found if (span := _span_of(it)).is_valid}


def _span_of(origin: context.Context) -> trace.SpanContext:
    return trace.get_current_span(origin).get_span_context()


def _no_trace() -> context.Context:
    return context.Context()


@contextlib.contextmanager
def _as_current(span: trace.Span) -> Generator[None]:
    with trace.use_span(
        span, end_on_exit=True, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield
        except RetryAfter as outcome:
            span.set_attribute("messaging.tickwright.retry_after", outcome.delay)
            raise
        except BaseException as error:
            span.record_exception(error)
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR, type(error).__qualname__)
            raise
