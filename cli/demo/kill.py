"""A worker is killed in mid-drain, and another finishes its timers."""

import time
from pathlib import Path

from ...actors import ActorSystem, BacklogWorker, ShardScanner
from ...messages import Batch, GetStats, Timer
from .stage import Stage

QUEUE = "tickwright-demo"
TIMERS = 5000


def setup(system: ActorSystem, folder: Path) -> None:
    def handle(batch: Batch) -> None:
        time.sleep(0.001)
        with (folder / "timers.log").open("a") as record:
            record.write(f"{batch.key}\n")

    system.spawn(ShardScanner())
    system.spawn(BacklogWorker(QUEUE, handle, lease=1), name="worker")


def show(stage: Stage) -> None:
    stage.scene("A worker is killed while it drains durable timers")
    record = stage.folder / "timers.log"
    record.touch()
    keys = {f"chat:{number}" for number in range(TIMERS)}
    with ActorSystem(stage.store) as system:
        system.timers.set_many(Timer(QUEUE, key, delay=0.2) for key in keys)
        first = stage.node("c", setup)
        stage.wait_for(lambda: record.read_text().count("\n") > TIMERS // 3, "the first worker")
        first.kill()
        held = system.backlog.stats()[QUEUE].leased_keys
        stage.say(
            f"SIGKILL for process {first.pid}, after {len(record.read_text().split()):,} "
            f"of {TIMERS:,} timers, with {held} under its leases"
        )
        second = stage.node("d", setup)
        second.ask("worker", GetStats())
        stage.say(f"process {second.pid} takes over")
        stage.wait_for(lambda: QUEUE not in system.backlog.stats(), "the second worker")
        second.stop()
    ran = record.read_text().split()
    stage.check(
        set(ran) == keys,
        f"{len(set(ran)):,} of {TIMERS:,} timers ran; {len(ran) - len(set(ran))} ran again, "
        "as the kill came before their acknowledgement",
    )
