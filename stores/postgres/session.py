"""What the server is told once for a connection: the settings, and the frequent statements.

A pooler gives each transaction whichever of its connections is free. Behind one, nothing may stay
on a connection, so each transaction brings its settings and has its statements planned anew.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from ..tables.statements import quoted
from ..url import StoreUrl
from .connection import Connection

# Our tables go from empty to millions of rows and back between two looks of the planner. So its
# statistics are no guide, and every statement is written for one index.
_NEVER = ("seqscan", "bitmapscan", "hashjoin", "mergejoin", "sort")
_PLACEHOLDER = re.compile(r"%\((\w+)\)s")


class Session(Connection):
    """`local_settings` are the statements with which each transaction must begin."""

    def __init__(self, url: StoreUrl, deadline: float) -> None:
        super().__init__(url, deadline)
        self.has_written = False
        self._prepared: dict[str, str] = {}
        self._numbers = itertools.count()
        self.local_settings: list[str] = []
        try:
            self._is_pooled = self.is_pooled()
            if self._is_pooled:
                self.local_settings = [f"SET LOCAL {setting}" for setting in _settings(url)]
            else:
                self.send([f"SET {setting}" for setting in _settings(url)])
        except BaseException:
            self.close()
            raise

    @property
    def may_be_on_new_server(self) -> bool:
        """A failover ends a direct connection, but a pooler may hide it."""
        return self._is_pooled or not self.has_written

    def prepared(self, sql: str, values: Mapping[str, Any]) -> str:
        """A statement with the same placeholders and effect, which is planned only once.

        A value must have the same type each time. `now` is a number, and needs no value.
        """
        if self._is_pooled:
            return sql
        if sql not in self._prepared:
            self._prepared[sql] = self._prepare(sql, values)
        return self._prepared[sql]

    def _prepare(self, sql: str, values: Mapping[str, Any]) -> str:
        name, names = f"s{next(self._numbers)}", list(dict.fromkeys(_PLACEHOLDER.findall(sql)))
        types = ("bigint" if type(values.get(each, 0)) is int else "unknown" for each in names)
        numbered = _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}", sql)
        self.send([f"PREPARE {name} ({', '.join(types)}) AS {numbered}"])
        return f"EXECUTE {name} ({', '.join(f'%({each})s' for each in names)})"


def _settings(url: StoreUrl) -> list[str]:
    milliseconds = min(max(round(url.timeout * 1000), 1), 2**31 - 1)
    settings = {
        **({"role": quoted(url.role)} if url.role else {}),
        "search_path": f"{quoted(url.schema)}, pg_temp",
        "statement_timeout": milliseconds,
        "idle_in_transaction_session_timeout": milliseconds,  # so a frozen process lets go of rows
        "tcp_user_timeout": milliseconds,  # and so does one that is cut off as it is sent rows
        "jit": "off",
        "max_parallel_workers_per_gather": 0,
        "plan_cache_mode": "force_generic_plan",
        **{f"enable_{plan}": "off" for plan in _NEVER},
    }
    return [f"{name} = {value}" for name, value in settings.items()]
