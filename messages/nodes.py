"""Durable spots and the nodes that run them."""

from collections.abc import Mapping
from datetime import datetime

import attrs

from . import checks
from .control import ActorStats, Health
from .questions import Question
from .spots import SpotCommand


def _timeout(value: checks.Duration) -> float:
    return checks.seconds("timeout", value)


@attrs.frozen
class RelocateSpot(SpotCommand, Question[str]):
    """Move a durable spot to that node, or to the least loaded. Answered with the node's name.

    If the target has not taken it within `timeout`, it goes on where it is.
    """

    to: str | None = None
    timeout: float = attrs.field(default=5.0, converter=_timeout, kw_only=True)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.to is not None:
            checks.name("to", self.to)


@attrs.frozen
class DrainNode(Question["DrainReport"]):
    """Move all durable spots to other nodes, and take no new ones. Answered with `DrainReport`."""


@attrs.frozen
class UndrainNode(Question[None]):
    """Undo a `DrainNode`, so that the node takes spots again. Those that have moved stay away."""


@attrs.frozen
class DrainReport:
    """The `remaining` spots, which no other node would take, go on where they are."""

    moved: int
    remaining: int


@attrs.frozen
class SpotInfo:
    """A durable spot. Without a `node` it is `asleep`, or it is parked and `problem` says why."""

    id: str
    spot_type: str
    node: str | None
    epoch: int
    problem: str | None
    asleep: bool = attrs.field(default=False, kw_only=True, hash=False)
    tenant: str = attrs.field(default="", kw_only=True, hash=False)


@attrs.frozen
class SpotCount:
    """How many `spots` of a type a `node` has. Without one, they are `asleep` or else parked."""

    spot_type: str
    node: str | None
    asleep: bool
    spots: int


@attrs.frozen
class Supervised:
    """A supervisor with its `strategy`, or an actor with None. Either may have `children`."""

    name: str
    strategy: str | None
    children: tuple["Supervised", ...]


@attrs.frozen
class NodeInfo:
    """A live node, as of its last renewal a few seconds ago.

    `tree` is what its system supervises. `unwell_since` is when its `health` stopped being "ok".
    """

    name: str
    health: Health
    actors: Mapping[str, ActorStats]
    spot_types: tuple[str, ...]
    spots: int
    draining: bool
    tree: tuple[Supervised, ...] = attrs.field(default=(), kw_only=True, hash=False)
    unwell_since: datetime | None = attrs.field(default=None, kw_only=True, hash=False)
