"""What a visitor can do. The address names the target, and a form adds what was typed."""

from collections.abc import Mapping

from . import cluster, queues, tasks, timers
from .action import Action

ACTIONS: Mapping[str, Action] = {
    **queues.ACTIONS,
    **tasks.ACTIONS,
    **timers.ACTIONS,
    **cluster.ACTIONS,
}
