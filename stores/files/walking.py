"""Finds the files that have settled and not been swept."""

import os
import stat
from collections.abc import Callable, Mapping

from .source import Item, Pending


def version_of(status: os.stat_result) -> str:
    """With the change time and the inode, a file that is replaced under its old time shows too."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def is_unchanged(item: Item) -> bool:
    try:
        status = os.lstat(item.id)
    except FileNotFoundError:
        return False
    return stat.S_ISREG(status.st_mode) and version_of(status) == item.version


class Walk:
    """One look at some folders. It follows no link, and passes over pipes and devices."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}  # path to version
        self.unread: list[str] = []  # folders whose files may well be there
        self.problems: list[str] = []

    def add(self, root: str, matches: Callable[[str], object], depth: int | None = None) -> None:
        """`matches` is given each file's path from the root, with forward slashes."""
        files, folders = self.files, [(root, "")]
        while folders:
            folder, relative = folders.pop()
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_file(follow_symlinks=False):
                            if matches(relative + entry.name):
                                try:
                                    files[entry.path] = version_of(
                                        entry.stat(follow_symlinks=False)
                                    )
                                except FileNotFoundError:
                                    continue
                        elif entry.is_dir(follow_symlinks=False) and relative.count("/") != depth:
                            folders.append((entry.path, f"{relative}{entry.name}/"))
            except OSError as error:
                self.unread.append(os.path.join(folder, ""))
                self.problems.append(f"{folder} can't be listed: {error.strerror}")


class Settling:
    """A file is ready once its time is `settle` old, or it has been seen unchanged for as long."""

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._seen: dict[tuple[str, str], float] = {}

    def pending(self, walk: Walk, swept: Mapping[str, str], now: float) -> Pending:
        items: list[Item] = []
        seen: dict[tuple[str, str], float] = {}
        for path, version in walk.files.items():
            if swept.get(path) != version:
                modified = int(version.split()[1]) / 1e9
                since = min(modified, self._seen.get((path, version), now))
                if now - since >= self._settle:
                    items.append(Item(modified, path, version))
                if modified > now - self._settle:
                    seen[path, version] = since
        self._seen, unread = seen, tuple(walk.unread)
        vanished = [
            path for path in swept if path not in walk.files and not path.startswith(unread)
        ]
        return Pending(items, vanished, walk.problems)
