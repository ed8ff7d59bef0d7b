"""Whack-a-mole for many players, on any number of nodes. It needs fastapi, uvicorn and websockets.

    RELEASE=first uvicorn --app-dir examples/moles server:app --port 8001
    uvicorn --app-dir examples/moles server:app --port 8002

Play on both ports. Then stop or kill the first node, and watch the game go on.
"""

import asyncio
import contextlib
import os
from pathlib import Path

import first
import second
from fastapi import FastAPI, WebSocket
from fastapi.responses import FileResponse

from tickwright.actors import ActorSystem, SpotHost, lifespan
from tickwright.messages import Missed

Field = first.Field if os.environ.get("RELEASE") == "first" else second.Field
store = os.environ.get("TICKWRIGHT_STORE", "sqlite:///moles.db")
system = ActorSystem(store, node=os.environ.get("NODE"))


async def setup(system):
    await system.spawn.aio(SpotHost([Field], durable=True, lease=2))


app = FastAPI(lifespan=lifespan(system, setup))


@app.get("/")
def page():
    return FileResponse(Path(__file__).with_name("index.html"))


@app.websocket("/fields/{field}/{player}")
async def play(socket: WebSocket, field: str, player: str):
    """The player's node need not be the field's."""

    async def show():
        async with system.spots.watch(field) as boards:
            await socket.send_json(await system.spots.ask.aio(field, "board", start=Field()))
            async for board in boards:
                if board == Missed():
                    board = await system.spots.ask.aio(field, "board")
                await socket.send_json(board)

    await socket.accept()
    showing = asyncio.create_task(show())
    try:
        async for mole in socket.iter_json():
            await system.spots.tell.aio(field, {"player": player, "mole": mole}, start=Field())
    finally:
        showing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await showing
