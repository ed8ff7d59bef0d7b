"""A job that runs again whenever it is asked for, and never twice at once."""

import threading
from collections.abc import Callable


class Strand:
    def __init__(
        self,
        name: str,
        submit: Callable[["Strand"], object],
        job: Callable[[], None],
        now: Callable[[], int] = int,
    ) -> None:
        self._name = name
        self._submit = submit
        self._job = job
        self._now = now
        self._began: int | None = None
        self._wanted = False
        self._active = False
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._name

    def running(self) -> list[tuple[object, int]]:
        """For `Actor.running`."""
        return [] if (began := self._began) is None else [(self, began)]

    def poke(self) -> None:
        if not self._wanted:
            with self._lock:
                self._wanted, active, self._active = True, self._active, True
            if not active:
                self._submit(self)

    def __call__(self) -> None:
        self._wanted, self._began = False, self._now()
        try:
            self._job()
        finally:
            self._began = None
            with self._lock:
                again = self._active = self._wanted
            if again:
                self._submit(self)
