"""A durable host's time as a member of the cluster: joining, and leaving in good order."""

from ....messages import InvalidValue
from ...access.presence import Role
from ...runtime.waits import Answered, Reply
from ..site import Site
from .keeper import Keeper

_DRAINING = 0.6  # of the time to stop; the rest is for saving what did not move


def begin_term(site: Site, checkpoint: float, lease: float) -> Reply:
    """Answered once the node has its name, or fails if another process keeps it."""
    link = site.context.link
    if link.spot_host:
        raise InvalidValue(f"a node has one durable SpotHost: add the types to {link.spot_host!r}")
    link.spot_host = site.context.name
    keeper = site.keeper = Keeper(site, checkpoint, lease)
    link.presence.begin(lease, Role(tuple(site.types.by_name)), keeper.poke, keeper.joined)
    return keeper.joined


def end_term(keeper: Keeper) -> None:
    """Move what can be moved, and release the rest. Blocks up to the shutdown's deadline."""
    context = keeper.context
    if keeper.joined.done and not keeper.joined.error and keeper.boot:
        for step, share in ((keeper.moves.drain, _DRAINING), (keeper.moves.release, 1)):
            keeper.later(step, done := Reply())
            Answered(done, (context.time_left or 0) * share).block()
    keeper.close()
    context.link.spot_host = ""
    # The boot ends, so that the others adopt whatever it still owns.
    keeper.presence.begin(None, Role(), lambda: None, None)
