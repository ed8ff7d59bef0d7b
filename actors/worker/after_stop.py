"""Batches whose handlers run on after their worker has stopped.

No thread is left to renew such a lease. It is settled by the handler's own thread once that
returns, or else as the process exits. If neither happens it runs out, and the store has been told
that this is to cost no attempt.
"""

import logging

from ...messages import StoreError
from ...stores.contract.backlog import Action, Settlement
from ...stores.contract.store import Store
from ..actor import Context
from ..client.backlog import batches
from .leased_batch import LeasedBatch
from .lost_leases import finish_late

log = logging.getLogger("tickwright")

_EXIT_US = 1_000_000  # for which the handler may still run once the process has begun to exit


def settle_later(leased: LeasedBatch, context: Context) -> None:
    """Call it under the lock of `RunningKeys`, for a batch that hasn't ended."""
    batch, link = leased.batch, context.link

    def settle(outcome: Settlement) -> None:
        def send(store: Store) -> None:
            if batches.settle_one(store, leased.options.queue, outcome) is None and leased.ended:
                finish_late(store, leased)

        context.at_exit.pop(at_exit, None)
        try:
            link.calls.run(send)
        except StoreError as error:
            log.warning("%s stays leased until its lease runs out: %s", leased, error)

    def on_return() -> None:
        if leased.failed:
            log.warning("%s failed after its worker had stopped", leased, exc_info=leased.error)
        if leased.completed:
            settle(batches.settlement(batch, Action.ACK_ALL))
        elif leased.error and (
            batches.put_off_by(leased.error) is not None or batches.gives_up(leased.error)
        ):
            settle(batches.failure(batch, leased.error, 0))
        else:
            settle(batches.handing_back(batch))

    def at_exit() -> None:
        settle(batches.handing_back(batch, delay=_EXIT_US))

    leased.on_return = on_return
    context.at_exit[at_exit] = None
