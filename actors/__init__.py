"""The actor system, and the concerns that run on it."""

from typing import TYPE_CHECKING

from ..messages import lazy
from .metrics import PrometheusCollector
from .runtime.actor import Actor
from .runtime.clock import ManualClock
from .runtime.ref import ActorRef
from .runtime.supervisor import Supervisor
from .scanner import ShardScanner
from .spots.host import SpotHost
from .spots.spot import Spot, every
from .system import ActorSystem
from .web import AsgiMiddleware, WsgiMiddleware, lifespan
from .worker.worker import BacklogWorker

if TYPE_CHECKING:
    from .capture.sweeper import CaptureSweeper
    from .ttl.expirer import TtlExpirer
else:  # these two bring the sources with them
    __getattr__ = lazy.exports(
        __name__, CaptureSweeper=".capture.sweeper", TtlExpirer=".ttl.expirer"
    )

__all__ = [
    "Actor",
    "ActorRef",
    "ActorSystem",
    "AsgiMiddleware",
    "BacklogWorker",
    "CaptureSweeper",
    "ManualClock",
    "PrometheusCollector",
    "ShardScanner",
    "Spot",
    "SpotHost",
    "Supervisor",
    "TtlExpirer",
    "WsgiMiddleware",
    "every",
    "lifespan",
]
