"""The actor system, and the concerns that run on it."""

from .runtime.actor import Actor
from .runtime.clock import ManualClock
from .runtime.ref import ActorRef
from .runtime.supervisor import Supervisor
from .spots.host import SpotHost
from .spots.spot import Spot, every
from .system import ActorSystem

__all__ = [
    "Actor",
    "ActorRef",
    "ActorSystem",
    "ManualClock",
    "Spot",
    "SpotHost",
    "Supervisor",
    "every",
]
