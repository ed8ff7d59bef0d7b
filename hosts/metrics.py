"""A system's figures, for Prometheus."""

import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..actors.runtime.time.histogram import BOUNDS
from ..actors.system import ActorSystem
from ..messages import (
    ActorStats,
    InvalidValue,
    QueueSettings,
    QueueStats,
    StoreError,
    TimerStats,
    checks,
)

MAX_LABELS = 100  # actors, queues and functions; the rest are summed under one label
_OTHER = "(other)"

# Name, help, and the field of `ActorStats` or the key of its details.
_COUNTERS = (
    ("messages", "Messages handled.", "handled"),
    ("dead_letters", "Messages that were never handled.", "dead_letters"),
    ("restarts", "Restarts by a supervisor.", "restarts"),
    ("timers_fired", "Durable timers moved to the backlog.", "timers_fired"),
    ("tasks", "Tasks acknowledged.", "tasks"),
    ("tasks_dead", "Tasks that became dead letters.", "dead"),
    ("handler_failures", "Handlers of batches and spots that failed.", "failures"),
    ("batches_put_off", "Batches whose handler raised RetryAfter.", "put_off"),
    ("leases_lost", "Batches or spots that another node took over.", "lost"),
    ("relocations_out", "Spots moved away.", "moved_out"),
    ("relocations_in", "Spots moved here.", "moved_in"),
    ("spots_adopted", "Spots taken over from a dead node.", "adopted"),
    ("ttl_rows_expired", "Rows removed.", "rows_expired"),
    ("ttl_rows_unreadable", "Rows kept, as their time can't be read.", "rows_unreadable"),
    ("outbox_relayed", "Calls taken from an outbox to the store.", "relayed"),
    ("outbox_refused", "Calls set aside in an outbox.", "refused"),
    ("capture_items", "Items captured.", "captured"),
    ("capture_failures", "Captures that failed.", "failed"),
)
_FUNCTION_COUNTERS = (
    ("runs", "Runs of a function task that have ended."),
    ("failures", "Those that have raised."),
    ("seconds", "The time that they have taken."),
)
_GAUGES = (
    ("mailbox_depth", "Messages waiting.", "mailbox_depth"),
    ("mailbox_size", "The mailbox's bound.", "mailbox_size"),
    ("spots", "Spots held.", "spots"),
    ("outbox_behind_seconds", "The wait of an outbox's oldest call.", "behind"),
    ("capture_quarantined", "Items in quarantine.", "quarantined"),
)
_HISTOGRAMS = (
    ("timer_lateness_seconds", "From due to the handler's start.", "lateness"),
    ("handler_seconds", "A handler of a batch or a spot.", "handler_time"),
)
_QUEUE_GAUGES = (
    ("queue_depth", "Entries in the queue.", "depth", sum),
    ("queue_running", "Its keys under lease.", "leased_keys", sum),
    ("queue_dead", "Its dead letters.", "dead", sum),
    ("queue_oldest_age_seconds", "The longest wait of a ready key.", "oldest_age", max),
    ("queue_oldest_task_age_seconds", "Since its oldest task came due.", "oldest_task_age", max),
)


class PrometheusCollector:
    """The figures of a `system`. Register it with `prometheus_client.REGISTRY`.

    No key, tenant or spot becomes a label. Raises `InvalidValue` without the `prometheus` extra.
    """

    def __init__(self, system: ActorSystem) -> None:
        if importlib.util.find_spec("prometheus_client") is None:
            raise InvalidValue("metrics need: pip install 'tickwright[prometheus]'")
        self._system = checks.instance("system", system, ActorSystem)

    def describe(self) -> list[Any]:
        """All families, without samples, so that registering calls no store."""
        families = [*_of_actors({}), _healthy(True), _store_up(True)]
        families += _of_store(TimerStats(0, 0, 0), {}) + _of_settings({})
        for family in families:
            family.samples = []
        return families

    def collect(self) -> Iterator[Any]:
        """The metric families. A store that is down shows as a figure, not as an error."""
        system = self._system
        yield from _of_actors(system.stats())
        yield _healthy(system.health().ok)
        if system._link.calls.used:  # pyright: ignore[reportPrivateUsage]
            try:
                figures = _of_store(system.timers.stats(), system.backlog.stats())
                figures += _of_settings(system.backlog.all_settings())
            except StoreError:
                figures = []
            yield _store_up(bool(figures))
            yield from figures


def _gauge(name: str, text: str, value: float | None = None, *labels: str) -> Any:
    from prometheus_client.core import GaugeMetricFamily

    return GaugeMetricFamily(f"tickwright_{name}", text, value, labels or None)


def _healthy(ok: bool) -> Any:
    return _gauge("healthy", "1 if all is well.", ok)


def _store_up(up: bool) -> Any:
    return _gauge("store_up", "1 if the store answers.", up)


def _of_actors(by_name: Mapping[str, ActorStats]) -> Iterator[Any]:
    from prometheus_client import core

    actors = _bounded(by_name)
    for kind, table in ((core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, _GAUGES)):
        for name, text, field in table:
            family = kind(f"tickwright_{name}", text, labels=["actor"])
            for label, group in actors.items():
                if values := [v for v in _values(group, field) if isinstance(v, int | float)]:
                    family.add_metric([label], sum(values))
            yield family
    for name, text, field in _HISTOGRAMS:
        histogram = core.HistogramMetricFamily(f"tickwright_{name}", text, labels=["actor"])
        for label, group in actors.items():
            if values := [
                v for v in _values(group, field) if hasattr(v, "get") and v.get("counts")
            ]:
                counts = itertools.accumulate(
                    map(sum, zip(*(v["counts"] for v in values), strict=True))
                )
                buckets = list(zip([*map(str, BOUNDS), "+Inf"], counts, strict=True))
                histogram.add_metric([label], buckets, sum(v["sum"] for v in values))
        yield histogram
    workers = _gauge("worker_queue", "1 for the queue that a worker takes.", None, "actor", "queue")
    for label, (first, *_) in actors.items():
        if label != _OTHER and isinstance(queue := first.details.get("queue"), str):
            workers.add_metric([label, _label(queue)], 1)
    yield workers
    yield from _of_functions(by_name.values())


def _of_functions(actors: Iterable[ActorStats]) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily

    listed = (each for stats in actors for each in stats.details.get("by_function", {}).items())
    by_name: dict[str, list[Mapping[str, float]]] = {}
    for function, figures in listed:
        by_name.setdefault(function, []).append(figures)
    for field, text in _FUNCTION_COUNTERS:
        family = CounterMetricFamily(f"tickwright_function_{field}", text, labels=["function"])
        for label, groups in _bounded(by_name).items():
            family.add_metric([label], sum(each[field] for group in groups for each in group))
        yield family


def _of_store(timers: TimerStats, queues: Mapping[str, QueueStats]) -> list[Any]:
    families = [
        _gauge("timers_waiting", "Durable timers in the store.", timers.waiting),
        _gauge("timers_overdue", "Those that are due.", timers.overdue),
    ]
    groups = _bounded(queues)
    for name, text, field, total in _QUEUE_GAUGES:
        families.append(family := _gauge(name, text, None, "queue"))
        for label, group in groups.items():
            family.add_metric([label], total(getattr(stats, field) for stats in group))
    return families


def _of_settings(queues: Mapping[str, QueueSettings]) -> list[Any]:
    paused = _gauge("queue_paused", "1 for a queue that is paused.", None, "queue")
    tenants = _gauge("queue_paused_tenants", "Its tenants that are paused.", None, "queue")
    limits = _gauge(
        "queue_limit", "Its limits, in keys or in tasks a second.", None, "queue", "limit"
    )
    for label, group in _bounded(queues).items():
        paused.add_metric([label], sum(each.paused for each in group))
        tenants.add_metric([label], sum(len(each.paused_tenants) for each in group))
        for name in ("rate", "tenant_rate", "running", "tenant_running") if label != _OTHER else ():
            if limit := getattr(group[0], name):
                limits.add_metric([label, name], limit[0] / limit[1] if "rate" in name else limit)
    return [paused, tenants, limits]


def _label(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _bounded(by_name: Mapping[str, Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for index, (name, stats) in enumerate(by_name.items()):
        label = _label(name) if index < MAX_LABELS else _OTHER
        groups.setdefault(label, []).append(stats)
    return groups


def _values(group: list[ActorStats], field: str) -> list[Any]:
    return [getattr(stats, field, stats.details.get(field)) for stats in group]
