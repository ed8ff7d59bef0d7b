"""`make bench`: all groups, or those named as arguments. `RUNS=1` makes it quick."""

import importlib
import sys

from harness import heading

GROUPS = ["mail_and_spots", "timers", "scale", "moves", "ttl", "capture"]

if __name__ == "__main__":
    heading()
    for group in sys.argv[1:] or GROUPS:
        importlib.import_module(group).main()
