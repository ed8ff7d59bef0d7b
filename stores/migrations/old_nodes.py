"""Two versions don't run side by side, so no upgrade begins while an older node's lease is live."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ...messages import StoreMismatch
from ..contract.text import unescape

_LONGEST_WAIT = 60.0  # seconds
_BETWEEN_LOOKS = 0.25


class OldNode(NamedTuple):
    name: str
    until: int  # its lease's end


def outwait_old_nodes(store: object, begin: Callable[[], list[OldNode]], *, may_wait: bool) -> None:
    """`begin` starts the upgrade, unless it finds such nodes.

    It waits for the lease of one that has died. Raises `StoreMismatch` for one that renews it.
    """
    first, deadline = None, time.monotonic() + _LONGEST_WAIT
    while nodes := begin():
        first = first or set(nodes)
        is_over = not may_wait or time.monotonic() > deadline
        if running := [node.name for node in nodes if is_over or node not in first]:
            names = ", ".join(repr(unescape(name)) for name in sorted(running))
            raise StoreMismatch(
                f"{store} has an older format, and is in use by an older Tickwright: "
                f"stop the node {names}, and this version then upgrades it"
            )
        time.sleep(_BETWEEN_LOOKS)
