"""`examples/agent`, through a kill, a deploy and an erasure."""

import json
import os
import runpy
import socket
from datetime import UTC, datetime, timedelta

from helpers import ROOT, Process, get, slow_on_each_store, until
from servers import free_port
from websockets.sync.client import connect

from tickwright.actors import ManualClock

AGENT = ROOT / "examples/agent"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def say(chat, id, text, last):
    """Returns what came, up to the first event that has that field with that value."""
    chat.send(json.dumps({"id": id, "text": text}))
    events = [json.loads(chat.recv(30))]
    while last not in events[-1].items():
        events.append(json.loads(chat.recv(30)))
    return events


@slow_on_each_store
def test_the_agent(store, new_system, tmp_path, monkeypatch, stack):
    port, model_port, live = free_port(), free_port(), new_system(clock=None)
    model = stack(Process(AGENT / "model.py", model_port))
    monkeypatch.setenv("TICKWRIGHT_STORE", store)
    monkeypatch.setenv("MODEL_URL", f"http://127.0.0.1:{model_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    words = ["uvicorn", "service:app", "--app-dir", AGENT, "--port", port]
    with Process("-m", *words, env=os.environ) as server:
        until(lambda: is_listening(port) and is_listening(model_port))
        url = f"ws://127.0.0.1:{port}"
        acme, globex, initech = (
            stack(connect(f"{url}/{customer}/chats/1", proxy=None))
            for customer in ("acme", "globex", "initech")
        )
        events = say(acme, "1", "track 41 42", ("role", "agent"))
        tracked = "Noted: order 41 is on its way, order 42 is on its way"
        assert (
            "".join(it.get("token", "") for it in events).strip() == events[-1]["text"] == tracked
        )
        acme.send(json.dumps({"id": "1", "text": "track 41 42"}))
        for chat, order in (acme, 41), (globex, 51), (initech, 61):
            say(chat, "2", f"refund {order}", ("needs", "approval"))
        assert get(f"http://127.0.0.1:{port}/initech", "DELETE").startswith('{"spots":1,')
        server.kill()

    line = 'results = context.gather("tools"'
    source = (AGENT / "service.py").read_text()
    new_step = 'context.step("audit", print, "tools are used")\n        '
    (tmp_path / "service.py").write_text(source.replace(line, new_step + line))
    new = runpy.run_path(tmp_path / "service.py", run_name="service")
    clock = ManualClock(datetime.now(UTC))
    system = new["approve"].__globals__["system"] = new_system(clock=clock)
    new["setup"](system)
    clock.advance(timedelta(days=3))
    assert [spot.asleep for spot in system.spots.list()] == [True, True]
    assert new["approve"]("acme", "1", True)
    clock.advance(timedelta(days=5))
    said = {id: system.spots.ask(id, new["Chat"].recent.bind()) for id in ("acme/1", "globex/1")}
    assert [turn.text for turn in said["acme/1"]] == [
        *("track 41 42", tracked),
        *("refund 41", "Noted: order 41 is refunded"),
    ]
    assert said["globex/1"][-1].text == "That refund was not approved."

    assert new["forget"]("acme")["spots"] == 1
    live.transfer.export(tmp_path / "dump")
    dump = (tmp_path / "dump").read_text()
    assert "refund 51" in dump
    assert not any(it in dump for it in ("acme", "initech", "refund 41", "track", "refund 61"))
    model.kill()
    assert [line.removeprefix("billed: ") for line in model.stdout.read().splitlines()] == [
        "track 41 42",
        tracked.removeprefix("Noted: "),
        *("refund 41", "refund 51", "refund 61"),
        "order 41 is refunded",
    ]
