"""One batch of an outbox, from its turns to its deletion. `stores/outbox/table.py` says why."""

from collections.abc import Callable

from ...messages import CallRefused, InvalidValue, MailboxFull, StoreError, StoreUnavailable
from ...stores.contract import text
from ...stores.enqueueing import Relayed, apply_calls
from ...stores.outbox.table import ROWS_A_BATCH, CallRow, OutboxTable
from ..client.connection.link import StoreLink
from ..client.outbox import rows as outbox_rows
from ..client.outbox.rows import CallTime

_MAX_REASON = 2000  # characters

# For so long a deleted batch is still known. A relay may have been frozen with that batch in hand,
# so the store refuses a call that is half as old.
_RECEIPT_US = 7 * 86_400_000_000


class Courier:
    """Its methods raise `StoreError` and `SourceError`, and may then be called again."""

    def __init__(
        self, table: OutboxTable, link: StoreLink, on_refusal: Callable[[CallRefused], None]
    ) -> None:
        self.name = link.scheduler.new_id(12)  # as a sender: see `stores/relayed.py`
        self._table = table
        self._link = link
        self._on_refusal = on_refusal
        self._last_turn = 0
        self._receipts: dict[str, int] = {}  # that the store has for senders, and may soon forget

    def begin_batch(self) -> None:
        after, self._last_turn = self._last_turn, self._last_turn + ROWS_A_BATCH
        try:
            self._table.give_turns(self.name, after)
        except BaseException:
            # It may yet land, after a later batch. Its lower turns would then pass for repeats.
            self.name = self._link.scheduler.new_id(12)
            raise

    def finish_batch(self, *, of_others: bool) -> int:
        """Carry out the rows that have a turn. Returns how many took effect."""
        valid_until = self._link.store.relayed.now() + _RECEIPT_US // 2  # before the rows are read
        rows = self._table.under_way()
        if not rows or not (of_others or rows[0].relay == self.name):
            return 0
        now = CallTime.by(self._link.clock)
        calls: list[tuple[CallRow, Relayed]] = []
        for row in rows:
            try:
                calls.append((row, outbox_rows.load(row.call, row.age, now)))
            except InvalidValue as error:
                self._set_aside(row, error)
        count = self._apply(calls, valid_until) if calls else 0
        self._table.delete(rows)
        self._receipts[rows[0].relay] = rows[-1].turn
        return count

    def retire(self) -> None:
        """Let the store forget the receipts of the batches that are deleted."""
        for sender, last in list(self._receipts.items()):
            for partition in range(self._link.store.partitions):
                self._link.store.relayed.retire(partition, [(sender, last)], _RECEIPT_US)
            del self._receipts[sender]

    def _apply(self, calls: list[tuple[CallRow, Relayed]], valid_until: int) -> int:
        """A refused row is set aside before any later one is sent, whose receipt would cover it."""
        store, (first, _) = self._link.store, calls[0]
        try:
            apply_calls(store, first.relay, [(row.turn, call) for row, call in calls], valid_until)
        except StoreUnavailable:
            raise
        except (StoreError, InvalidValue, MailboxFull) as error:
            store.probe()  # raises if it would refuse any other call too
            if len(calls) > 1:
                halves = (calls[: len(calls) // 2], calls[len(calls) // 2 :])
                return sum(self._apply(half, valid_until) for half in halves)
            self._set_aside(first, error)
            return 0
        return len(calls)

    def _set_aside(self, row: CallRow, error: Exception) -> None:
        reason = text.escape(str(error)[:_MAX_REASON])
        if self._table.set_aside(row, reason):
            self._on_refusal(CallRefused(row.id, reason))
