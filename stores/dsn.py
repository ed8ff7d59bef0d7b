"""A PostgreSQL address, as libpq, SQLAlchemy, JDBC or Prisma spell it."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from ..messages import InvalidValue


class Dsn(NamedTuple):
    text: str  # for libpq
    schema: str | None
    server: str  # in words, without a password


def parse_dsn(given: str) -> Dsn:
    """No error repeats a part that could be a password."""
    from psycopg import ProgrammingError, conninfo

    text, schema = given.strip(), None
    if scheme := re.match(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", text):
        place, _, query = text[scheme.end() :].partition("?")
        options: list[str] = []
        for option in query.split("&") if query else ():
            name, _, value = option.partition("=")
            if name in ("schema", "currentSchema") and "@" not in query:
                schema = unquote(value)
            else:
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
    return Dsn(text, schema, f"PostgreSQL at {host}:{port}/{database}")
