"""The supervisor of the actors that one actor has spawned."""

from ....messages import ActorStopped, Escalated
from ..waiting.deadlocks import go_down_with
from .cell import STOP_TIMEOUT, Cell
from .ref import shut_down
from .registry import Registry
from .services import Services
from .supervisor import Host, Supervisor


class Children(Supervisor):
    """Each restarts by itself. One that spends its budget fails the parent."""

    def __init__(self, parent: Cell, host: Host) -> None:
        super().__init__(parent.name, "one_for_one", None, None)
        self._host = host
        self._cell = parent
        parent.family.end_children = self._end_all
        parent.family.children = self._tree

    def _running(self) -> Registry:
        if self._cell.ended.done:
            raise ActorStopped(f"actor {self._name!r} has ended, and can have no children")
        return self._host.registry()

    def _adopt(self, cell: Cell) -> None:
        cell.family.has_parent = True
        super()._adopt(cell)

    def _escalate(self, child: Cell | Supervisor, services: Services) -> None:
        assert isinstance(child, Cell)
        services.events.emit(Escalated(child.name, self._name))
        child.shut_down(services.scheduler.monotonic() + STOP_TIMEOUT, drain=False, failed=True)
        why = f"its child {child.name!r} spent its restart budget: {child.instances.last_error}"
        self._cell.fail(why, unless=lambda: child not in self._children)

    def _end_all(self) -> None:
        """On the parent's thread: last first, each after its mail."""
        parent, scheduler = self._cell, self._cell.services.scheduler
        with parent.services.lock:
            children = [child for child in self._children if isinstance(child, Cell)]
            self._children = []
        deadline, group = parent.deadline or scheduler.monotonic() + STOP_TIMEOUT, parent.down_with
        go_down_with(parent, [*group, *children])
        for child in reversed(children):
            parent.family.unwatch(child.family)  # the next instance knows nothing of it
            if not child.ended.done:
                shut_down(child, max(deadline - scheduler.monotonic(), 0))
                scheduler.answered(child.ended).block()
                parent.abandoned += child.ended.result().abandoned if parent.deadline else ()
        parent.down_with = group
