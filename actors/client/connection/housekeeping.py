"""What the store needs now and then, whichever queues this node works on."""

import logging

from ....messages import StoreError, StoreUnavailable
from ....stores.enqueueing import tidy_names
from ...runtime.time.clock import ManualClock
from .link import StoreLink

log = logging.getLogger("tickwright")

_SECOND = 10**9
_MEND_EVERY = 10 * _SECOND
_LONGEST_PAUSE = 30 * _SECOND  # as others may add what expires sooner


class Housekeeping:
    """Removes old tasks and history, and restores declared timers and settings.

    A system's scanners and workers share one, and call it in their passes.
    """

    def __init__(self) -> None:
        self._tidy_at = self._mend_at = 0
        self._has_more = True  # a process may end before its first tick

    def step(self, link: StoreLink, *, ticked: bool) -> bool:
        """Returns whether there is more to do at once."""
        if not (ticked or self._has_more):
            return False
        now, self._has_more = link.clock.monotonic_ns(), False
        try:
            if ticked:
                link.declarations.restore(link.store)
            if ticked and now >= self._mend_at:
                link.store.queues.mend()
                self._mend_at = now + _MEND_EVERY
            if now >= self._tidy_at or isinstance(link.clock, ManualClock):
                self._tidy_at = now + _LONGEST_PAUSE
                if (wait := link.store.tasks.tidy()) is not None:
                    self._tidy_at = min(self._tidy_at, now + wait * 1000)
                    if wait <= 0:  # else it stays, as another actor may just have set it
                        self._has_more = True
                if tidy_names(link.store):
                    self._tidy_at, self._has_more = now, True
        except StoreUnavailable as error:  # the caller's own calls report an outage
            log.info("housekeeping is put off: %s", error)
        except StoreError as error:
            log.warning("housekeeping has failed: %s", error)
        return self._has_more
