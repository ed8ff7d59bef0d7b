"""Batches whose handlers run on after their worker has stopped.

No thread is left to renew such a lease. It is settled by the handler's own thread once that
returns, or else as the process exits. If neither happens it runs out, and the store has been told
that this is to cost no attempt.
"""

import logging

from ...messages import StoreError
from ...stores.contract import Action, Settlement
from ..access import batches
from ..access.link import StoreLink
from .flight import Flight

log = logging.getLogger("tickwright")

_EXIT_US = 1_000_000  # for which the handler may still run once the process has begun to exit


def see_out(flight: Flight, link: StoreLink) -> None:
    """Call it under the floor's lock, for a flight that hasn't landed."""
    batch = flight.batch

    def settle(outcome: Settlement) -> None:
        link.at_exit.discard(at_exit)
        try:
            link.run(lambda store: store.backlog.settle(flight.name[0], [outcome]))
        except StoreError as error:
            log.warning("%s stays leased until its lease runs out: %s", flight, error)

    def on_return() -> None:
        if flight.failed:
            log.warning("%s failed after its worker had stopped", flight, exc_info=flight.error)
        if flight.completed:
            settle(batches.settlement(batch, Action.ACK_ALL))
        else:
            settle(batches.handing_back(batch))

    def at_exit() -> None:
        settle(batches.handing_back(batch, delay=_EXIT_US))

    flight.on_return = on_return
    link.at_exit.add(at_exit)
