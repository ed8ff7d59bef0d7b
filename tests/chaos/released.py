"""A process of the release, which makes the store and goes on through its upgrade: `STORE`."""

import itertools
import os
import signal
import sys
import threading
import time

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner
from tickwright.messages import StoreMismatch, StoreUnavailable
from tickwright.stores.contract import FORMAT

from .common import LEASE, log


def work(batch):
    began = time.time()
    for task in batch:
        log("ran", batch.key, task.payload, batch.fence, began)
    log("ran on the release", len(batch))


def main(store):
    assert FORMAT == 1
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with ActorSystem(store) as system:
        system.spawn(ShardScanner(interval=0.5))
        system.spawn(BacklogWorker("mixed", work, lease=LEASE, attempts=6, interval=0.5))
        for number in itertools.takewhile(lambda _: not stopping.wait(0.05), itertools.count()):
            name, due, outcome = f"r{number}", time.time(), "ok"
            try:
                if number % 2:
                    system.backlog.publish("mixed", f"r{number % 6}", name)
                else:
                    system.timers.set("mixed", name, delay=0.2, payload=name)
            except StoreUnavailable:
                outcome = "unknown"
            except StoreMismatch:  # Redis has forgotten its scripts, and so it has opened anew
                outcome = "failed"
                log("fault", "the release is refused", due, True, [os.getpid()])
                stopping.set()
            log("submitted", outcome, name, due)


if __name__ == "__main__":
    main(*sys.argv[1:])
