"""A bounded queue of mail, with an unbounded lane for what must never be refused."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from ....messages import ActorStopped, MailboxFull, TickwrightError
from ....messages.locks import new_lock
from ..time.clock import Activity
from ..waiting.waits import Reply

Letter: TypeAlias = tuple[Any, Reply | None]
OVERFLOWS = ("block", "reject", "drop_oldest", "drop_newest")


class Mailbox:
    """Senders take the lock. The one reader pops without it, and takes it only to go idle."""

    def __init__(
        self,
        name: str,
        size: int,
        overflow: str,
        wake: Callable[[], None],
        announce_dead: Callable[[Letter, TickwrightError], Callable[[], None]],
        activity: Activity | None,
    ) -> None:
        self.size = size
        self.mail: deque[Letter] = deque()
        self.urgent: deque[Callable[[], object]] = deque()
        self.blocked: deque[tuple[Letter, Reply]] = deque()
        self.closed = False
        self._name = name
        self._overflow = overflow
        self._wake = wake
        self._announce_dead = announce_dead
        self._activity = activity
        self._idle = True
        self._ended = False
        self._lock = new_lock()

    def offer(self, letter: Letter) -> bool:
        """Accept the letter if there is room. This is all that most sends need."""
        with self._lock:
            if len(self.mail) >= self.size or self.closed or self.blocked:
                return False
            self.mail.append(letter)
            if self._idle:
                self._rouse()
            return True

    def put(self, letter: Letter) -> Reply | None:
        """Apply the overflow policy. A sender that must wait gets a `Reply`, answered on entry."""
        dropped = letter
        with self._lock:
            if not self.closed:
                if self._overflow == "block":
                    admitted = Reply()
                    self.blocked.append((letter, admitted))
                    self._admit()
                    return admitted
                if len(self.mail) < self.size or self._overflow == "drop_oldest":
                    dropped = self._pop() if len(self.mail) >= self.size else None
                    self.mail.append(letter)
                    self._rouse()
            if dropped is None:
                return None
            closed = self.closed
            error = self.stopped() if closed else self.full()
            finish = self._announce_dead(dropped, error)  # before a stop can end the subscribers
        finish()
        if closed or self._overflow == "reject":
            raise error
        return None

    def withdraw(self, letter: Letter, admitted: Reply) -> bool:
        """Take back a blocked letter, unless it has just got in."""
        with self._lock:
            for index, (_, waiting) in enumerate(self.blocked):
                if waiting is admitted:
                    del self.blocked[index]
                    break
            else:
                return False
        self._dead_letter(letter, self.full())
        return True

    def put_last(self, message: object) -> None:
        """Behind the mail, room or not. If it is closed, the message is of no use any more."""
        with self._lock:
            if not self.closed:
                self.mail.append((message, None))
                self._rouse()

    def put_urgent(self, action: Callable[[], object]) -> bool:
        """Have the reader call `action` ahead of the mail. False if there is no reader now."""
        with self._lock:
            if self._ended:
                return False
            self.urgent.append(action)
            self._rouse()
            return True

    def admit(self) -> None:
        with self._lock:
            self._admit()

    def rest(self, *, taking_mail: bool) -> bool:
        """The reader goes idle, unless more has come."""
        with self._lock:
            if self.urgent or (taking_mail and self.mail):
                return False
            self._idle = True
            if self._activity:
                self._activity.end()
            return True

    def close(self) -> None:
        """Accept no more mail, and turn away the senders that wait for room."""
        with self._lock:
            self.closed = True
            blocked = list(self.blocked)
            self.blocked.clear()
        for letter, admitted in blocked:
            self._dead_letter(letter, self.stopped())
            admitted.fail(self.stopped())

    def discard(self) -> int:
        """Turn the waiting mail into dead letters, and count it."""
        count = 0
        while (letter := self._pop()) is not None:
            self._dead_letter(letter, self.stopped())
            count += 1
        return count

    def disown(self) -> None:
        """In a forked child, where another thread may have held the lock."""
        self.closed, self._lock = True, new_lock()

    def end(self) -> None:
        with self._lock:
            self._ended = True

    def full(self) -> MailboxFull:
        return MailboxFull(f"the mailbox of {self._name!r} is full, at {self.size} messages")

    def stopped(self) -> ActorStopped:
        return ActorStopped(f"actor {self._name!r} takes no more mail: it was stopped, or failed")

    def _dead_letter(self, letter: Letter, error: TickwrightError) -> None:
        self._announce_dead(letter, error)()

    def _pop(self) -> Letter | None:
        try:
            return self.mail.popleft()
        except IndexError:  # the reader may have taken the last
            return None

    def _admit(self) -> None:
        while self.blocked and len(self.mail) < self.size:
            letter, admitted = self.blocked.popleft()
            self.mail.append(letter)
            self._rouse()
            admitted.answer()

    def _rouse(self) -> None:
        if self._idle:
            if self._activity:
                self._activity.begin()
            self._wake()
            self._idle = False  # last, so that after a `KeyboardInterrupt` the next sender wakes it
