"""The actor system, and the concerns that run on it."""

from .capture.sweeper import CaptureSweeper
from .runtime.actor import Actor
from .runtime.clock import ManualClock
from .runtime.ref import ActorRef
from .runtime.supervisor import Supervisor
from .scanner import ShardScanner
from .spots.host import SpotHost
from .spots.spot import Spot, every
from .system import ActorSystem
from .ttl.expirer import TtlExpirer
from .worker.worker import BacklogWorker

__all__ = [
    "Actor",
    "ActorRef",
    "ActorSystem",
    "BacklogWorker",
    "CaptureSweeper",
    "ManualClock",
    "ShardScanner",
    "Spot",
    "SpotHost",
    "Supervisor",
    "TtlExpirer",
    "every",
]
