"""What is learnt of a task after its publish. The stores keep it as one text, and never look in.

To give a task a new field that changes as it runs:

1. Add it to `Notes`, with a default. After a release that takes a new `FORMAT`, as an older node
   would call such notes damaged.
2. Set it in `rules/backlog.py`. If a first attempt that succeeds must have it too, add it where a
   plain acknowledgement writes its notes: each dialect's `hot.py`, and `acknowledging.lua`.
3. Show it on `TaskInfo`, in `values/stored_tasks.py`.
4. Export and import it, in `transfer/task_lines.py`.
"""

import json
from enum import StrEnum
from typing import NamedTuple

MOST_ATTEMPTS = 10  # that are told of
_MOST_TRACEBACKS = 2


class Attempt(NamedTuple):
    """From its claim until its outcome was stored. One that has succeeded has no `error`."""

    node: str
    started_at: int
    ended_at: int
    error: str | None = None
    traceback: str | None = None


class Cause(StrEnum):
    """What a workflow waits for."""

    BACKOFF = "backoff"  # of a step
    TIME = "time"
    SIGNAL = "signal"
    CHILDREN = "children"


Ranges = tuple[int, int]  # from, and up to but without


class Notes(NamedTuple):
    """Most tasks have none until they end."""

    history: tuple[Attempt, ...] = ()  # oldest first
    progress: str | None = None  # JSON
    result: str | None = None  # JSON
    attempts: int | None = None  # that it has had, where its key doesn't tell: see `rules.backlog`
    is_placeholder: bool = False  # it has ended, and stays only until its batch's lease ends
    holds_key: bool = False  # as a dead letter
    # For `rules.workflows`
    has_journal: bool = False  # it may also have one without this, in its first run
    waits_for: tuple[Cause, ...] = ()  # as it last let go
    news: tuple[Cause, ...] = ()  # that has come while it ran
    signals: int = 0  # that were sent to it
    missing: tuple[tuple[str, tuple[Ranges, ...]], ...] = ()  # children, by their gather's token

    def after(self, attempt: Attempt) -> "Notes":
        history = [*self.history, attempt][-MOST_ATTEMPTS:]
        for index, older in enumerate(history[:-_MOST_TRACEBACKS]):
            history[index] = older._replace(traceback=None)
        return self._replace(history=tuple(history))

    def dump(self) -> str | None:
        """A plain acknowledgement writes the same by itself, in each store's own language."""
        if self == NO_NOTES:
            return None
        fields = zip(self._fields, self, NO_NOTES, strict=True)
        data = {name: value for name, value, default in fields if value != default}
        return json.dumps(data, separators=(",", ":"))


NO_NOTES = Notes()


def with_typed_waits(notes: Notes) -> Notes:
    """From fields that are as JSON has them. Raises `ValueError` or `TypeError`."""
    return notes._replace(
        waits_for=tuple(map(Cause, notes.waits_for)),
        news=tuple(map(Cause, notes.news)),
        signals=int(notes.signals),
        missing=tuple(
            (str(token), tuple((int(start), int(stop)) for start, stop in ranges))
            for token, ranges in notes.missing
        ),
    )


def load_notes(stored: str | None) -> Notes:
    """Damaged ones are kept, as the error of an attempt."""
    if not stored:
        return NO_NOTES
    try:
        notes = Notes(**json.loads(stored))
        notes = notes._replace(history=tuple(Attempt(*each) for each in notes.history))
        return with_typed_waits(notes) if notes.has_journal else notes
    except (ValueError, TypeError, RecursionError):
        return Notes((Attempt("", 0, 0, "the notes on this task are damaged", stored),))
