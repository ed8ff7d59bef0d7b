"""Every error that Tickwright raises."""

from typing import Any


class TickwrightError(Exception):
    """The base of them all. Raised while answering an `ask`, it refuses without a restart."""


class InvalidValue(TickwrightError, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidType(TickwrightError, TypeError):
    """An argument has a wrong type."""


class MailboxFull(TickwrightError):
    """A message was turned away or dropped, because there was no room for it."""


class ActorStopped(TickwrightError):
    """The actor, or its whole system, has stopped or is stopping."""


class ActorNotFound(TickwrightError, LookupError):
    """No running actor has that name."""


class AskTimeout(TickwrightError, TimeoutError):
    """No answer came in time. The message may still run."""


class Deadlock(TickwrightError):
    """The call would wait for something that can't happen until it returns."""


class HandlerExited(TickwrightError):
    """A handler raised `SystemExit` or the like, which would end the asker too. See `__cause__`."""


class Refused(TickwrightError):
    """A handler's own "no": its `reason`, with optional `data` for the asker."""

    def __init__(self, reason: str, data: Any = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.data = data


class SpotNotFound(TickwrightError, LookupError):
    """No spot has that id."""


class SpotExists(TickwrightError):
    """A spot already has that id."""


class SpotMoved(TickwrightError):
    """The spot left before it handled the message. Ask again where it is now."""


class RelocationError(TickwrightError):
    """A spot could not be captured, restored or moved. The text names the field or the cause."""


class StoreError(TickwrightError):
    """The store refused a call, or holds something that it shouldn't."""


class StoreUnavailable(StoreError):
    """The store did not answer in time. A write may or may not have happened."""


class StoreMismatch(StoreError):
    """The store has another format version or shard count, or is no Tickwright store."""


class ClaimLost(TickwrightError):
    """The batch's lease has ended, or another claim has taken over. Nothing was changed."""


class NodeNotFound(TickwrightError, LookupError):
    """No node of that name holds a lease."""


class NodeNameTaken(TickwrightError):
    """Another live process has this node's name."""


class RemoteError(TickwrightError):
    """A handler on another node raised. `error_type` is the name of the exception's class.

    If that is or derives from a built-in one, such as `KeyError`, this is an instance of it too.
    """

    def __init__(self, text: str, error_type: str = "") -> None:
        super().__init__(text)
        self.error_type = error_type


class SourceError(TickwrightError):
    """A host's table, folder or file could not be read or changed. The text names the cause."""


class DestinationUnavailable(TickwrightError):
    """Raise it from a capture to say that the file is not at fault, and should spend no attempt."""


class Forked(TickwrightError):
    """The actor or supervisor belongs to the process that this one was forked from."""


class TaskNotFound(TickwrightError, LookupError):
    """The backlog has no such task, or keeps it no longer."""


class TaskFailed(TickwrightError):
    """The task whose result was asked for is dead or cancelled. `info` is its `TaskInfo`.

    From a `gather`, and in a spot's `TaskFinished`, that is None.
    """

    def __init__(self, text: str, info: Any = None) -> None:
        super().__init__(text)
        self.info = info


class ChildDied(TickwrightError):
    """The child process of a task has crashed, exited or been killed. The text says which."""


class StepFailed(TickwrightError):
    """A workflow's `step` has failed for good, with this `error`, whose class is `error_type`."""

    def __init__(self, step: str, error: str, error_type: str = "") -> None:
        super().__init__(step, error, error_type)
        self.step = step
        self.error = error
        self.error_type = error_type

    def __str__(self) -> str:
        return f"step {self.step!r} has failed: {self.error}"
