"""One connection, on which several statements make one round trip, within a deadline.

psycopg's own `execute` waits for ever for a server that has gone silent. So this sends through its
`pq` layer, and leaves the rest to psycopg: connecting, quoting values and reading rows.
"""

import math
import select
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psycopg
from psycopg import conninfo, pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult
from psycopg.sql import Literal

from ..contract.text import from_bytes
from ..sql.transaction import Row
from ..url import StoreUrl

_BYTEA = psycopg.postgres.types["bytea"].oid


class Refusal(Exception):
    """The server has answered with an error, so its transaction is over.

    Its words are in the server's language. `results` are of the statements before it.
    """

    def __init__(self, result: PGresult, results: list[PGresult]) -> None:
        def field(which: pq.DiagnosticField) -> str:
            return (result.error_field(which) or b"").decode(errors="replace")

        super().__init__(field(pq.DiagnosticField.MESSAGE_PRIMARY))
        self.code = field(pq.DiagnosticField.SQLSTATE)
        self.source_file = field(pq.DiagnosticField.SOURCE_FILE)
        self.results = results


def _connect(url: StoreUrl, seconds: float) -> psycopg.Connection[Any]:
    defaults = {"connect_timeout": max(math.ceil(seconds), 1), "application_name": "tickwright"}
    options = defaults | conninfo.conninfo_to_dict(url.current_dsn) | {"client_encoding": "UTF8"}
    dsn = conninfo.make_conninfo("", **options)
    return psycopg.connect(dsn, autocommit=True, prepare_threshold=None)


class Connection:
    """Its methods raise `Refusal`, `psycopg.Error` or `OSError`, as at a timeout."""

    def __init__(self, url: StoreUrl, deadline: float | None = None) -> None:
        self.deadline = deadline  # without one, each round trip has the URL's timeout
        self._connection = _connect(url, deadline - time.monotonic() if deadline else url.timeout)
        self._wire = self._connection.pgconn
        self._quoter = Transformer(self._connection)
        self._timeout = url.timeout

    @property
    def is_idle(self) -> bool:
        return self._wire.transaction_status == pq.TransactionStatus.IDLE

    @property
    def is_usable(self) -> bool:
        """An idle connection has nothing to read, unless the server has ended it."""
        return self.is_idle and not self._wait(0)

    def bind(self, sql: str, values: Mapping[str, Any] | tuple[Any, ...]) -> str:
        """Quotes the values into its `%(name)s` or `%s`."""
        if isinstance(values, tuple):
            return sql % tuple(map(self._quoted, values))
        return sql % {name: self._quoted(value) for name, value in values.items()}

    def send(self, statements: list[str]) -> list[PGresult]:
        wire, deadline = self._wire, self.deadline or time.monotonic() + self._timeout
        wire.send_query(";\n".join(statements).encode())
        while wire.flush():
            self._wait_until(deadline, writing=True)
        results: list[PGresult] = []
        while True:
            while wire.is_busy():
                self._wait_until(deadline, writing=False)
            if (result := wire.get_result()) is None:
                break
            results.append(result)
        for index, result in enumerate(results):
            if result.status == pq.ExecStatus.FATAL_ERROR:
                refusal = Refusal(result, results[:index])
                if refusal.code[:2] in ("", "08", "57") and refusal.code != "57014":
                    raise psycopg.OperationalError(str(refusal))  # it may have committed first
                raise refusal
        return results

    def rows(self, result: PGresult) -> list[Row]:
        """Bytes come as text."""
        reader = Transformer(self._connection)
        reader.set_pgresult(result)
        rows: list[Any] = reader.load_rows(0, result.ntuples, list) if result.nfields else []
        for column in (n for n in range(result.nfields) if result.ftype(n) == _BYTEA):
            for row in rows:
                if (raw := row[column]) is not None:
                    row[column] = raw.decode("utf-8", "surrogateescape")
        return rows

    def is_pooled(self) -> bool:
        """A pooler makes up the process id that it tells its clients."""
        (result,) = self.send(["SELECT pg_backend_pid()"])
        return self.rows(result)[0][0] != self._wire.backend_pid

    def notifications(self, seconds: float, alarm: int) -> Iterator[str]:
        """Those that come before the socket `alarm` can be read. A silent server is pinged."""
        if not (first := self._wire.notifies()):
            if self._wait(seconds, also=alarm):
                self._wire.consume_input()
            else:
                self.send(["SELECT"])
        while notification := first or self._wire.notifies():
            first = None
            yield from_bytes(notification.extra)

    def close(self) -> None:
        self._connection.close()

    def _quoted(self, value: object) -> str:
        return Literal(value).as_string(self._quoter)

    def _wait_until(self, deadline: float, *, writing: bool) -> None:
        if not self._wait(max(deadline - time.monotonic(), 0), writing=writing):
            raise TimeoutError(f"no answer within {self._timeout} s")
        self._wire.consume_input()

    def _wait(self, seconds: float, *, writing: bool = False, also: int | None = None) -> bool:
        socket, others = self._wire.socket, [] if also is None else [also]
        if not hasattr(select, "poll"):  # on Windows. Elsewhere, `select` fails past 1,024 files.
            return any(select.select([socket, *others], [socket] * writing, [socket], seconds))
        ready = select.poll()
        for other in others:
            ready.register(other, select.POLLIN)
        ready.register(socket, select.POLLIN | (select.POLLOUT if writing else 0))
        return bool(ready.poll(seconds * 1000))
