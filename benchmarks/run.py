"""`make bench`: all groups, or those named as arguments. `RUNS=1` makes it quick.

The tables go to `build/benchmarks.md`, and the chart to `build/benchmarks.svg`.
"""

import importlib
import sys

from harness import OUTPUT, heading

GROUPS = [
    "mail_and_spots",
    "queues",
    "function_tasks",
    "workflows",
    "timers",
    "postgres",
    "scale",
    "workers",
    "steering",
    "stalls",
    "footprint",
    "moves",
    "live_spots",
    "conversations",
    "asks",
    "pages",
    "ttl",
    "capture",
]

if __name__ == "__main__":
    heading()
    appendices = [importlib.import_module(group).main() for group in sys.argv[1:] or GROUPS]
    for appendix in filter(None, appendices):
        appendix()
    print(f"\nWritten to {OUTPUT}")
