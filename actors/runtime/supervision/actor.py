"""What the runtime asks of an actor."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import attrs


class BaseActor:
    """The hooks that the runtime calls. Subclass `Actor`, which also knows its context's type."""

    __slots__ = ("_arguments", "context")
    _is_built_in: ClassVar[bool] = False  # and so its own handlers get no middleware
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        actor = super().__new__(cls)
        object.__setattr__(actor, "_arguments", (args, kwargs))
        return actor

    def on_start(self) -> Any:
        """Runs before the first message, and again after each restart.

        If it raises the first time, so does `spawn`. Later, that counts as a failure.
        """

    def on_receive(self, message: Any) -> Any:
        """Handle a `message`, which may be a `Tick`. The result answers an `ask`.

        An exception goes to the asker. It also fails the actor, unless it is a `TickwrightError`
        and somebody has asked.
        """

    def on_pause(self, paused: bool) -> Any:
        """Runs after `Pause`, with `paused` true, and after `Resume`. Ticks pause by themselves."""

    def on_stop(self) -> Any:
        """Runs at the end of each instance that started, before a restart too."""

    def details(self) -> Mapping[str, Any]:
        """The actor's own figures, for `GetStats`. Any thread may call it, at any time."""
        return {}

    def running(self) -> Iterable[tuple[object, int]]:
        """Work that it runs on other threads, each with when it began in `monotonic_ns`.

        `health()` reports what has run for too long. Any thread may call it, at any time.
        """
        return ()


@attrs.frozen
class MethodCall:
    """The message that a proxy sends."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def bound_to(self, actor: BaseActor) -> Callable[[], Any]:
        return functools.partial(getattr(actor, self.name), *self.args, **self.kwargs)


def successor(actor: BaseActor) -> BaseActor:
    """A new instance, from the arguments that this one was made with."""
    kind, (args, kwargs) = type(actor), actor._arguments  # pyright: ignore[reportPrivateUsage]
    if "__attrs_attrs__" not in vars(kind):
        return kind(*args, **kwargs)
    # A converter gets the argument again, rather than what it has made of it.
    given = inspect.signature(kind.__init__).bind_partial(actor, *args, **kwargs).arguments
    settings = {
        field.alias: given[field.alias] if field.converter else getattr(actor, field.name)
        for field in attrs.fields(kind)
        if field.init and (field.alias in given or not field.converter)
    }
    return kind(**settings)
