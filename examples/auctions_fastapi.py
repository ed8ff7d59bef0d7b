"""Auctions whose countdowns outlive their worker.

uvicorn auctions_fastapi:app --workers 2
"""

import os

import attrs
from fastapi import FastAPI, HTTPException

from tickwright.actors import ActorSystem, AsgiMiddleware, Spot, SpotHost, every, lifespan
from tickwright.messages import Refused


@attrs.define
class Auction(Spot):
    tenths_left: int = 6000
    best: int = 0

    @every(0.1)
    async def count_down(self, tick):
        self.tenths_left = max(self.tenths_left - 1 - tick.skipped, 0)
        if not self.tenths_left:
            self.timers.cancel("count_down")

    async def on_message(self, bid):
        if bid is not None:
            if not self.tenths_left or bid <= self.best:
                raise Refused("too late, or too low")
            self.best = bid
        return {"best": self.best, "seconds_left": self.tenths_left / 10, "worker": os.getpid()}


def setup(system):
    system.spawn(SpotHost([Auction], durable=True))


system = ActorSystem(os.environ.get("TICKWRIGHT_STORE", "sqlite:///auctions.db"))
app = FastAPI(lifespan=lifespan(system, setup))
app.add_middleware(AsgiMiddleware, system=system, exclude=["/health"])


@app.get("/auctions/{name}")
async def look(name: str):
    return await system.spots.ask.aio(name, None, start=Auction())


@app.post("/auctions/{name}/{amount}")
async def bid(name: str, amount: int):
    try:
        return await system.spots.ask.aio(name, amount, start=Auction())
    except Refused as refusal:
        raise HTTPException(409, refusal.reason) from None


@app.get("/health")
async def health():
    return (await system.health.aio()).status
