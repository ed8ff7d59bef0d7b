"""What an action is made of."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...actors import ActorSystem
from ..look import Look
from ..visit import Fields
from ..words import counted, quoted

_NARROWED_BY = {
    "group": "error",
    "key": "key",
    "prefix": "keys that begin with",
    "tenant": "tenant",
}


class Question(NamedTuple):
    """What an action would do. `bounds` keep it to what has been counted here.

    With an `objection`, or a `count` of 0, it can't be done.
    """

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    warning: str
    subject: str = ""
    bounds: Mapping[str, object] | None = None
    objection: str = ""


class Action(NamedTuple):
    """`run` returns how many it did that to. With `ask`, a page asks first.

    The texts are formats. They may have a field of the target, `count` with the `noun`, and `where`
    for its key, tenant and queue.
    """

    run: Callable[[ActorSystem, Fields], int]
    done: str
    not_done: str = "Nothing was left to do {where}."
    noun: str = "task"
    ask: Callable[[Look], Question | None] | None = None
    proposal: str = ""
    still_holds: Callable[[ActorSystem, Fields], bool] | None = None  # or `done` is told no more

    def outcome(self, target: Fields, count: int) -> str:
        return self.in_words(self.done if count else self.not_done, target, count)

    def in_words(self, text: str, target: Fields, count: int) -> str:
        words = defaultdict(lambda: "…", {name: quoted(value) for name, value in target.items()})
        narrowed = (
            f"of the {label} {words[name]} "
            for name, label in _NARROWED_BY.items()
            if target.get(name) and not (name == "key" and "function" in target)
        )
        function = f"of {words['function']} " * ("function" in target)
        words["where"] = f"{function}{''.join(narrowed)}in the queue {words['queue']}"
        words["count"] = counted(count, self.noun)
        return text.format_map(words)
