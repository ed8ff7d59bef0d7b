"""From an entry of `DATABASES` to connections of our own, and what we need of the site's."""

from typing import Any
from urllib.parse import quote, urlencode

from django.db import connections

from ...stores.url import SecretUrl

# Django gives these to psycopg itself, and they are not libpq's.
_NOT_FOR_LIBPQ = ("context", "cursor_factory", "prepare_threshold", "row_factory")
_STORE_CONNECTIONS = 2


def postgres_url(alias: str) -> SecretUrl:
    """Django is asked again for each connection, as a backend may make a new password each time."""

    def current() -> str:
        connection: Any = connections.create_connection(alias)
        given = connection.get_connection_params()
        given["role"] = connection.settings_dict["OPTIONS"].get("assume_role")
        options = {
            name: value
            for name, value in given.items()
            if value is not None and name not in _NOT_FOR_LIBPQ
        }
        options["connections"] = _STORE_CONNECTIONS
        return f"postgresql://?{urlencode(options, quote_via=quote)}"

    url = SecretUrl(current())
    url.renew = current
    return url


def lock_sqlite_at_the_start() -> None:
    """A transaction that reads first fails at once, if another has written since.

    We write beside the site's requests. So its transactions take the write lock as they begin, and
    wait for that.
    """
    for connection in _sqlite_connections():
        options = connection.settings_dict["OPTIONS"]
        options["transaction_mode"] = options.get("transaction_mode") or "IMMEDIATE"


def deferring_sqlite_aliases() -> list[str]:
    return [
        connection.alias
        for connection in _sqlite_connections()
        if str(connection.settings_dict["OPTIONS"].get("transaction_mode")).upper() == "DEFERRED"
    ]


def _sqlite_connections() -> list[Any]:
    return [connection for connection in connections.all() if connection.vendor == "sqlite"]
