"""The Lua scripts, and what kind of call each is."""

import functools
import hashlib
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

# Redis refuses these when it is full. The others go on, so that it can be drained.
NEED_ROOM = frozenset(
    {"set", "publish", "post", "forward", "load", "probe", "once set", "once publish"}
)

_HARMLESS = ("open", "void", "peek", "probe", "receipt", "retire")
_HARMLESS_ACTIONS = {
    "timers": ("get", "page", "count"),
    "queues": ("names", "count", "tenants"),
    "edit": ("read",),
    "upgrade": ("begin", "take", "put", "finish"),
    "steer": ("overview", "read", "paused", "allow"),
    "tasks": ("get", "queued", "ended", "dead", "cancelled", "history", "tidy"),
    "journals": ("read", "owners", "take", "forget"),
    "names": ("get", "due", "page"),
    "nodes": ("alive", "now"),
    "feeds": ("follow", "read"),
    "records": ("read", "spaces"),
    "spots": ("look", "holdings", "page"),
    "spot_data": ("logs", "read", "answers", "having", "page"),
}


class Script(NamedTuple):
    sha: str
    text: str


@functools.cache
def script_named(name: str) -> Script:
    """With "once " before its name, the script changes a receipt too."""
    text = _read(name.removeprefix("once "))
    if name.startswith("once "):
        flags, _, body = text.partition("\n")
        text = f"{flags}\nlocal function script()\n{body}\nend\n{_read('once')}"
    return Script(hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), text)


def may_come_late(name: str, args: Sequence[Any]) -> bool:
    """Whether the call does no harm by arriving after its sender has given up on it."""
    return name in _HARMLESS or args[0] in _HARMLESS_ACTIONS.get(name, ())


def _read(name: str) -> str:
    """With each `--use` line replaced by that file."""
    folder = "migrations" if name == "upgrade" else "redis/lua"
    text = (resources.files(__name__.rsplit(".", 2)[0]) / folder / f"{name}.lua").read_text()
    return re.sub(r"^--use (\w+)$", lambda use: _read(use[1]), text, flags=re.MULTILINE)
