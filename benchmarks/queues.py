"""Queues beside the fastest peers: draining, publishing, and the time to a handler."""

from chart import draw
from empty import empty_store
from harness import OUTPUT
from peers import SIDES, compare, figures_of, figures_on_an_empty_store, label, start

PEERS = ["bullmq", "dramatiq", "graphile", "pgqueuer", "dbos"]
MEASURES = {
    "drain": ["tickwright", "functions", *PEERS],
    "publish": ["tickwright", "functions", *PEERS],
    "wait": ["tickwright", "dramatiq", "dbos"],
    "wait_async": ["tickwright", "bullmq", "graphile", "pgqueuer", "dbos"],
    "latency": ["tickwright", *PEERS],
}
HEADINGS = {
    "drain": "Drain",
    "publish": "Bulk publish",
    "wait": "10 ms, plain",
    "wait_async": "10 ms, async",
}


def once(side, measure, kind):
    if measure != "latency":
        count = min(SIDES[side].count, 15_000) if "wait" in measure else SIDES[side].count
        return {HEADINGS[measure]: figures_on_an_empty_store(side, measure, kind, count)[0]}
    with empty_store(kind) as store:
        listener = start(side, "listen", store, 600)
        assert listener.stdout.readline() == "ready\n"
        figures_of(start(side, "speak", store, 600))
        return dict(zip(("To handler, p50 ms", "p99 ms"), figures_of(listener), strict=True))


def main():
    results = compare(MEASURES, once)
    titles = {"Drain": "Tasks drained a second", "Bulk publish": "Published in bulk"}
    panels = {
        title: {label(*pair): runs for pair, runs in results[heading].items()}
        for heading, title in titles.items()
    }
    draw(panels, OUTPUT.with_suffix(".svg"))
