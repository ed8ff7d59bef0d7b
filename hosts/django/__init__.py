"""Tickwright as a Django app. See docs/django.md."""

from typing import TYPE_CHECKING

from ...messages import lazy

if TYPE_CHECKING:
    from .backend import Backend
    from .node import manual_node, start
    from .project import outbox, system
    from .shapes import model_shape
else:
    __getattr__ = lazy.exports(
        __name__,
        Backend=".backend",
        manual_node=".node",
        model_shape=".shapes",
        outbox=".project",
        start=".node",
        system=".project",
    )

__all__ = ["Backend", "manual_node", "model_shape", "outbox", "start", "system"]
