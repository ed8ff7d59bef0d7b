"""The actor that takes children's outcomes to their parents, and parents' cancels to children."""

from collections.abc import Callable
from typing import Any

import attrs

from ...messages import StoreError, Tick
from ...stores.contract.journals import OUTCOMES
from ...stores.contract.wakeups import Missed, WakeUp, WorkReady
from ..actor import Actor
from ..client.connection.outage import Outage
from ..client.workflows.children import deliver_outcomes
from ..runtime.reminder import Reminder

_INTERVAL = 2.0  # seconds, for a wake-up that was missed


class _Due:
    pass


@attrs.define
class OutcomeCourier(Actor):
    _is_built_in = True
    _reminder: Reminder = attrs.field(init=False, repr=False)
    _outage: Outage = attrs.field(init=False, repr=False)
    _stop_listening: Callable[[], None] = attrs.field(init=False, repr=False)

    def on_start(self) -> None:
        context = self.context
        self._reminder = Reminder(context, _Due())
        self._outage = context.kept("outage", lambda: Outage(context))
        context.tick_by_default(_INTERVAL)
        self._stop_listening = context.link.wakeups.listen(self._hear)
        self._reminder.now()

    def on_receive(self, message: Any) -> None:
        if not isinstance(message, Tick):
            self._reminder.taken()
        context, store = self.context, self.context.link.store
        for partition in range(store.partitions):
            try:
                wait = deliver_outcomes(store, partition)
            except StoreError as error:
                self._reminder.by(self._outage.failed(error, partition))
                continue
            self._outage.worked(partition)
            if wait is not None and wait <= 0:
                self._reminder.now()
            elif wait is not None:
                self._reminder.by(context.clock.monotonic_ns() + wait * 1000)
        if isinstance(message, Tick) and not self._outage.lasts:
            context.skip_idle_ticks()

    def on_stop(self) -> None:
        self._stop_listening()
        self._reminder.cancel()

    def _hear(self, wakeup: WakeUp) -> None:
        if type(wakeup) is Missed or (type(wakeup) is WorkReady and wakeup.queue == OUTCOMES):
            self._reminder.now()
