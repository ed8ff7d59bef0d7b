"""Durable timers, beside the peers that have them."""

from collections import defaultdict

from empty import ALL_KINDS, KINDS, empty_store, stored_bytes
from harness import RUNS, cells, faster, figure, median, row, table
from peers import SIDES, figures_of, label, start

PEERS = ["apscheduler", "huey", "pydocket"]
MEASURES = {
    "timers": ["tickwright", *PEERS],
    "bulk": ["tickwright", *PEERS, "bare"],
    "set": ["tickwright", "apscheduler", "bare"],
    "reset": ["tickwright", "apscheduler", "bare"],
    "concurrent": ["tickwright", "pydocket"],
}


def once(side, measure, kind):
    """Timers a second, and the bytes that each left in the store."""
    most = 50_000 if measure in ("timers", "bulk") else 2000 if kind == "postgres" else 10_000
    count = min(SIDES[side].count, most)
    with empty_store(kind) as store:
        before = 0 if kind == "sqlite" else stored_bytes(store)
        (rate,) = figures_of(start(side, measure, store, count))
        return rate, (stored_bytes(store) - before) / count


def measure_all():
    """{measure: {(side, kind): runs}}. The sides take turns, so that noise falls on all alike."""
    results = defaultdict(lambda: defaultdict(list))
    for measure, sides in MEASURES.items():
        pairs = [(side, kind) for kind in ALL_KINDS for side in sides if kind in SIDES[side].kinds]
        for side, kind in pairs * RUNS:
            rate, size = once(side, measure, kind)
            results[measure][side, kind].append(rate)
            if measure == "bulk":
                results["bytes"][side, kind].append(size)
    return results


def show_all_sides(results):
    table("Side", "Drain", "Bulk set", "Set", "Set again", "50 coroutines", "Bytes")
    for pair in results["bulk"]:
        runs = (results[measure].get(pair) for measure in [*MEASURES, "bytes"])
        cells(label(*pair), *(figure(each) if each else "" for each in runs))


def main():
    results = measure_all()

    def against(title, measure, kind, rivals, times):
        """Beside the fastest of those."""
        runs = results[measure]
        best = max(rivals, key=lambda pair: median(runs[pair]))
        title = f"{title}, {ALL_KINDS[kind]}"
        faster(title, runs["tickwright", kind], label(*best), runs[best], times)

    peers = [pair for pair in results["bulk"] if pair[0] in PEERS]
    for kind in ALL_KINDS:
        against("Bulk set", "bulk", kind, [("bare", kind)], 0.6)
    for kind in KINDS:
        against("Bulk set", "bulk", kind, peers, 4)
        against("`set` from 50 coroutines", "concurrent", kind, [("pydocket", "redis")], 2)
    for measure, which in (("set", "new key"), ("reset", "debounce")):
        against(f"Blocking `set`, {which}", measure, "sqlite", [("apscheduler", "sqlite")], 3)
        against(f"Blocking `set`, {which}", measure, "redis", [("bare", "redis")], 0.8)
    for kind, name in KINDS.items():
        sizes = results["bytes"]
        best = min((it for it in peers if it[1] == kind), key=lambda pair: median(sizes[pair]))
        ours, peer = sizes["tickwright", kind], f"{label(*best)}: {figure(sizes[best], ' B')}"
        ratio, title = median(ours) / median(sizes[best]), f"Size of a waiting timer, {name}"
        row(title, figure(ours, " B"), peer, "under 1x", ratio < 1, f"{ratio:.2f}x")
    return lambda: show_all_sides(results)
