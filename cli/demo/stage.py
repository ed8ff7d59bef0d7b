"""The demo's processes, and what it prints."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.padding import Padding

from ...actors import ActorSystem
from ...messages import TickwrightError

Setup = Callable[[ActorSystem, Path], None]


class Node:
    """An OS process with its own `ActorSystem`, which takes its orders over a pipe."""

    def __init__(self, name: str, store: str, folder: Path, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, name, store, folder, setup), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def ask(self, actor: str, message: object) -> Any:
        """The actor's answer, or the exception that it raised."""
        try:
            self._pipe.send((actor, message))
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            raise TickwrightError(f"the demo's node {self.name} has died") from error

    def stop(self) -> None:
        self._pipe.close()
        self._process.join()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, name: str, store: str, folder: Path, setup: Setup) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, by closing the pipe
    logging.basicConfig(filename=folder / f"{name}.log")
    with ActorSystem(store, node=name) as system:
        setup(system, folder)
        while True:
            try:
                actor, message = pipe.recv()
            except (EOFError, OSError):
                return
            try:
                pipe.send(system.lookup(actor).ask(message))
            except Exception as error:
                pipe.send(error)


class Stage:
    def __init__(self, store: str, folder: Path) -> None:
        self.store = store
        self.folder = folder
        self.failures = 0
        self.console = Console(markup=False, highlight=False)
        self._nodes: list[Node] = []
        self._scenes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in self._nodes:
            node.stop()

    def node(self, name: str, setup: Setup) -> Node:
        self._nodes.append(node := Node(name, self.store, self.folder, setup))
        return node

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + 20
        while not condition():
            if time.monotonic() > deadline:
                raise TickwrightError(f"the demo waited in vain for {what}")
            time.sleep(0.01)

    def scene(self, title: str) -> None:
        self._scenes += 1
        self.console.print(f"\n{self._scenes}. {title}", style="bold cyan")

    def say(self, text: str) -> None:
        self.console.print(Padding.indent(text, 3))

    def check(self, passed: bool, text: str) -> None:
        self.failures += not passed
        mark, style = ("ok", "green") if passed else ("FAILED", "bold red")
        self.console.print(Padding.indent(f"{mark}: {text}", 3), style=style)
