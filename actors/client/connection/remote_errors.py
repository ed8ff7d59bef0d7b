"""A handler's exception on its way to an asker on another node."""

import builtins
import functools
from typing import Any

from ....messages import RemoteError
from ...runtime.mail.events import describe

# All that a name from another node can reach. A group can't be made without its members.
_BUILT_IN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in vars(builtins).values()
    if isinstance(kind, type) and issubclass(kind, Exception)
    if kind not in (Exception, ExceptionGroup, StopIteration)
}


def describe_raised(error: BaseException) -> tuple[str, str, str]:
    """Its type, its text, and the nearest built-in type that it derives from."""
    built_in = (kind for kind in type(error).__mro__ if _BUILT_IN.get(kind.__name__) is kind)
    return (*describe(error), next(built_in, Exception).__name__)


def raised_elsewhere(error_type: str, text: str, built_in: str) -> RemoteError:
    """From what `describe_raised` gave."""
    return _rebuild(f"{error_type}: {text}", error_type, built_in)


def _rebuild(text: str, error_type: str, built_in: str) -> RemoteError:
    return (_both(built_in) if built_in in _BUILT_IN else RemoteError)(text, error_type)


@functools.cache
def _both(built_in: str) -> type[RemoteError]:
    def initialize(self: RemoteError, text: str, error_type: str) -> None:
        self.args, self.error_type = (text,), error_type  # some built-in types want other arguments
        if isinstance(self, SyntaxError):
            self.msg = text  # which is what a traceback shows of one

    def reduce(self: RemoteError) -> tuple[Any, ...]:
        return _rebuild, (str(self), self.error_type, built_in)

    members = {"__init__": initialize, "__str__": Exception.__str__, "__reduce__": reduce}
    kind: Any = type(
        RemoteError.__name__,
        (RemoteError, _BUILT_IN[built_in]),
        members | {"__module__": RemoteError.__module__},
    )
    return kind
