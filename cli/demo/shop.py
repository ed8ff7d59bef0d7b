"""A made-up shop's background work, for the dashboard's demonstration. Some of it fails."""

import json
import random
import time
from pathlib import Path
from typing import Any

import attrs

from ...actors import Actor, Log, Spot, TaskContext, every, remote, task
from ...messages import Batch, Entry, GiveUp, RetryAfter, SpotTick

TENANTS = {"acme": 8, "globex": 4, "initech": 2, "umbrella": 1, "hooli": 1}  # and their weights
EXPORT_PAGES = 40


def traffic(seconds: float) -> list[Entry]:
    """What the shop's customers cause in so long, on average."""

    def tenants(a_second: float) -> list[str]:
        count = int(a_second * seconds + random.random())
        return random.choices(list(TENANTS), list(TENANTS.values()), k=count)

    def email(tenant: str) -> Entry:
        user = random.randrange(1000, 9999)
        host = "mail.invalid" if random.random() < 0.002 else f"{tenant}.example"
        payload = {"to": f"user{user}@{host}", "template": random.choice(["receipt", "welcome"])}
        return Entry("emails", f"user:{user}", payload, tenant=tenant)

    def webhook(tenant: str) -> Entry:
        order = random.randrange(10_000, 99_999)
        payload = {"event": "order.paid", "order": order}
        headers = {"request": f"{random.getrandbits(32):08x}"}
        return Entry("webhooks", f"order:{order}", payload, tenant=tenant, headers=headers)

    def thumbnail(tenant: str) -> Entry:
        return Entry("thumbnails", f"photo:{random.randrange(10**6)}", [200, 800], tenant=tenant)

    return [*map(email, tenants(4)), *map(webhook, tenants(2)), *map(thumbnail, tenants(1))]


def send_email(batch: Batch) -> None:
    for each in batch:
        if each.payload["to"].endswith(".invalid"):
            raise GiveUp("550 no such mailbox")
        batch.done(each, result={"accepted": True})


def call_webhook(batch: Batch) -> None:
    if batch.tenant == "hooli" and random.random() < 0.4:
        raise ConnectionError("hooks.hooli.example answered 502 Bad Gateway")
    if random.random() < 0.03:
        raise TimeoutError("no answer within 10 s")


def do_nothing(batch: Batch) -> None:
    """For the work whose outcome nobody looks at."""


def export(batch: Batch) -> None:
    for each in batch:
        for page in range(each.progress["page"] if each.progress else 0, EXPORT_PAGES):
            if batch.lost or batch.stopping:
                raise RetryAfter(0)
            time.sleep(0.5)
            batch.progress(each, {"page": page + 1, "of": EXPORT_PAGES})
        batch.done(each, result={"file": f"{batch.key}.csv"})


def import_prices(path: Path) -> None:
    json.loads(path.read_bytes())


def charge(order: int) -> dict[str, int]:
    time.sleep(0.3)
    if order % 10 == 3:
        raise GiveUp("the card has expired")
    return {"cents": order % 90 * 100 + 99}


@task(queue="labels", name="print_label")
def print_label(order: int, parcel: int) -> str:
    time.sleep(0.2)
    return f"label-{order}-{parcel}.pdf"


@task(queue="orders", name="checkout")
def checkout(context: TaskContext, order: int) -> str:
    context.step("reserve", time.sleep, 0.1)
    context.step("charge", charge, order)
    labels = context.gather("labels", [print_label.bind(order, parcel) for parcel in range(3)])
    context.receive("picked up", timeout=3 * 86400)
    return f"shipped {len(labels)} parcels"


@attrs.define
class SupportChat(Spot):
    history: Log[str] = attrs.field(factory=Log[str])

    @remote
    def say(self, text: str) -> None:
        self.history.append(text)


@attrs.define
class Auction(Spot):
    price: int = 100

    @every(2)
    def raise_price(self, tick: SpotTick) -> None:
        self.price += random.randrange(5)


@attrs.define
class Cart(Spot):
    items: list[str] = attrs.field(factory=list[str])


@attrs.define
class Raffle(Spot):
    """No node of today's shop knows it."""

    tickets: int = 12


class ExchangeRates(Actor):
    def on_start(self) -> None:
        self.context.ref.tell("fetch")

    def on_receive(self, message: Any) -> None:
        raise ConnectionResetError("the rates feed hung up")
