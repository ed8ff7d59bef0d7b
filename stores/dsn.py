"""The one reader of a PostgreSQL address, as libpq, SQLAlchemy, JDBC or Prisma spell it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from ..messages import InvalidValue

SCHEME = re.compile(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?(?=://)", re.IGNORECASE)
_OURS = ("shards", "timeout", "connections", "role", "schema", "currentSchema")
# These tune the host's own client, and a URL that it shares with us may have them.
_NOT_FOR_US = ("connection_limit", "pgbouncer", "pool_timeout", "prepared_statement_cache_size")


class Dsn(NamedTuple):
    text: str  # for libpq
    schema: str | None
    server: str  # in words, without a password
    options: dict[str, str]  # those that are Tickwright's


def parse_dsn(given: str) -> Dsn:
    """No error repeats a part that could be a password."""
    from psycopg import ProgrammingError, conninfo

    text, ours = given.strip(), dict[str, str]()
    if scheme := SCHEME.match(text):
        place, _, query = text[scheme.end() + len("://") :].partition("?")
        options: list[str] = []
        for option in filter(None, query.split("&")):
            name, _, value = option.partition("=")
            if name in _OURS and not (name.lower().endswith("schema") and "@" in query):
                ours[name] = unquote(value)
            elif name not in _NOT_FOR_US:
                options.append(option)
        text = f"postgresql://{place}{'?' * bool(options)}{'&'.join(options)}"
    try:
        parts = conninfo.conninfo_to_dict(text)
    except ProgrammingError as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        if unknown and not re.search(r"\?.*(@|password)", text):
            raise InvalidValue(
                f"the database's URL has the option {unknown[1]!r}, which is not PostgreSQL's own: "
                "leave it out"
            ) from None
        raise InvalidValue("dsn is no PostgreSQL URL or connection string") from None
    host, port, database = (parts.get(name, "") for name in ("host", "port", "dbname"))
    if "@" in f"{host}{port}{database}":
        raise InvalidValue("dsn can't be read. In a password, write @ and / as %40 and %2F")
    schema = ours.get("schema", ours.get("currentSchema"))
    return Dsn(text, schema, f"PostgreSQL at {host}:{port}/{database}", ours)
