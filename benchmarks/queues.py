"""Queues beside the fastest peers: draining, publishing, and the time to a handler."""

from collections import defaultdict

from chart import draw
from empty import ALL_KINDS, empty_store
from harness import OUTPUT, RUNS, cells, faster, figure, median, row, table
from peers import SIDES, figures_of, label, start

PEERS = ["bullmq", "dramatiq", "graphile", "pgqueuer", "dbos"]
MEASURES = {
    "drain": ["tickwright", *PEERS, "bare"],
    "timers": ["tickwright"],
    "publish": ["tickwright", *PEERS, "bare"],
    "wait": ["tickwright", "dramatiq", "dbos"],
    "wait_async": ["tickwright", "bullmq", "graphile", "pgqueuer", "dbos"],
    "latency": ["tickwright", *PEERS],
}
HEADINGS = {
    "drain": "Drain",
    "publish": "Bulk publish",
    "wait": "10 ms, plain",
    "wait_async": "10 ms, async",
    "p50": "To handler, p50 ms",
    "p99": "p99 ms",
}


def once(side, measure, kind):
    """The figures by their names."""
    with empty_store(kind) as store:
        if measure != "latency":
            count = min(SIDES[side].count, 15_000) if "wait" in measure else SIDES[side].count
            return {measure: figures_of(start(side, measure, store, count))[0]}
        listener = start(side, "listen", store, 800)
        assert listener.stdout.readline() == "ready\n"
        figures_of(start(side, "speak", store, 800))
        return dict(zip(("p50", "p99"), figures_of(listener), strict=True))


def measure_all():
    """{measure: {(side, kind): runs}}. The sides take turns, so that noise falls on all alike."""
    results = defaultdict(lambda: defaultdict(list))
    for measure, sides in MEASURES.items():
        pairs = [(side, kind) for kind in ALL_KINDS for side in sides if kind in SIDES[side].kinds]
        for side, kind in pairs * RUNS:
            for name, value in once(side, measure, kind).items():
                results[name][side, kind].append(value)
    return results


def show_all_sides(results):
    table("Side", *HEADINGS.values())
    for pair in results["drain"]:
        runs = (results[measure].get(pair) for measure in HEADINGS)
        cells(label(*pair), *(figure(each) if each else "" for each in runs))
    panels = {
        title: {label(*pair): runs for pair, runs in results[measure].items() if pair[0] != "bare"}
        for measure, title in (
            ("drain", "Tasks drained a second"),
            ("publish", "Published in bulk"),
        )
    }
    draw(panels, OUTPUT.with_suffix(".svg"))


def main():
    results = measure_all()
    for kind, peer, times in (
        ("redis", ("bullmq", "redis"), 5),
        ("sqlite", ("graphile", "postgres"), 3),
        ("postgres", ("graphile", "postgres"), 1.5),
        ("postgres", ("pgqueuer", "postgres"), 2),
    ):
        for measure, what in (("drain", "published tasks"), ("timers", "due timers")):
            ours, title = results[measure]["tickwright", kind], f"Drain of {what}"
            faster(f"{title}, {ALL_KINDS[kind]}", ours, label(*peer), results["drain"][peer], times)
    for kind, times in (("redis", 5), ("postgres", 1.5)):
        runs = results["publish"]
        rivals = [pair for pair in runs if pair[0] in PEERS and pair[1] == kind]
        best = max(rivals, key=lambda pair: median(runs[pair]))
        ours = runs["tickwright", kind]
        faster(f"Bulk publish, {ALL_KINDS[kind]}", ours, label(*best), runs[best], times)
    for kind, name in ALL_KINDS.items():
        for measure in ("wait", "wait_async", "p50", "p99"):
            runs, is_time = results[measure], measure.startswith("p")
            rivals = [it for it in runs if it[0] in PEERS and kind in (it[1], "sqlite")]
            best = (min if is_time else max)(rivals, key=lambda pair: median(runs[pair]))
            ours = runs["tickwright", kind]
            if not is_time:
                title = f"Drain with handlers that wait {HEADINGS[measure]}, {name}"
                faster(title, ours, label(*best), runs[best], 1)
            elif kind != "sqlite":  # which no peer runs on
                ratio = median(ours) / median(runs[best])
                sides = (figure(ours, " ms"), f"{label(*best)}: {figure(runs[best], ' ms')}")
                title = f"From `publish` to handler, {measure}, {name}"
                row(title, *sides, "under 1x", ratio < 1, f"{ratio:.2f}x")
    return lambda: show_all_sides(results)
