"""What is remembered of one shape's expired rows that could not be removed."""

from collections import Counter
from typing import Any, NamedTuple

import attrs

from ...stores.tables.shape import Removal, Scan

_RETRY_US = 3_600_000_000  # after which the rows that were refused are tried again
_MOST_REFUSED = 200_000  # that are remembered
UNDECIDED = (
    "a keep that is neither true nor false for them. Say what NULL means, as in "
    "coalesce(pinned, FALSE), and write NOT EXISTS in place of NOT IN"
)


class Span(NamedTuple):
    """Rows to scan again, which may have been waiting for other rows to go."""

    cursor: Any
    rows: int
    outcome: Removal  # as last seen


class Holdouts:
    """Decides what to try again, and when. It does no I/O.

    In a table whose rows refer to each other, a row can go only after those that refer to it. So
    when a walk over the table has removed any, the batches with such rows are visited again, in the
    opposite order, until a round removes none. A long chain would take a round for every few rows,
    so what a visit has freed is visited at once.
    """

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}
        self.reasons = Counter[str]()  # of the last whole walk
        self.unreadable = ""  # why some rows' times are, until a whole walk finds none
        self._reasons_so_far = Counter[str]()
        self._met_unreadable = False
        self._retry_at = 0
        self._this_round: list[Span] = []
        self._next_round: list[Span] = []
        self._freed: Span | None = None
        self._removed_any = False

    @property
    def next_visit(self) -> Span | None:
        return self._freed or (self._this_round[-1] if self._this_round else None)

    def begin_walk(self, now: int, *, try_all: bool) -> None:
        if try_all or not self.refused or now >= self._retry_at:
            self.refused, self._retry_at = {}, now + _RETRY_US
        self._this_round, self._next_round, self._freed = [], [], None
        self._reasons_so_far, self._removed_any = Counter[str](), False
        self._met_unreadable = False

    def note_doubts(self, scan: Scan) -> None:
        """Before `note`, for a batch that the walk sees for the first time."""
        self._reasons_so_far += Counter({UNDECIDED: scan.undecided})
        if scan.unreadable:
            self.unreadable, self._met_unreadable = scan.cause or "no cause is known", True
        elif scan.end is None and not self._met_unreadable:
            self.unreadable = ""

    def note(self, scan: Scan, removal: Removal) -> Removal:
        """Returns what to report. A row counts as protected once, when no visit is left for it."""
        if len(self.refused) < _MOST_REFUSED:
            self.refused.update(removal.refused)
        followed = self._freed
        self._freed = removal.freed and Span(removal.freed, max(removal.expired, 1), Removal())
        if followed:  # what stays of these is counted with its own batch
            return attrs.evolve(removal, protected=0, protected_by={})
        was_last = scan.end is None
        if self._this_round:
            self._this_round.pop()
            was_last = not self._this_round
        self._removed_any |= removal.expired > 0
        final = [] if removal.again else [removal]
        if removal.again:
            outcome = attrs.evolve(removal, rows=None)
            self._next_round.append(Span(removal.again, scan.examined, outcome))
        if was_last:
            spans, self._next_round = self._next_round, []
            if self._removed_any:
                self._this_round, self._removed_any = spans, False
            else:
                final += (span.outcome for span in spans)
        reasons = sum((Counter(each.protected_by) for each in final), Counter[str]())
        self._reasons_so_far += reasons
        if was_last and not self._this_round:
            self.reasons = self._reasons_so_far
        protected = sum(each.protected for each in final)
        return attrs.evolve(removal, protected=protected, protected_by=dict(reasons))
