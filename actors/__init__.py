"""The actor system, and the concerns that run on it."""

from typing import TYPE_CHECKING

from ..messages import lazy
from .actor import Actor
from .client.backlog.backlog import Backlog
from .client.calls.call import Call
from .client.spots.spots import Spots
from .client.tasks.context import TaskContext
from .client.tasks.definitions import task
from .client.tasks.refs import TaskRef
from .client.timers.timers import Timers
from .runtime.supervision.ref import ActorRef
from .runtime.supervision.supervisor import Supervisor
from .runtime.time.clock import ManualClock
from .scanner import ShardScanner
from .system import ActorSystem, Context
from .worker.worker import BacklogWorker

if TYPE_CHECKING:
    from ..hosts.metrics import PrometheusCollector
    from ..hosts.web import AsgiMiddleware, WsgiMiddleware, lifespan
    from .capture.sweeper import CaptureSweeper
    from .client.outbox.outbox import Outbox
    from .client.spots.log import Log
    from .client.spots.remote import remote
    from .client.spots.spot_types import transient
    from .relay.relay import OutboxRelay
    from .spots.host import SpotHost
    from .spots.spot import Spot, every
    from .tasks.worker import TaskWorker
    from .ttl.expirer import TtlExpirer
else:
    __getattr__ = lazy.exports(
        __name__,
        # Many services need none of these, and they take a while to import.
        Outbox=".client.outbox.outbox",
        OutboxRelay=".relay.relay",
        Spot=".spots.spot",
        SpotHost=".spots.host",
        transient=".client.spots.spot_types",
        every=".spots.spot",
        Log=".client.spots.log",
        remote=".client.spots.remote",
        CaptureSweeper=".capture.sweeper",
        TaskWorker=".tasks.worker",
        TtlExpirer=".ttl.expirer",
        # These belong to the layer above, and programs import them from here.
        AsgiMiddleware="..hosts.web",
        PrometheusCollector="..hosts.metrics",
        WsgiMiddleware="..hosts.web",
        lifespan="..hosts.web",
    )

__all__ = [
    "Actor",
    "ActorRef",
    "ActorSystem",
    "AsgiMiddleware",
    "Backlog",
    "BacklogWorker",
    "Call",
    "CaptureSweeper",
    "Context",
    "Log",
    "ManualClock",
    "Outbox",
    "OutboxRelay",
    "PrometheusCollector",
    "ShardScanner",
    "Spot",
    "SpotHost",
    "Spots",
    "Supervisor",
    "TaskContext",
    "TaskRef",
    "TaskWorker",
    "Timers",
    "TtlExpirer",
    "WsgiMiddleware",
    "every",
    "lifespan",
    "remote",
    "task",
    "transient",
]
