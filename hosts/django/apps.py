"""The app, which makes a node of each process that serves requests."""

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.utils.autoreload import autoreload_started

from . import database, node
from .settings import hide_the_stores_password, read_settings


class TickwrightConfig(AppConfig):
    name = "tickwright.hosts.django"
    label = "tickwright"
    verbose_name = "Tickwright"

    def ready(self) -> None:
        hide_the_stores_password()
        database.lock_sqlite_at_the_start()
        node.on_setup()
        checks.register(_check_settings)  # pyright: ignore[reportUnknownMemberType]
        request_started.connect(node.on_request)  # pyright: ignore[reportUnknownMemberType]
        autoreload_started.connect(node.on_development_server)  # pyright: ignore[reportUnknownMemberType]


def _check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        settings = read_settings()
        settings.load_setup()
        settings.load_middleware()
        settings.dialect()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="tickwright.E001")]
    return [
        checks.Error(
            f"Background work would make the transactions of the database {alias!r} fail with "
            '"database is locked".',
            hint='In its OPTIONS, set "transaction_mode": "IMMEDIATE".',
            id="tickwright.E002",
        )
        for alias in database.deferring_sqlite_aliases()
    ]
