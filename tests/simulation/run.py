"""`make simulate`: a whole cluster in one thread, from a seed. See docs/simulation.md."""

import argparse
import collections
import faulthandler
import gc
import itertools
import json
import os
import sys
import time
import traceback
from pathlib import Path

# The library loads these on first use, which would be once in each child.
import tickwright.actors.client.codec
import tickwright.messages.capture
import tickwright.messages.ttl  # noqa: F401

from .planted import PLANTED
from .world import World

USUAL = 250  # seeds, besides the kept ones


def kept_seeds():
    lines = (Path(__file__).parent / "kept_seeds.txt").read_text().splitlines()
    return [int(line.split()[0]) for line in lines if not line.startswith("#")]


def judge(seed, *, verbose):
    world = World(seed, verbose=verbose)
    try:
        broken = {rule: repr(cases[:3]) for rule, cases in world.run().items()}
    except Exception:
        broken = {"the run ends": traceback.format_exc()}
    figures = {
        "simulated seconds": round(world.loop.seconds),
        "store calls": world.network.calls,
        "failed calls": world.network.failed_calls,
        "faults": sum(record[2] == "fault" for record in world.history),
    }
    return broken, figures


def start_child(seed, *, verbose):
    """A simulated crash leaves its threads standing for ever, so each seed gets a process."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        gc.disable()
        faulthandler.dump_traceback_later(100, exit=True)  # it waits for a real lock
        os.write(writer, json.dumps(judge(seed, verbose=verbose)).encode()[:60_000])
        sys.stdout.flush()
    finally:
        os._exit(0)


def verdicts(seeds, *, jobs, verbose=False):
    """Each seed, in order, with the rules that it broke and its figures."""
    seeds, running = iter(seeds), collections.deque()
    try:
        while True:
            for seed in itertools.islice(seeds, jobs - len(running)):
                running.append((seed, *start_child(seed, verbose=verbose)))
            if not running:
                return
            seed, pid, reader = running.popleft()
            with open(reader, "rb") as pipe:
                answer = pipe.read()
            os.waitpid(pid, 0)
            yield seed, *(json.loads(answer) if answer else ({"the run ends": "it hung"}, {}))
    finally:
        for _, pid, _ in running:
            os.waitpid(pid, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, help=f"how many; by default {USUAL} and the kept ones")
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--replay", type=int, metavar="SEED", help="print that seed's whole trace")
    parser.add_argument("--plant", choices=PLANTED, help="and stop at the first seed that fails")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds = list(range(options.first, options.first + (options.seeds or USUAL)))
    if options.replay is not None:
        seeds = [options.replay]
    elif not options.seeds and not options.plant:
        seeds = sorted({*seeds, *kept_seeds()})
    if options.plant:
        PLANTED[options.plant]()

    began, totals, failed = time.monotonic(), collections.Counter(), 0
    for seed, broken, figures in verdicts(seeds, jobs=options.jobs, verbose=len(seeds) == 1):
        totals.update(seeds=1, **figures)
        for rule, cases in broken.items():
            print(f"seed {seed} breaks {rule!r}: {cases}", flush=True)
        if broken:
            failed += 1
            plant = f" --plant {options.plant}" if options.plant else ""
            print(f'  replay it: make simulate ARGS="--replay {seed}{plant}"', flush=True)
            if options.plant:
                break
    figures = ", ".join(f"{name} {count:,}" for name, count in totals.items())
    print(f"{failed} failed in {time.monotonic() - began:.0f} s: {figures}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
