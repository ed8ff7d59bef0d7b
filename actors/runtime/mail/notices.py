"""Problems that a handler finds, and that no actor would know when to take back."""

import logging

from ..time.clock import Clock

log = logging.getLogger("tickwright")

_MOST = 20
_LASTS = 30 * 10**9


class Notices:
    """Each is logged once, and shows in `health()` until it hasn't been given for half a minute."""

    def __init__(self, clock: Clock) -> None:
        self._now = clock.monotonic_ns
        self._until: dict[str, int] = {}

    def give(self, text: str, *, seconds: float = 0, **fields: object) -> None:
        """It lasts for `seconds` longer. The `fields` are for the log."""
        current = self.current()
        if text not in current:
            if len(current) >= _MOST:
                return
            log.warning("%s", text, extra=fields)
        self._until[text] = self._now() + _LASTS + int(seconds * 1e9)

    def current(self) -> list[str]:
        now = self._now()
        for text, until in self._until.copy().items():
            if until <= now:
                self._until.pop(text, None)
        return list(self._until)

    def clear(self) -> None:
        self._until.clear()
