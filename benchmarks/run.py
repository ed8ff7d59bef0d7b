"""`make bench`: all groups, or those named as arguments. `RUNS=1` makes it quick.

The tables go to `build/benchmarks.md`, and the chart to `build/benchmarks.svg`.
"""

import importlib
import sys
import time

from harness import OUTPUT, heading, say

GROUPS = [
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
    "mail_and_spots",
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
    for group in sys.argv[1:] or GROUPS:
        began = time.monotonic()
        say(f"\n## {group}")
        importlib.import_module(group).main()
        say(f"\nThat took {time.monotonic() - began:.0f} s.")
    print(f"\nWritten to {OUTPUT}")
