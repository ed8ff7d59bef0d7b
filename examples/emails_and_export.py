"""A fair, rate-limited email queue and a resumable export, through two deploys and a kill.

Run it with `python examples/emails_and_export.py`. The first half is what your service would have.
The second half plays the operator: it starts real nodes, replaces them, and watches.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.progress import Progress

from tickwright.actors import ActorSystem, BacklogWorker
from tickwright.messages import Batch, Entry, GiveUp, RetryAfter

PAGES, NEWSLETTERS, RATE = 80, 300, 50


def setup(system: ActorSystem) -> None:
    """Each node runs this when it starts."""
    system.backlog.configure("emails", rate=(RATE, 1.0), fair=True, keep_done=3600)
    system.backlog.configure("exports", keep_done=3600)
    system.spawn(BacklogWorker("emails", send, lease=2))
    system.spawn(BacklogWorker("exports", export, lease=2))


def send(batch: Batch) -> None:
    for task in batch:
        if "@" not in task.payload:
            raise GiveUp(f"{task.payload!r} is no address")
        batch.done(task, result={"sent_at": time.time()})  # here you would call your provider


def export(batch: Batch) -> None:
    for task in batch:
        for page in range(task.progress or 0, PAGES):
            if batch.stopping:
                raise RetryAfter(0)  # the next node goes on from this page
            time.sleep(0.1)
            Path(f"page-{page}.csv").write_text(f"written by {os.getpid()}")  # safe to repeat
            batch.progress(task, page + 1)
        batch.done(task, result={"pages": PAGES})


def start_node(store: str, folder: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "tickwright.cli", "run", "emails_and_export:setup"]
    env = os.environ | {
        "TICKWRIGHT_STORE": store,
        "PYTHONPATH": str(Path(__file__).resolve().parent),
    }
    return subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL)


def operate(system: ActorSystem, store: str, folder: str) -> None:
    backlog = system.backlog
    backlog.publish_many(
        Entry("emails", f"user:{n}", f"{n}@example.com", tenant="big") for n in range(NEWSLETTERS)
    )
    backlog.publish("emails", "user:typo", "nobody", tenant="big")
    job = backlog.publish("exports", "orders")
    plan = [(PAGES * 1 // 4, "deploy"), (PAGES * 2 // 4, "kill"), (PAGES * 3 // 4, "deploy")]
    node, reset = start_node(store, folder), None
    try:
        with Progress(transient=True) as bars:
            emails, pages = (
                bars.add_task("emails", total=NEWSLETTERS),
                bars.add_task("export", total=PAGES),
            )
            while (task := backlog.get("exports", "orders", job)).state != "done":
                page, sent = task.progress or 0, sum(m.done for m in backlog.history("emails"))
                bars.update(emails, completed=sent)
                bars.update(pages, completed=page)
                if sent > RATE and reset is None:
                    reset = backlog.publish("emails", "user:1", "1@example.org", tenant="small")
                if plan and page >= plan[0][0]:
                    print(f"{plan[0][1]} at page {page}")
                    node.terminate() if plan.pop(0)[1] == "deploy" else node.kill()
                    node.wait()
                    node = start_node(store, folder)
                time.sleep(0.05)
        while backlog.stats()["emails"].depth:
            time.sleep(0.05)
    finally:
        node.terminate()
        node.wait()
    report(system, job, reset, Path(folder))


def report(system: ActorSystem, job: str, reset: str, folder: Path) -> None:
    backlog = system.backlog
    times = sorted(
        task.result["sent_at"] for task in backlog.list("emails", state="done", limit=1000)
    )
    urgent, done = (
        backlog.get("emails", "user:1", reset, tenant="small"),
        backlog.get("exports", "orders", job),
    )
    overtaken = sum(at > urgent.result["sent_at"] for at in times)
    writers = [path.read_text() for path in folder.glob("page-*.csv")]
    print(f"{len(times)} emails were sent in {times[-1] - times[0]:.1f} s, at {RATE} a second")
    print(f"the small tenant's email overtook {overtaken} of the big one's")
    print(f"dead letters: {[task.error for task in backlog.dead('emails')]}")
    nodes = len(set(writers))
    print(f"{len(writers)} pages were exported by {nodes} nodes, in {done.attempts} attempts")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store = os.environ.get("TICKWRIGHT_STORE", f"sqlite:///{folder}/jobs.db")
        with ActorSystem(store) as system:
            operate(system, store, folder)
