"""Django's `Task`, with the options of our function tasks."""

from __future__ import annotations  # Django's Task is generic only in its stubs

import dataclasses
from collections.abc import Iterable
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Self, cast

from django.tasks import Task

from ...actors.client.calls.options import Errors
from ...messages.checks import Duration

if TYPE_CHECKING:
    _Base = Task[..., Any]
else:
    _Base = Task

_OF_ITS_DEFINITION = (
    *("aliases", "attempts", "backoff", "retry_on", "timeout", "process", "keep"),
    *("cron", "tz", "every"),
)
_OF_A_CALL = ("key", "tenant", "unique")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskWithOptions(_Base):
    """What is None is left to the backend's `OPTIONS`."""

    aliases: Iterable[str] | None = dataclasses.field(default=None, compare=False)
    attempts: int | None = None
    backoff: Duration | None = None
    retry_on: Errors | None = None
    timeout: Duration | None = None
    process: bool | None = None
    keep: Duration | None = None
    cron: str | None = None
    tz: str | tzinfo | None = None
    every: Duration | None = None
    key: str | None = dataclasses.field(default=None, compare=False)
    tenant: str | None = dataclasses.field(default=None, compare=False)
    unique: str | None = dataclasses.field(default=None, compare=False)

    def using(
        self,
        *,
        key: str | None = None,
        tenant: str | None = None,
        unique: str | None = None,
        **of_django: Any,
    ) -> Self:
        """`key`, `tenant` and `unique` are those of `ActorSystem.enqueue`."""
        given = zip(_OF_A_CALL, (key, tenant, unique), strict=True)
        changes: dict[str, Any] = {name: value for name, value in given if value is not None}
        return dataclasses.replace(cast("Self", super().using(**of_django)), **changes)


def definition_options(task: Task[..., Any]) -> dict[str, Any]:
    return _given(task, _OF_ITS_DEFINITION)


def call_options(task: Task[..., Any]) -> dict[str, Any]:
    return _given(task, _OF_A_CALL)


def _given(task: Task[..., Any], names: Iterable[str]) -> dict[str, Any]:
    """One that was defined for another backend has none."""
    return {name: value for name in names if (value := getattr(task, name, None)) is not None}
