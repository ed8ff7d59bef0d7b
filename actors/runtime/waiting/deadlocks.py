"""Who waits for whom, among actors and spots alike."""

from collections.abc import Sequence
from typing import Protocol

from ....messages import Deadlock
from .waits import Reply

_LONGEST = 1000  # a chain that is followed; two askers can close a ring at the same moment


class Waiter(Protocol):
    """An actor or a spot: it handles nothing else while its handler waits for `awaits`."""

    awaits: Reply | None

    @property
    def title(self) -> str: ...


class GroupMember(Waiter, Protocol):
    """An actor, which may have to wait for others to stop before it restarts."""

    down_with: Sequence["GroupMember"]


def hand_to(target: Waiter, reply: Reply, asker: Waiter | None) -> None:
    """Note that `target` owes `asker` this reply. Raises `Deadlock` if it waits for the asker."""
    if asker is None:
        return
    reply.owed_to, reply.owed_by, asker.awaits = asker, target, reply
    link: Reply | None = reply
    for _ in range(_LONGEST):
        if link is None or link.done or (owing := link.owed_by) is None:
            return
        if owing is asker:
            asker.awaits = None
            raise Deadlock(f"{asker.title} would wait for itself, through {target.title}")
        link = owing.awaits


def go_down_with(cell: GroupMember, group: Sequence[GroupMember]) -> None:
    """It answers nobody before the whole group has stopped, and so none of the group."""
    cell.down_with = group
    for member in group:
        if member is not cell and (reply := member.awaits) and reply.owed_by is cell:
            reply.fail(is_down(cell))


def is_down(cell: Waiter) -> Deadlock:
    return Deadlock(f"{cell.title} restarts with its group, which waits for this handler")
