"""`Tracing`, with OpenTelemetry's own SDK."""

import contextlib
import sqlite3

import attrs
import pytest
from functions import add
from helpers import each_kind_of_store
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from tickwright.actors import (
    BacklogWorker,
    Outbox,
    OutboxRelay,
    ShardScanner,
    Spot,
    SpotHost,
    TaskContext,
    TaskWorker,
    task,
)
from tickwright.hosts.otel import Tracing
from tickwright.messages import RetryAfter


class Traces:
    def __init__(self):
        provider, self._exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.middleware = [Tracing(tracer_provider=provider)]
        self.span = provider.get_tracer("app").start_as_current_span

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture
def system(new_system, traces):
    return new_system(node="a", middleware=traces.middleware)


@attrs.define
class Ledger(Spot):
    def on_message(self, message):
        self.context.publish("receipts", self.id)


@each_kind_of_store
def test_a_trace_goes_through_the_outbox_a_timer_retries_and_a_spot(
    system, new_system, traces, clock, tmp_path
):
    def charge(batch):
        if batch.attempt < 3:
            raise ConnectionError("the bank is away")
        system.spots.tell("ledger", "paid")

    other = new_system(node="b", middleware=traces.middleware)
    other.spawn(SpotHost([Ledger], durable=True))
    other.spawn(BacklogWorker("receipts", lambda batch: None))
    system.spots.start("ledger", Ledger())
    outbox = Outbox(f"sqlite:///{tmp_path}/app.db", middleware=traces.middleware)
    outbox.create()
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as db, db, traces.span("request"):
        outbox.within(db).set("charges", "order:7", delay=0)
    system.spawn(OutboxRelay(outbox))
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("charges", charge, backoff=1))
    clock.advance(30)

    (request,), charges = traces.named("request"), traces.named("process charges")
    (spot,), (receipt,) = traces.named("process spot"), traces.named("process receipts")
    chain = [*((charge, request) for charge in charges), (spot, charges[-1]), (receipt, spot)]
    for span, origin in chain:
        assert span.context.trace_id == request.context.trace_id
        assert span.kind is SpanKind.CONSUMER
        assert span.parent.span_id == span.links[0].context.span_id == origin.context.span_id
    assert [span.attributes["messaging.tickwright.attempt"] for span in charges] == [1, 2, 3]
    assert [span.attributes.get("error.type") for span in charges] == [
        *["ConnectionError"] * 2,
        None,
    ]
    assert charges[0].status.status_code is StatusCode.ERROR
    assert charges[0].events[0].attributes["exception.message"] == "the bank is away"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_from_several_traces_links_to_each(system, traces, clock, is_async):
    def handle(batch):
        with traces.span("query"):
            pass

    async def handle_async(batch):
        handle(batch)

    for _ in range(2):
        with traces.span("request"):
            system.backlog.publish("q", "k")
    system.backlog.publish("q", "k", headers={"traceparent": "rubbish"})
    system.spawn(BacklogWorker("q", handle_async if is_async else handle))
    clock.advance(0)
    (span,), (query,) = traces.named("process q"), traces.named("query")
    requests = [request.context.span_id for request in traces.named("request")]
    assert span.parent is None and [link.context.span_id for link in span.links] == requests
    assert span.attributes["messaging.batch.message_count"] == 3
    assert query.parent.span_id == span.context.span_id


def test_to_be_put_off_is_no_error(system, traces, clock):
    def later(batch):
        raise RetryAfter(30)

    system.backlog.publish("q", "k")
    system.spawn(BacklogWorker("q", later))
    clock.advance(0)
    (span,) = traces.named("process q")
    assert span.status.is_ok and span.attributes["messaging.tickwright.retry_after"] == 30


def test_baggage_arrives_unless_it_would_get_the_task_refused(system, traces, clock):
    seen = {}
    for key, entries in {
        "small": {"plan": "pro"},
        "huge": dict.fromkeys("abc", "x" * 2700),
    }.items():
        carried = None
        for name, value in entries.items():
            carried = baggage.set_baggage(name, value, carried)
        token = context.attach(carried)
        with traces.span("request"):
            system.backlog.publish("q", key)
        context.detach(token)
    system.spawn(BacklogWorker("q", lambda batch: seen.update({batch.key: baggage.get_all()})))
    clock.advance(0)
    assert seen == {"small": {"plan": "pro"}, "huge": {}}


def test_the_span_of_a_function_task_names_it(system, traces, clock):
    system.spawn(TaskWorker([add]))
    with traces.span("request"):
        system.enqueue(add.bind(1))
    clock.advance(0)
    (request,), (span,) = traces.named("request"), traces.named("process functions.add")
    assert span.attributes["code.function.name"] == "functions.add"
    assert span.parent.span_id == request.context.span_id


def test_each_step_is_a_span_and_children_join_the_trace(system, traces, clock):
    @task(name="work")
    def work(context: TaskContext):
        context.step("page:1", int)
        context.gather("sums", [add.bind(1)])

    system.spawn(TaskWorker([work, add]))
    system.enqueue(work.bind())
    clock.advance(0)
    (first, *_), (step,) = traces.named("process work"), traces.named("step page")
    (child,) = traces.named("process functions.add")
    assert step.parent.span_id == child.parent.span_id == first.context.span_id
    assert (step.attributes["tickwright.step"], first.status.is_ok) == ("page:1", True)
