"""What each page reads. Its template, of the same name, says how that looks."""

from collections.abc import Callable, Mapping

from ..look import Look, Page
from . import cluster, queues, task, tasks

PAGES: Mapping[str, Callable[[Look], Page]] = {
    "": queues.overview,
    "queues": queues.queues,
    "queue": queues.queue,
    "tasks": tasks.tasks,
    "task": task.task,
    "dead": tasks.dead,
    "timers": tasks.timers,
    "nodes": cluster.nodes,
    "spots": cluster.spots,
    "spot": cluster.spot,
    "outbox": cluster.outbox,
    "upkeep": cluster.upkeep,
}
