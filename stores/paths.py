"""Paths as people type them."""

import os


def absolute(path: str | os.PathLike[str]) -> str:
    """With `~` as the home folder, unless a folder here has that very name."""
    path = os.fspath(path)
    is_literal = os.path.isdir(path.partition(os.sep)[0])
    return os.path.join(os.getcwd(), path if is_literal else os.path.expanduser(path))
