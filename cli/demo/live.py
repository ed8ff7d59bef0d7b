"""A cluster of three nodes that runs the made-up shop, for `tickwright dashboard --demo`."""

import contextlib
import logging
import math
import sqlite3
import tempfile
import time
from collections.abc import Generator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ...actors import (
    Actor,
    ActorSystem,
    BacklogWorker,
    CaptureSweeper,
    ManualClock,
    Outbox,
    OutboxRelay,
    ShardScanner,
    SpotHost,
    TaskWorker,
    TtlExpirer,
)
from ...messages import Entry, GetStats, Tick, Timer
from ...stores import Folder, Shape, SqliteTable
from . import shop
from .stage import Stage

_PAST_MINUTES = 60


@contextlib.contextmanager
def live_cluster() -> Generator[tuple[str, Outbox]]:
    """Gives the URL of its store, and its outbox. It deletes both at the end."""
    with tempfile.TemporaryDirectory(prefix="tickwright-") as name:
        folder = Path(name)
        store = f"sqlite:///{folder}/shop.db"
        _write_files(folder)
        _run_the_last_hour(store)
        with Stage(store, folder) as stage:
            nodes = [stage.node(name, _web_node) for name in ("web-1", "web-2")]
            nodes.append(stage.node("batch-1", _batch_node))
            for node in nodes:
                node.ask("scanner", GetStats())
            with ActorSystem(store) as system:
                _open_shop(system)
                _take_orders(system, folder)
            yield store, _outbox(folder)


def _outbox(folder: Path) -> Outbox:
    return Outbox(f"sqlite:///{folder}/app.db")


def _take_orders(system: ActorSystem, folder: Path) -> None:
    with contextlib.closing(sqlite3.connect(folder / "app.db", timeout=30)) as db, db:
        calls = _outbox(folder).within(db)
        for order in range(7001, 7007):
            calls.enqueue(shop.checkout.bind(order), key=f"order:{order}", tenant="acme")
    for tenant in shop.TENANTS:
        for text in ("Where is my anvil?", "It left the warehouse today.", "Thank you!"):
            said = shop.SupportChat.say.bind(text)
            system.spots.tell(f"chat:{tenant}", said, start=shop.SupportChat(), tenant=tenant)


def _write_files(folder: Path) -> None:
    (folder / "prices").mkdir()
    (folder / "prices" / "acme.json").write_text('{"anvil": 120}')
    (folder / "prices" / "globex.json").write_text('{"hammock": 80,')
    with contextlib.closing(sqlite3.connect(folder / "app.db")) as db, db:
        db.execute("CREATE TABLE logins (id INTEGER PRIMARY KEY, at INTEGER)")
        times = [(int(time.time()) - 5 * age,) for age in range(5000)]
        db.executemany("INSERT INTO logins (at) VALUES (?)", times)
    _outbox(folder).create()


def _run_the_last_hour(store: str) -> None:
    """So that the charts have something to show. It is real work, on a clock that is set back."""
    clock = ManualClock(datetime.now(UTC) - timedelta(minutes=_PAST_MINUTES))
    logging.getLogger("tickwright").addHandler(quiet := logging.NullHandler())
    with ActorSystem(store, clock=clock) as system:
        _spawn_workers(system)
        for minute in range(_PAST_MINUTES):
            system.backlog.publish_many(shop.traffic(40 + 15 * math.sin(minute / 6)))
            clock.advance(60)
    logging.getLogger("tickwright").removeHandler(quiet)


def _open_shop(system: ActorSystem) -> None:
    backlog = system.backlog
    backlog.configure("emails", rate=(20, 1.0), fair=True, keep_done=3600)
    backlog.configure("webhooks", tenant_running=4, keep_done=3600)
    backlog.configure("exports", running=2, keep_done=86400)
    backlog.configure("newsletter", rate=(5, 1.0), fair=True)
    backlog.publish_many(
        Entry("newsletter", f"reader:{reader}", {"edition": 12}, tenant=tenant)
        for tenant, weight in shop.TENANTS.items()
        for reader in range(weight * 250)
    )
    backlog.publish("exports", "orders", tenant="acme")
    system.timers.set_many(
        [
            Timer("exports", "orders", every=45, tenant="globex"),
            Timer("reports", "daily-sales", cron="0 7 * * *", tz="Europe/Berlin"),
            Timer("reports", "payouts", cron="30 9 * * MON", tz="America/New_York"),
            Timer("reports", "stock", every=30),
            *(Timer("reports", f"trial-ends:{n}", delay=n * 5400, payload=n) for n in range(1, 30)),
        ]
    )
    system.spots.start_many((f"auction:{number}", shop.Auction()) for number in range(1, 13))
    system.spots.start_many((f"cart:{number}", shop.Cart(["anvil"])) for number in range(1, 200))
    system.spots.start("raffle:spring", shop.Raffle())


class _Customers(Actor):
    def on_receive(self, message: Any) -> None:
        self.context.system.backlog.publish_many(shop.traffic(1 / 3))


def _spawn_workers(system: ActorSystem) -> None:
    queues = system.supervisor("queues")
    queues.spawn(BacklogWorker("emails", shop.send_email), name="emails")
    queues.spawn(BacklogWorker("webhooks", shop.call_webhook, attempts=3), name="webhooks")
    queues.spawn(BacklogWorker("thumbnails", shop.do_nothing), name="thumbnails")


def _web_node(system: ActorSystem, folder: Path) -> None:
    system.spawn(ShardScanner(), name="scanner")
    _spawn_workers(system)
    system.spawn(TaskWorker([shop.checkout, shop.print_label]), name="functions")
    system.spawn(OutboxRelay(_outbox(folder)), name="relay")
    types = [shop.Auction, shop.Cart, shop.SupportChat]
    system.spawn(SpotHost(types, durable=True, sleep_after=10), name="spots")
    system.spawn(_Customers(), name="customers", tick=1)


def _batch_node(system: ActorSystem, folder: Path) -> None:
    system.spawn(ShardScanner(), name="scanner")
    queues = system.supervisor("queues")
    queues.spawn(BacklogWorker("exports", shop.export), name="exports")
    queues.spawn(BacklogWorker("newsletter", shop.do_nothing), name="newsletter")
    queues.spawn(BacklogWorker("reports", shop.do_nothing), name="reports")
    upkeep = system.supervisor("upkeep")
    logins = SqliteTable(folder / "app.db", "logins", created="at", unit="s")
    coupons = SqliteTable(folder / "app.db", "coupons", created="at", unit="s")  # which is missing
    shapes = [Shape("coupons", coupons, ttl=86400), Shape("logins", logins, ttl=3600)]
    upkeep.spawn(TtlExpirer(shapes, interval=10), name="ttl").tell(Tick())
    prices = Folder(folder / "prices", "*.json", shop.import_prices, settle=0)
    upkeep.spawn(CaptureSweeper(prices, idle_after=0), name="prices", tick=1)
    upkeep.spawn(shop.ExchangeRates(), name="exchange-rates", max_restarts=20, backoff=2)
