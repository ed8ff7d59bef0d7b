"""The actor system, and the concerns that run on it."""

from .capture.sweeper import CaptureSweeper
from .metrics import PrometheusCollector
from .runtime.actor import Actor
from .runtime.clock import ManualClock
from .runtime.ref import ActorRef
from .runtime.supervisor import Supervisor
from .scanner import ShardScanner
from .spots.host import SpotHost
from .spots.spot import Spot, every
from .system import ActorSystem
from .ttl.expirer import TtlExpirer
from .web import AsgiMiddleware, WsgiMiddleware, lifespan
from .worker.worker import BacklogWorker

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
