"""Picks the store for a URL. Each kind's libraries load only when it is picked."""

from collections.abc import Callable

from .contract.store import Store
from .contract.wakeups import OnWake
from .url import StoreUrl

OpenStore = Callable[[StoreUrl, Callable[[], int] | None, OnWake], Store]


def make_store(url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> Store:
    """`now` takes the place of the store's clock, and turns off wake-ups between processes."""
    if url.scheme == "sqlite":
        from .sqlite import SqliteStore

        return SqliteStore(url, now, on_wake)
    if url.scheme == "postgresql":
        from .postgres import PostgresStore

        return PostgresStore(url, now, on_wake)
    from .redis import RedisStore

    return RedisStore(url, now, on_wake)
