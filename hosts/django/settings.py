"""The project's `TICKWRIGHT` setting, and the store that follows from it."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import attrs
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import import_string

from ...messages import InvalidType, InvalidValue, checks
from ...stores.outbox.table import POSTGRES, SQLITE, Dialect
from ...stores.url import SecretUrl, parse
from .database import postgres_url

T = TypeVar("T")


def is_under_test() -> bool:
    """Whether `setup_test_environment` has run, as under Django's test runner and pytest-django."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def hide_the_stores_password() -> None:
    """Django's error reports show each setting's `repr`, unless its name looks secret."""
    given: Any = getattr(settings, "TICKWRIGHT", None)
    if isinstance(given, dict) and isinstance(store := cast("Any", given).get("STORE"), str):
        given["STORE"] = SecretUrl(store)


@attrs.frozen(kw_only=True)
class Settings:
    store: str | None = None
    setup: str | None = None
    middleware: Sequence[str] = ()
    database: str = "default"
    start_with_server: bool = True
    stop_timeout: checks.Duration = 10.0

    def __attrs_post_init__(self) -> None:
        if self.store is not None:
            parse(self.store)
        checks.several("MIDDLEWARE", self.middleware)
        checks.choice("DATABASE", self.database, list(connections))
        checks.instance("START_WITH_SERVER", self.start_with_server, bool)
        checks.seconds("STOP_TIMEOUT", self.stop_timeout, zero=True)

    def load_setup(self) -> Callable[..., Any] | None:
        return None if self.setup is None else _load("SETUP", self.setup)

    def load_middleware(self) -> list[Any]:
        loaded = (_load("MIDDLEWARE", path) for path in self.middleware)
        return [each() if isinstance(each, type) else each for each in loaded]

    def dialect(self) -> Dialect:
        vendor = connections[self.database].vendor
        if vendor not in (POSTGRES.name, SQLITE.name):
            raise ImproperlyConfigured(
                f"Tickwright's outbox needs PostgreSQL or SQLite, and {self.database!r} is {vendor}"
            )
        return POSTGRES if vendor == POSTGRES.name else SQLITE

    def store_url(self) -> str:
        if self.store is not None:
            return self.store
        if is_under_test():
            return "sqlite:///:memory:"
        if self.dialect() is POSTGRES:
            return postgres_url(self.database)
        folder = getattr(settings, "BASE_DIR", None)
        folder = folder or os.path.dirname(connections[self.database].settings_dict["NAME"])
        return f"sqlite:///{os.path.join(folder, 'tickwright.sqlite3')}"


def read_settings() -> Settings:
    return from_options(Settings, "TICKWRIGHT", getattr(settings, "TICKWRIGHT", {}))


def from_options(kind: type[T], where: str, given: object) -> T:
    """An attrs class, from a dict that has its fields' names in capitals."""
    try:
        options = cast("Mapping[str, Any]", checks.instance("it", given, Mapping))
        for name in options:
            checks.choice("each key", name, [it.upper() for it in attrs.fields_dict(kind)])
        return kind(**{name.lower(): value for name, value in options.items()})
    except (InvalidType, InvalidValue) as error:
        raise ImproperlyConfigured(f"{where}: {error}") from None


def _load(option: str, path: object) -> Callable[..., Any]:
    try:
        loaded = import_string(checks.name("it", path).replace(":", "."))
        checks.function("it", loaded)
    except (ImportError, InvalidType) as error:
        raise ImproperlyConfigured(
            f"TICKWRIGHT: {option} must be the dotted path of a function: {error}"
        ) from error
    return loaded
