"""Entries and dead letters, as the scripts have them. See lua/ended.lua."""

import struct

from ..contract.store import LAST_US, ClaimedEntry, DeadEntry
from ..contract.text import from_bytes

# A position is a whole double, and is read here as its eight bytes.
POSITION = struct.Struct(">q")
_ENTRY = struct.Struct(">qddh")
_HEAD = _ENTRY.size
_LAST = float(LAST_US)  # it is slow to compare a float with a big integer
_DEAD = struct.Struct(">ddI")


def dead_entry(lane: int, record: bytes) -> DeadEntry:
    ref, died_at, attempts = _DEAD.unpack_from(record)
    key, error, entry = record[_DEAD.size :].split(b"\t\t\n", 2)
    _, set_at, due_at, body = entry_of(entry)
    death = (int(died_at), attempts, from_bytes(error))
    return DeadEntry(
        (int(ref), lane), from_bytes(key), set_at, due_at, *death, body, priority_of(entry)
    )


def priority_of(raw: bytes) -> int:
    return _ENTRY.unpack_from(raw.ljust(_ENTRY.size, b"\0"))[3]


def entry_of(raw: bytes) -> ClaimedEntry:
    position, set_at, due_at, _ = _ENTRY.unpack_from(raw.ljust(_HEAD, b"\0"))
    if len(raw) < _HEAD or not (0.0 <= set_at <= _LAST and 0.0 <= due_at <= _LAST):
        return ClaimedEntry(position, 0, 0, f"\n{from_bytes(raw)}")  # damaged, so it won't decode
    return ClaimedEntry(position, int(set_at), int(due_at), from_bytes(raw[_HEAD:]))
