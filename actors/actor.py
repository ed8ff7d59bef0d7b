"""The class that every actor derives from, the built-in ones too."""

from .runtime.supervision.actor import BaseActor
from .system import Context


class Actor(BaseActor):
    """Handles one message at a time, on its own thread. The `on_` methods may be `async`.

    A restart builds a new instance from the same constructor arguments. With attrs, the `init`
    fields are therefore settings, and the others are state. From `on_start` on, it has a `context`.

    Example:
        class Greeter(Actor):
            def on_receive(self, message):
                return f"Hello, {message}"

        system.spawn(Greeter()).ask("world")
    """

    __slots__ = ()
    context: Context
