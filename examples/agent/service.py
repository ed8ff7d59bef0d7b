"""An AI agent with one durable spot for each conversation. It needs fastapi, uvicorn, websockets.

    python examples/agent/model.py
    uvicorn --app-dir examples/agent service:app
    python -m websockets ws://127.0.0.1:8000/acme/chats/7

Type {"id": "1", "text": "track 41 42"}, or "refund 41", which waits until you approve it:

    curl -X POST "127.0.0.1:8000/acme/chats/7/approval?granted=true"
    curl -X DELETE 127.0.0.1:8000/acme

A real service takes the customer from its sign-in, and not from the path.
"""

import asyncio
import json
import os
import urllib.request
from datetime import timedelta

import attrs
from fastapi import FastAPI, WebSocket

from tickwright.actors import (
    ActorSystem,
    Log,
    Spot,
    SpotHost,
    TaskContext,
    TaskWorker,
    lifespan,
    remote,
    task,
)
from tickwright.messages import Missed, TaskFinished

MODEL = os.environ.get("MODEL_URL", "http://127.0.0.1:8001")
system = ActorSystem(os.environ.get("TICKWRIGHT_STORE", "sqlite:///agent.db"))


@attrs.frozen
class Turn:
    role: str
    text: str


def ask_model(chat: str, turns: list[Turn]) -> tuple[str, list[dict[str, str]]]:
    """Streams its tokens to the chat's watchers. Returns its text, and the tools that it wants."""
    text, tools, prompt = "", [], json.dumps([attrs.asdict(turn) for turn in turns]).encode()
    with urllib.request.urlopen(MODEL, prompt, timeout=60) as events:
        for event in map(json.loads, events):
            if "token" in event:
                system.spots.broadcast(chat, event)
                text += event["token"]
            else:
                tools.append(event)
    return text.strip(), tools


@task(queue="tools")
def use_tool(tool: str, order: str) -> str:
    return f"order {order} is {'refunded' if tool == 'refund' else 'on its way'}"


def is_approved(context: TaskContext, chat: str) -> bool:
    context.step("ask for approval", system.spots.broadcast, chat, {"needs": "approval"})
    try:
        return context.receive("approval", timeout=timedelta(days=7))
    except TimeoutError:
        return False


@task(queue="llm")
def answer(context: TaskContext, chat: str, turns: list[Turn]) -> Turn:
    """Each call of the model is a step, so no kill or deploy pays for a finished one again."""
    while True:
        text, tools = context.step("model", ask_model, chat, turns)
        if not tools:
            return Turn("agent", text)
        if any(it["tool"] == "refund" for it in tools) and not is_approved(context, chat):
            return Turn("agent", "That refund was not approved.")
        results = context.gather("tools", [use_tool.bind(**it) for it in tools])
        turns = [*turns, Turn("tool", ", ".join(results))]


@attrs.define
class Chat(Spot):
    history: Log[Turn] = attrs.Factory(Log)
    answering: list[str] = attrs.Factory(list)  # the ids of its tasks, which run in order

    @remote
    def say(self, text: str) -> int:
        self.add(Turn("user", text))
        call = answer.bind(self.id, self.history.tail(20))
        self.answering.append(self.context.enqueue(call, key=self.id, reply="answer").id)
        return len(self.history)

    @remote
    def approve(self, granted: bool) -> bool:
        if self.answering:
            self.context.signal(self.answering[0], "approval", granted)
        return bool(self.answering)

    @remote
    def recent(self) -> list[Turn]:
        return self.history.tail(50)

    def on_message(self, message: TaskFinished) -> None:
        del self.answering[0]
        self.add(Turn("agent", "Sorry, that went wrong.") if message.error else message.result)

    def add(self, turn: Turn) -> None:
        self.history.append(turn)
        self.context.broadcast(attrs.asdict(turn))


def setup(system: ActorSystem) -> None:
    system.backlog.configure("llm", fair=True, tenant_running=4, tenant_rate=(600, 60))
    system.backlog.configure("tools", tenant_running=2)
    system.spawn(TaskWorker([answer, use_tool], concurrency=32))
    system.spawn(SpotHost([Chat], durable=True, sleep_after=300))


app = FastAPI(lifespan=lifespan(system, setup))


@app.websocket("/{customer}/chats/{chat}")
async def talk(socket: WebSocket, customer: str, chat: str) -> None:
    """A client that isn't sure of a message sends it again, with the same id."""
    id = f"{customer}/{chat}"

    async def show(events) -> None:
        async for event in events:
            await (show_history() if event == Missed() else socket.send_json(event))

    async def show_history() -> None:
        turns = await system.spots.ask.aio(id, Chat.recent.bind(), start=Chat(), tenant=customer)
        await socket.send_json({"history": [attrs.asdict(turn) for turn in turns]})

    await socket.accept()
    async with system.spots.watch(id) as events, asyncio.TaskGroup() as group:
        await show_history()
        showing = group.create_task(show(events))
        async for sent in socket.iter_json():
            call = Chat.say.bind(sent["text"])
            await system.spots.ask.aio(id, call, tenant=customer, message_id=sent["id"])
        showing.cancel()


@app.post("/{customer}/chats/{chat}/approval")
def approve(customer: str, chat: str, granted: bool) -> bool:
    return system.spots.ask(f"{customer}/{chat}", Chat.approve.bind(granted), tenant=customer)


@app.delete("/{customer}")
def forget(customer: str) -> dict[str, int]:
    return system.erase(tenant=customer)
