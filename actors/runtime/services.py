"""What the actors of one running system share."""

import math
import threading
from typing import TYPE_CHECKING

from ...messages import Deadlock
from .clock import Activity, Clock, ManualClock
from .coroutines import Coroutines
from .deadlocks import Waiter
from .events import Events
from .ticker import Ticker
from .waits import Reply
from .wall import WallWatch

if TYPE_CHECKING:
    from .cell import Cell


class _OnThread(threading.local):
    cell: "Cell | None" = None


class Services:
    def __init__(self, node: str, clock: Clock, events: Events) -> None:
        self.node = node
        self.clock = clock
        self.events = events
        self.cells: dict[str, Cell] = {}  # in order of spawning; a failed one stays, for `health`
        self.ending: list[Cell] = []  # ended, with threads that may not have
        self.lock = threading.RLock()
        self.closed = self.inherited = False
        self.on_thread = _OnThread()
        self.in_turn: dict[object, Waiter] = {}  # the spots that are running, by thread id or task
        self.ticker = Ticker(threaded=not isinstance(clock, ManualClock))
        self.next_deadline = self.ticker.next_deadline
        self.fire = self.ticker.fire
        self.wall = WallWatch(clock, self.ticker)
        self.notice_wall_step = self.wall.look
        self.activity = Activity(clock, self) if isinstance(clock, ManualClock) else None
        self.coroutines = Coroutines(self.activity)

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        self.inherited = True
        for cell in (*self.ending, *self.cells.values()):
            cell.mailbox.disown()

    def all_cells(self) -> "list[Cell]":
        with self.lock:
            return list(dict.fromkeys([*self.ending, *self.cells.values()]))

    def in_handler(self) -> bool:
        """Whether the caller is one of this system's handlers or subscribers."""
        thread = threading.get_ident()
        return (
            any(cell.owns(thread) for cell in self.all_cells())
            or self.events.owns(thread)
            or self.coroutines.calling_handler() is not None
        )

    def calling_cell(self) -> "Cell | None":
        """The actor that stands still while the calling code waits, if there is one."""
        cell = self.on_thread.cell
        if cell is None and isinstance(name := self.coroutines.calling_handler(), str):
            return self.cells.get(name)
        return cell

    def blocks_handlers(self, caller: Reply) -> bool:
        return self.coroutines.is_blocked_by(caller)

    def refuse_deadlock(self, caller: Reply, call: str) -> None:
        """For a call that waits for every handler."""
        if self.in_handler():
            raise Deadlock(f"{call} waits for all handlers, so a handler can't call it")
        if self.blocks_handlers(caller) and self.coroutines.used:
            raise Deadlock(f"{call} would block the loop that it waits for: use await {call}.aio")

    def flush_events(self) -> None:
        self.events.flush(math.inf)
