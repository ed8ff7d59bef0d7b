"""A checkout that charges a card, waits for the bank's webhook, and refunds after three days.

    uvicorn checkout:app --app-dir examples
    curl -X POST "127.0.0.1:8000/orders/7?total=9.50"
    curl -X POST "127.0.0.1:8000/webhook?order=7&event=e1"
    tickwright task steps checkout:7 --queue orders

The file `ledger.txt` stands for the payment provider and the warehouse.
"""

import os
from datetime import timedelta
from decimal import Decimal

import attrs
from fastapi import FastAPI

from tickwright.actors import ActorSystem, TaskContext, TaskWorker, lifespan, task


@attrs.frozen
class Charge:
    id: str
    amount: Decimal


def note(line: str) -> None:
    with open("ledger.txt", "a") as ledger:
        print(line, file=ledger)


def charge_card(order: int, total: Decimal) -> Charge:
    """A crash in here runs it again, so give your provider the order as an idempotency key."""
    note(f"charged {total} for order {order}")
    return Charge(f"charge-{order}", total)


@task(queue="orders")
def checkout(context: TaskContext, order: int, total: Decimal) -> str:
    charge = context.step("charge", charge_card, order, total)
    try:
        context.receive("paid", timeout=timedelta(days=3))
    except TimeoutError:
        context.step("refund", note, f"refunded {charge.amount} of {charge.id}")
        return "refunded"
    context.step("ship", note, f"shipped order {order}")
    return "shipped"


system = ActorSystem(os.environ.get("TICKWRIGHT_STORE", "sqlite:///tickwright.db"))
app = FastAPI(lifespan=lifespan(system, lambda system: system.spawn(TaskWorker([checkout]))))


@app.post("/orders/{order}")
def place(order: int, total: Decimal) -> str:
    return system.enqueue(checkout.bind(order, total), id=f"checkout:{order}").id


@app.post("/webhook")
def webhook(order: int, event: str) -> bool:
    """The bank may send an event twice. False means that the checkout has ended."""
    return system.task(f"checkout:{order}", queue="orders").send("paid", id=event)
