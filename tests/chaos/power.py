"""A power cut for a SQLite store: what was not synced is lost.

The offsets are those of https://sqlite.org/walformat.html.
"""

import contextlib
import os
import sqlite3
import struct
import subprocess

from .common import log

_WAL_HEADER, _FRAME_HEADER = 32, 24


def _read_index(index):
    """The log's salt, its page size, its last committed frame and its last checkpointed one."""
    (page_size, frames), (checkpointed,) = (
        struct.unpack_from("=HI", index, 14),
        struct.unpack_from("=I", index, 96),
    )
    return index[32:40].hex(), page_size, frames, checkpointed


def log_syncs():
    """While the file `power.watch` is there."""
    sync, index = os.fdatasync, []  # never closed, as that would drop this process's locks

    def logged(descriptor):
        if not os.path.exists("power.watch"):
            return sync(descriptor)
        index.extend([] if index else [os.open("store.db-shm", os.O_RDONLY)])
        salt, _, frames, _ = _read_index(os.pread(index[0], 100, 0))
        sync(descriptor)
        return log("synced", salt, frames)

    os.fdatasync = logged


def lose_the_unsynced(folder, syncs):
    """Takes `store.db` back to the last of these `syncs`. Returns how many frames that loses."""
    (disk := folder / "disk").mkdir(exist_ok=True)
    path, names = folder / "store.db", ["store.db", "store.db-wal", "store.db-shm"]
    with contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as live:
        live.execute("BEGIN IMMEDIATE")
        subprocess.run(["cp", *names, disk], cwd=folder, check=True)  # which keeps our locks
        live.execute("ROLLBACK")
        salt, page_size, frames, checkpointed = _read_index((disk / names[2]).read_bytes())
        kept = max([checkpointed, *(last for its_salt, last in syncs if its_salt == salt)])
        os.truncate(disk / names[1], _WAL_HEADER + kept * (_FRAME_HEADER + page_size))
        (disk / names[2]).unlink()
        with contextlib.closing(sqlite3.connect(disk / names[0])) as recovered:
            recovered.backup(live)
    return frames - kept
