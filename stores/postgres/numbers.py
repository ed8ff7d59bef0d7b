"""Keeps the sequence `numbers` up with the clock.

Task ids, fences and the order of a key's entries come from it. A standby that was promoted may lag
behind numbers that were given out, and a logical copy has no sequence at all. But fewer than a
million are drawn in a second, so the time in microseconds is above all that any server has given.
"""

from .transaction import PostgresTransaction

# It is set only when it is this far behind, so that those who draw meanwhile never get past the
# new value. That would take it back.
_MARGIN = 100_000
_IS_BEHIND = f"last_value < %(now)s - {_MARGIN}"


def keep_up_with_clock(transaction: PostgresTransaction) -> None:
    """First in a transaction. It needs no round trip of its own."""
    lock = f"pg_advisory_xact_lock({transaction.lock_number('numbers')})"
    transaction.read_clock()
    transaction.ask("SAVEPOINT numbers")
    transaction.ask(f"SELECT {lock} FROM numbers WHERE {_IS_BEHIND}")
    transaction.ask(f"SELECT setval('numbers', %(now)s) FROM numbers WHERE {_IS_BEHIND}")
    transaction.ask("ROLLBACK TO numbers")  # which frees the lock, and leaves the sequence as it is
    transaction.ask("RELEASE numbers")
