"""The thread on which a store hears the wake-ups of other processes."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("tickwright")


def start_listening(run: Callable[[], None]) -> threading.Thread | None:
    """None if there is no thread to be had. Polling covers for it until the next `listen`."""
    thread = threading.Thread(target=run, name="tickwright-wakeups", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        log.warning("no wake-ups from other processes for now, only polling: %s", error)
        return None
    return thread
