"""What an outbox holds, and what its relay reports."""

import logging
from datetime import datetime

import attrs

from .events import Event


@attrs.frozen
class OutboxStats:
    """The committed calls that are `waiting` for a relay, and those that the store has `refused`.

    `oldest_age` is how many seconds ago the first waiting one was made.
    """

    waiting: int
    refused: int
    oldest_age: float


@attrs.frozen
class RefusedCall:
    """A call that is set aside in its outbox, under a `number`. `call` is its JSON, as stored."""

    number: int
    made_at: datetime
    reason: str
    call: str


@attrs.frozen
class RelayReport:
    """An `OutboxRelay`'s answer to `Tick`. With `more`, it has gone on by itself."""

    relayed: int
    refused: int
    more: bool


@attrs.frozen
class CallRefused(Event):
    """A call of an outbox could not be carried out, and is set aside there under this `number`."""

    log_level = logging.ERROR
    number: int
    reason: str
