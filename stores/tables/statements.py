"""Pieces of SQL, with their parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Sql(NamedTuple):
    text: str
    parameters: tuple[Any, ...] = ()


def both(first: Sql, second: Sql) -> Sql:
    return Sql(f"{first.text} AND {second.text}", first.parameters + second.parameters)


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def listed(columns: Sequence[str], table: str = "") -> str:
    return ", ".join(f"{table}.{quoted(name)}" if table else quoted(name) for name in columns)
