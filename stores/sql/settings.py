"""What most transactions on a queue need: its lock, its settings and its history."""

from collections.abc import Callable, Iterable, Mapping

from ..contract.queues import Settings, load_settings
from ..contract.tasks import MINUTE_US, Minute
from .transaction import Transaction

_COUNT = f"""
INSERT INTO queue_history (queue, minute, published, done, failed, dead)
VALUES (%(queue)s, %(now)s / {MINUTE_US}, %(published)s, %(done)s, %(failed)s, %(dead)s)
ON CONFLICT (queue, minute, writer) DO UPDATE SET
    published = queue_history.published + excluded.published,
    done = queue_history.done + excluded.done, failed = queue_history.failed + excluded.failed,
    dead = queue_history.dead + excluded.dead
"""


def lock_queue(transaction: Transaction, queue: str, *, shared: bool = False) -> None:
    transaction.lock(f"queue\t{queue}", shared=shared)


def ask_settings(transaction: Transaction, queue: str) -> Callable[[], Settings]:
    """Returns a function that gives them, so that they need no round trip of their own."""
    sql = "SELECT settings FROM queue_settings WHERE queue = %(queue)s"
    answer = transaction.ask_prepared(sql, queue=queue)
    return lambda: load_settings(answer.value)


def add_to_history(transaction: Transaction, queue: str, counts: Mapping[str, int]) -> None:
    """Of "published", "done", "failed" and "dead"."""
    every = {name: counts.get(name, 0) for name in Minute._fields[1:]}
    if any(every.values()):
        transaction.ask_prepared(_COUNT, queue=queue, **every)


def mark_stale(transaction: Transaction, queue: str, tenants: Iterable[str | None]) -> None:
    """Have the next claim look at these tenants' turns. A key that is not sorted has no tenant."""
    stale = dict.fromkeys(tenant for tenant in tenants if tenant is not None)
    transaction.insert("stale_tenants", [{"queue": queue, "tenant": tenant} for tenant in stale])
