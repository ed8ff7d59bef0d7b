"""The write-ahead log's file: syncing it for many commits at once, and seeing it grow.

SQLite would sync each commit by itself, under the write lock. Here commits are not synced, and a
caller who must confirm one syncs the log afterwards. That covers all that any process has committed
before. The log's file has no locks, so unlike the database's it is safe to open and close.
"""

import contextlib
import io
import os
import sqlite3
import threading
from collections.abc import Generator

from ...messages import StoreUnavailable
from ...messages.locks import new_lock
from ..url import StoreUrl

MOST_BYTES = 4 << 20  # before a checkpoint. SQLite cuts it back to that as it begins anew.


class _Sync:
    """One, for all who have asked for it before it begins."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.has_ended = False
        self.error: OSError | None = None


class _Deferral(threading.local):
    is_on = is_owed = False


class LogFile:
    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._file: io.FileIO | None = None
        self._in_use = new_lock()
        self._next = _Sync()
        self._deferral = _Deferral()

    @property
    def is_long(self) -> bool:
        """For the holder of the writing connection."""
        file = self._file
        return file is not None and os.fstat(file.fileno()).st_size > MOST_BYTES

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def open(self, connection: sqlite3.Connection) -> None:
        """The file stays at its path for as long as that connection is open."""
        _, _, path = connection.execute("PRAGMA database_list").fetchall()[0]  # the main one
        if path:
            self._replace(io.FileIO(f"{path}-wal", "r+" if os.name == "nt" else "r"))

    def close(self) -> None:
        self._replace(None)

    def sync(self) -> None:
        """Returns once all commits so far are on the disk. Raises `StoreUnavailable`."""
        if not self._url.is_synced:
            return
        if self._deferral.is_on:
            self._deferral.is_owed = True
            return
        sync = self._next
        with sync.lock:
            if not sync.has_ended:
                self._carry_out(sync)
        if sync.error:
            raise StoreUnavailable(f"{self._url} can't be synced: {sync.error}")

    @contextlib.contextmanager
    def one_sync(self) -> Generator[None]:
        """This thread's syncs within it are made as one, at its end."""
        deferral = self._deferral
        deferral.is_on, deferral.is_owed = True, False
        try:
            yield
        finally:
            deferral.is_on = False
        if deferral.is_owed:
            self.sync()

    def _carry_out(self, sync: _Sync) -> None:
        with self._in_use:
            if self._next is sync:
                self._next = _Sync()
            try:
                if self._file is None:
                    raise OSError("it has been closed")
                getattr(os, "fdatasync", os.fsync)(self._file.fileno())
            except OSError as error:
                sync.error = error
            sync.has_ended = True

    def _replace(self, file: io.FileIO | None) -> None:
        with self._in_use:
            old, self._file = self._file, file
            if old:
                old.close()
