"""A queue with every limit, and jobs that use all that a handler can say.

The chaos run and the simulation share it. `log` and `sleep` are theirs, and `attempt(call, ...)`
gives "ok" or "unknown", and the result.
"""

from tickwright.messages import GiveUp, RetryAfter

from .checker import JOB_LIMITS

TENANTS, PAGES = ("a", "b", "c"), 2


def configure(system):
    system.backlog.configure("jobs", **JOB_LIMITS, fair=True, keep_done=86400)


def handler(log, sleep):
    def handle(batch):
        log("job began", batch.tenant, batch.key, batch.fence, len(batch))
        try:
            for task in batch:
                if task.kind == "hopeless":
                    raise GiveUp("as it was told")
                for page in range(task.progress or 0, PAGES):
                    sleep()
                    if batch.lost:
                        return
                    batch.progress(task, page + 1)
                    if batch.stopping or (task.kind == "later" and page == 0):
                        raise RetryAfter(0.05)
                batch.done(task, result=task.headers["name"])
        finally:
            log("job ended", batch.tenant, batch.key, batch.fence)

    return handle


def where(number):
    return {
        "queue": "jobs",
        "key": f"j{number % 4}",
        "tenant": TENANTS[number % 3],
        "id": f"j{number}",
    }


def submit(system, number, attempt, log, sleep):
    kind, backlog = {3: "hopeless", 5: "later"}.get(number % 7, ""), system.backlog
    outcome, _ = attempt(
        backlog.publish, **where(number), kind=kind, headers={"name": f"j{number}"}
    )
    log("job", outcome, number, kind)
    if number % 5 == 4:
        sleep()
        log("job cancelled", *attempt(backlog.cancel, **where(number)), number)


def pause_for_a_while(system, number, attempt, log, sleep):
    tenant = (None, *TENANTS)[number % 4]
    # Only the first try waits for the workers, as a repeat finds nothing to change.
    if attempt(system.backlog.pause, "jobs", tenant=tenant)[0] == "ok":
        log("paused", tenant)
    sleep()
    log("resuming", tenant)
    while attempt(system.backlog.resume, "jobs", tenant=tenant)[0] != "ok":
        sleep()


def take_stock(system, log):
    after = None
    while True:
        page = system.backlog.list("jobs", after=after, limit=1000)
        for task in page:
            log("job state", int(task.id[1:]), task.state, task.result)
        if not (after := page.next):
            return
