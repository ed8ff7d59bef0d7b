"""examples/moles, played through a deploy and a kill."""

import contextlib
import json
import os
import subprocess
import sys

from helpers import ROOT, get, slow_on_each_store, until
from servers import free_port
from websockets.sync.client import connect

GAME = ROOT / "examples/moles"


@slow_on_each_store
def test_players_stay_connected_and_agree_on_the_score(store, new_system):
    spots, scores = new_system(clock=None).spots, {"ada": 0, "bo": 0}

    def start(name, release):
        port = free_port()
        words = [sys.executable, "-m", "uvicorn", "server:app", "--port", str(port)]
        given = {"TICKWRIGHT_STORE": store, "NODE": name, "RELEASE": release}
        node = stack.enter_context(subprocess.Popen(words, cwd=GAME, env=os.environ | given))
        stack.callback(node.kill)
        node.port = port
        until(lambda: get(f"http://127.0.0.1:{port}/"))
        return node

    def play(rounds):
        """Each strikes at every mole that it sees, twice, until it has its point."""
        for name in [*scores] * rounds:
            scores[name] += 1
            while boards[name]["scores"].get(name, 0) < scores[name]:
                for _ in range(2):
                    sockets[name].send(str(boards[name]["mole"]))
                boards[name] = json.loads(sockets[name].recv(20))
            for other, socket in sockets.items():
                while boards[other]["mole"] < boards[name]["mole"]:
                    boards[other] = json.loads(socket.recv(20))
                assert {"bo": 0} | boards[other]["scores"] == scores

    with contextlib.ExitStack() as stack:
        old = start("a", "first")
        with connect(f"ws://127.0.0.1:{old.port}/fields/garden/opener", proxy=None) as socket:
            socket.recv(20)
        url = f"ws://127.0.0.1:{start('b', 'second').port}/fields/garden"
        sockets = {it: stack.enter_context(connect(f"{url}/{it}", proxy=None)) for it in scores}
        boards = {name: json.loads(socket.recv(20)) for name, socket in sockets.items()}
        play(3)
        assert "streaks" not in boards["ada"]
        old.terminate()
        play(3)
        old.wait(20)
        play(1)
        assert (spots.locate("garden"), boards["ada"]["streaks"]) == ("b", {"ada": 1, "bo": 1})
        new = start("a", "second")
        spots.move("garden", "a")
        play(3)
        new.kill()
        play(3)
        assert spots.locate("garden") == "b"
        assert spots.ask("garden", "board")["scores"] == {"ada": 13, "bo": 13}
