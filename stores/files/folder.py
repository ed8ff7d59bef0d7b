"""A folder of files, and a function that imports one."""

import fnmatch
import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...messages import InvalidValue, checks
from .source import Item, Pending
from .walking import Settling, Walk, is_unchanged


class Folder:
    """A source for the `CaptureSweeper`: the files of a folder.

    Args:
        root: The folder.
        pattern: Which files, as for `Path.glob`: "**/*.csv".
        load: Plain or `async`, and given the path of each new or changed file.
        settle: A file must have been unchanged for so long.
        name: Sets apart the records of two sources with the same root and pattern.
    """

    local = True

    def __init__(
        self,
        root: str | os.PathLike[str],
        pattern: str,
        load: Callable[[Path], Any],
        *,
        settle: checks.Duration = 300.0,
        name: str = "",
    ) -> None:
        checks.function("load", load)
        self._root = os.path.abspath(os.path.expanduser(root))
        self._parts = checks.name("pattern", pattern).removeprefix("./").split("/")
        if not all(self._parts) or ".." in self._parts:
            raise InvalidValue(
                f'pattern must lie within the root, like "**/*.csv", not {pattern!r}'
            )
        self._load = load
        self._is_async = inspect.iscoroutinefunction(load)  # so the middleware goes in its task
        self._settling = Settling(checks.seconds("settle", settle, zero=True))
        self.identity = f"{os.path.join(self._root, pattern)} {checks.name('name', name)}".strip()

    def pending(self, swept: Mapping[str, str], now: float) -> Pending:
        """The files that have settled by `now`, and differ from what `swept` has of them."""
        walk, parts = Walk(), self._parts
        walk.add(self._root, _matcher(parts), None if "**" in parts else len(parts) - 1)
        return self._settling.pending(walk, swept, now)

    def capture(self, item: Item) -> Any:
        """Call `load` for that `item`. Returns False if the file has changed since the listing."""
        if not is_unchanged(item):
            return False
        result = self._load(Path(item.id))
        return None if result is False else result

    def mark(self, item: Item) -> None:
        """Does nothing with the `item`: source files are only read."""


def _matcher(parts: list[str]) -> Callable[[str], object]:
    """As `Path.glob` matches, which can't be used: it hides a folder that can't be read."""
    names = [None if part == "**" else re.compile(fnmatch.translate(part)).match for part in parts]
    if names[-1] is None:
        names.append(re.compile("").match)

    def matches(path: list[str], index: int) -> bool:
        if index == len(names) or not path:
            return index == len(names) and not path
        if name := names[index]:
            return bool(name(path[0])) and matches(path[1:], index + 1)
        return any(matches(path[skip:], index + 1) for skip in range(len(path)))

    if parts[:-1] == ["**"] and (last := names[-1]):  # the usual pattern, at a third of the cost
        return lambda path: last(path.rpartition("/")[2])
    return lambda path: matches(path.split("/"), 0)
