"""The actors of one running system, and which of them is calling."""

import math

from ....messages import Deadlock
from ..waiting.waits import Reply
from .cell import Cell
from .services import Services


class Registry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.cells: dict[str, Cell] = {}  # in order of spawning; a failed one stays, for `health`
        self.closed = False
        self.inherited = False  # by a forked child, which has none of the threads
        self._ending: list[Cell] = []  # ended, with threads that may not have
        self._by_thread: dict[int | None, Cell] = {}
        if services.activity:
            services.activity.open(self)

    def add(self, cell: Cell) -> None:
        """Call it under the services' lock, once the cell has a thread."""
        self.cells.pop(cell.name, None)
        self.cells[cell.name] = self._by_thread[cell.driver.thread.ident] = cell

    def retire(self, cell: Cell) -> bool:
        """Take it off the list of running actors. Returns False if that has been done."""
        with self.services.lock:
            if cell in self._ending or cell.ended.done:
                return False
            ending = [cell]
            for old in self._ending:
                if old.driver.thread.is_alive():
                    ending.insert(-1, old)
                elif self._by_thread.get(old.driver.thread.ident) is old:
                    del self._by_thread[old.driver.thread.ident]
            self._ending = ending
            if not cell.given_up:
                del self.cells[cell.name]
            return True

    def disown(self) -> None:
        self.inherited = True
        for cell in (*self._ending, *self.cells.values()):
            cell.mailbox.disown()

    def all_cells(self) -> list[Cell]:
        with self.services.lock:
            return list(dict.fromkeys([*self._ending, *self.cells.values()]))

    def in_handler(self) -> bool:
        """Whether the caller is one of this system's handlers or subscribers."""
        services = self.services
        thread = services.scheduler.thread_id()
        return (
            any(cell.owns(thread) for cell in self.all_cells())
            or services.events.owns(thread)
            or services.coroutines.calling_handler() is not None
        )

    def calling_cell(self) -> Cell | None:
        """The actor that stands still while the calling code waits, if there is one."""
        thread = self.services.scheduler.thread_id()
        if (cell := self._by_thread.get(thread)) and cell.runs_on(thread):  # ids are used again
            return cell
        name = self.services.coroutines.calling_handler()
        return self.cells.get(name) if isinstance(name, str) else None

    def refuse_deadlock(self, caller: Reply, call: str) -> None:
        """For a call that waits for every handler."""
        coroutines = self.services.coroutines
        if self.in_handler():
            raise Deadlock(f"{call} waits for all handlers, so a handler can't call it")
        if coroutines.is_blocked_by(caller) and coroutines.used:
            raise Deadlock(f"{call} would block the loop that it waits for: use await {call}.aio")

    # The rest of what a `ManualClock` needs

    def next_deadline(self) -> int:
        return self.services.ticker.next_deadline()

    def fire(self, until: int) -> None:
        self.services.ticker.fire(until)

    def flush_events(self) -> None:
        self.services.events.flush(math.inf)

    def notice_wall_step(self) -> None:
        self.services.wall.look()
