"""Durable timers, beside the peers that have them."""

from empty import empty_store, stored_bytes
from peers import SIDES, compare, figures_of, start

PEERS = ["apscheduler", "huey", "pydocket"]
MEASURES = {
    "timers": ["tickwright", *PEERS],
    "set": ["tickwright", "apscheduler"],
    "concurrent": ["tickwright", "pydocket"],
    "bulk": ["tickwright", *PEERS],
}
HEADINGS = {"timers": "Drain", "set": "Set", "concurrent": "50 coroutines", "bulk": "Bulk set"}


def once(side, measure, kind):
    most = 50_000 if measure in ("timers", "bulk") else 2000 if kind == "postgres" else 5000
    count = min(SIDES[side].count, most)
    with empty_store(kind) as store:
        before = 0 if kind == "sqlite" else stored_bytes(store)
        figures = {HEADINGS[measure]: figures_of(start(side, measure, store, count))[0]}
        if measure == "bulk":
            figures["Bytes"] = (stored_bytes(store) - before) / count
        return figures


def main():
    compare(MEASURES, once)
