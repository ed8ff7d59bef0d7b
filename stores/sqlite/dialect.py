"""Fairness the shared code's SQL, which is PostgreSQL's, into SQLite's."""

import re

from ..sql.frontier import SECONDS_SO_FAR
from ..sql.queries import IS_THAT_TASK, TENANT

_PHRASES = {
    IS_THAT_TASK: "queue = %(queue)s AND key = %(key)s AND id = %(id)s",
    TENANT: "substr(key, 1, instr(key, char(9)) - 1)",
    SECONDS_SO_FAR: "0",
    "= ANY(ARRAY(": "IN (SELECT * FROM (",
    " OFFSET 0": "",
    "bigint DEFAULT nextval('numbers')": "INTEGER PRIMARY KEY",
    "DEFAULT pg_backend_pid()": "DEFAULT 0",
    ' COLLATE "C"': "",
    " bytea": " BLOB",
}
_PATTERNS = {
    r"= ANY\((%\(\w+\)s)::\w+\[\]\)": r"IN (SELECT value FROM json_each(\1))",
    r"hashtextextended\((id|%\(id\)s), 0\)": r"\1",
    r"FOR UPDATE( SKIP LOCKED)?": "",  # a writer has the whole file
    r"::\w+": "",
    r"\bctid\b": "rowid",
    r"\bchr\(": "char(",
    r"\bgreatest\(": "max(",  # but of a NULL, SQLite's give NULL
    r"\bleast\(": "min(",
    r"\boctet_length\(": "length(",
}


def translated(sql: str) -> str:
    """Its values stay as they are written."""
    for phrase, ours in _PHRASES.items():
        sql = sql.replace(phrase, ours)
    for pattern, ours in _PATTERNS.items():
        sql = re.sub(pattern, ours, sql)
    return sql
