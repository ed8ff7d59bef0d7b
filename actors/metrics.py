"""A system's figures, for Prometheus."""

import importlib.util
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..messages import ActorStats, InvalidValue, StoreError, checks
from .runtime.histogram import BOUNDS
from .system import ActorSystem

MAX_LABELS = 100  # actors, and queues; the rest are summed under one label
_OTHER = "(other)"

# Name, help, and the field of `ActorStats` or the key of its details.
_COUNTERS = (
    ("messages", "Messages handled.", "handled"),
    ("dead_letters", "Messages that were never handled.", "dead_letters"),
    ("restarts", "Restarts by a supervisor.", "restarts"),
    ("timers_fired", "Durable timers moved to the backlog.", "timers_fired"),
    ("tasks", "Tasks acknowledged.", "tasks"),
    ("handler_failures", "Handlers of batches and spots that failed.", "failures"),
    ("leases_lost", "Batches or spots that another node took over.", "lost"),
    ("relocations_out", "Spots moved away.", "moved_out"),
    ("relocations_in", "Spots moved here.", "moved_in"),
    ("spots_adopted", "Spots taken over from a dead node.", "adopted"),
    ("ttl_rows_expired", "Rows removed.", "rows_expired"),
    ("ttl_rows_unreadable", "Rows kept, as their time can't be read.", "rows_unreadable"),
    ("capture_items", "Items captured.", "captured"),
    ("capture_failures", "Captures that failed.", "failed"),
)
_GAUGES = (
    ("mailbox_depth", "Messages waiting.", "mailbox_depth"),
    ("mailbox_size", "The mailbox's bound.", "mailbox_size"),
    ("spots", "Spots held.", "spots"),
    ("capture_quarantined", "Items in quarantine.", "quarantined"),
)
_HISTOGRAMS = (
    ("timer_lateness_seconds", "From due to the handler's start.", "lateness"),
    ("handler_seconds", "A handler of a batch or a spot.", "handler_time"),
)


class PrometheusCollector:
    """Register it with `prometheus_client.REGISTRY`. No key, tenant or spot becomes a label."""

    def __init__(self, system: ActorSystem) -> None:
        if importlib.util.find_spec("prometheus_client") is None:
            raise InvalidValue("metrics need: pip install 'tickwright[prometheus]'")
        self._system = checks.instance("system", system, ActorSystem)

    def describe(self) -> list[Any]:
        """Empty, so that registering calls no store."""
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        actors = _bounded(self._system.stats())
        for kind, table in (
            (core.CounterMetricFamily, _COUNTERS),
            (core.GaugeMetricFamily, _GAUGES),
        ):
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
        yield core.GaugeMetricFamily(
            "tickwright_healthy", "1 if all is well.", self._system.health().ok
        )
        if self._system._link.used:  # pyright: ignore[reportPrivateUsage]
            yield from self._store(core.GaugeMetricFamily)

    def _store(self, gauge: Any) -> Iterator[Any]:
        try:
            timers, queues = self._system.timers.stats(), _bounded(self._system.backlog.stats())
        except StoreError:
            yield gauge("tickwright_store_up", "1 if the store answers.", 0)
            return
        yield gauge("tickwright_store_up", "1 if the store answers.", 1)
        yield gauge("tickwright_timers_waiting", "Durable timers in the store.", timers.waiting)
        yield gauge("tickwright_timers_overdue", "Those that are due.", timers.overdue)
        for name, text, field, total in (
            ("queue_depth", "Entries in the queue.", "depth", sum),
            ("queue_dead", "Its dead letters.", "dead", sum),
            ("queue_oldest_age_seconds", "The longest wait of a ready key.", "oldest_age", max),
        ):
            family = gauge(f"tickwright_{name}", text, labels=["queue"])
            for label, group in queues.items():
                family.add_metric([label], total(getattr(stats, field) for stats in group))
            yield family


def _bounded(by_name: Mapping[str, Any]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for index, (name, stats) in enumerate(by_name.items()):
        label = name.encode(errors="backslashreplace").decode() if index < MAX_LABELS else _OTHER
        groups.setdefault(label, []).append(stats)
    return groups


def _values(group: list[ActorStats], field: str) -> list[Any]:
    return [getattr(stats, field, stats.details.get(field)) for stats in group]
