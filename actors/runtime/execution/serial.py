"""A job that runs again whenever it is asked for, and never twice at once."""

from collections.abc import Callable

from ....messages.locks import new_lock


class SerialJob:
    def __init__(
        self,
        name: str,
        submit: Callable[["SerialJob"], object],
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
        self._submitted = False
        self._lock = new_lock()

    def __str__(self) -> str:
        return self._name

    def running(self) -> list[tuple[object, int]]:
        """For `Actor.running`."""
        return [] if (began := self._began) is None else [(self, began)]

    def poke(self) -> None:
        if self._wanted:
            return
        try:
            with self._lock:
                active, self._wanted, self._active = self._active, True, True
                self._submitted |= not active
            if not active:
                self._submit(self)
        except BaseException:  # `KeyboardInterrupt`, in a call of the host's that woke us
            self._submit(self)
            raise

    def __call__(self) -> None:
        with self._lock:
            submitted, self._submitted = self._submitted, False
        if not submitted:  # a copy too many, from the above
            return
        self._wanted, self._began = False, self._now()
        try:
            self._job()
        finally:
            self._began = None
            with self._lock:
                again = self._active = self._submitted = self._wanted
            if again:
                self._submit(self)
