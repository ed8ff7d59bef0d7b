"""The options of a function task: those of its definition, and those of one call."""

import functools
from collections.abc import Iterable, Mapping
from datetime import datetime, tzinfo
from typing import Any, NamedTuple, TypedDict

import attrs

from ....messages import InvalidType, InvalidValue, checks
from ....messages.checks import Duration
from ....messages.instants import to_us
from ....stores.contract import text
from ....stores.contract.calls import OWN_KEY, CallTerms, NewCall, Parent, Recipient, with_terms
from ....stores.contract.timers import LAST_US
from ....stores.rules.cron import next_after, stored_cron
from ..values.arguments import checked_priority, micros

Errors = type[BaseException] | tuple[type[BaseException], ...]

_KEEP_BY_ID = 7 * 86_400_000_000


class DefinitionOptions(TypedDict, total=False):
    name: str
    aliases: Iterable[str]
    queue: str
    attempts: int
    backoff: Duration
    retry_on: Errors
    timeout: Duration | None
    process: bool
    keep: Duration
    cron: str | None
    tz: str | tzinfo | None
    every: Duration | None


def _checked_aliases(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(checks.name("each alias", it) for it in checks.several("aliases", given))


@attrs.frozen(kw_only=True)
class TaskOptions:
    """`task` says what they mean."""

    name: str
    aliases: tuple[str, ...] = attrs.field(default=(), converter=_checked_aliases)
    queue: str = "default"
    attempts: int = 4
    backoff: Duration = 5.0
    retry_on: Errors = BaseException
    timeout: Duration | None = None
    process: bool = False
    keep: Duration = 3600.0
    cron: str | None = None
    tz: str | tzinfo | None = None
    every: Duration | None = None

    def __attrs_post_init__(self) -> None:
        if not checks.name("name", self.name):
            raise InvalidValue("name must not be empty: leave it out to have the function's")
        checks.name("queue", self.queue)
        checks.whole("attempts", self.attempts, most=10**9)
        checks.seconds("backoff", self.backoff, zero=True)
        checks.seconds("keep", self.keep, zero=True)
        checks.instance("process", self.process, bool)
        if self.timeout is not None:
            checks.seconds("timeout", self.timeout)
        kinds: Any = self.retry_on if isinstance(self.retry_on, tuple) else [self.retry_on]
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise InvalidType(
                f"retry_on must be an exception's class, or a tuple of those: {kinds}"
            )
        self._check_schedule()

    @property
    def has_schedule(self) -> bool:
        return self.cron is not None or self.every is not None

    @property
    def keep_us(self) -> int:
        return micros("keep", self.keep, zero=True)

    def _check_schedule(self) -> None:
        if self.cron is not None and self.every is not None:
            raise InvalidValue("a task has cron or every, not both")
        if self.cron is not None:
            next_after(stored_cron(self.cron, self.tz), 0)
        elif self.tz is not None:
            raise InvalidValue("tz goes only with cron")
        if self.every is not None and micros("every", self.every) < 1000:
            raise InvalidValue("every must be at least 0.001 seconds")


class SharedOptions(TypedDict, total=False):
    """Those that several calls can have in common."""

    key: str | None
    tenant: str
    priority: int
    delay: Duration | None
    at: datetime | None
    headers: Mapping[str, str] | None


class EnqueueOptions(SharedOptions, total=False):
    id: str | None
    unique: str | None


_dumped = functools.lru_cache(maxsize=256)(CallTerms.dump)


class Order(NamedTuple):
    """A call, with all that storing it needs of its function. It is JSON."""

    function: str
    queue: str
    keep: int
    payload: Any

    def content(self, headers: Any, added: Mapping[str, str], **terms: Any) -> str:
        stored = _dumped(CallTerms(self.function, self.keep)._replace(**terms))
        return with_terms(text.content_of(self.payload, headers, added), stored)


def new_call(
    order: Order,
    options: Mapping[str, Any],
    new_id: str,
    added: Mapping[str, str],
    reply: Parent | Recipient | None = None,
) -> NewCall:
    """`options` are `EnqueueOptions`, and `added` the middleware's headers."""
    for unknown in options.keys() - EnqueueOptions.__optional_keys__:
        raise InvalidType(f"enqueue has no option {unknown!r}")
    key, delay, at = options.get("key"), options.get("delay"), options.get("at")
    given_id, unique = (_given_name(name, options.get(name)) for name in ("id", "unique"))
    if at is not None:
        at = max(to_us(checks.instant("at", at)), 1)
        if delay is not None or at >= LAST_US:
            raise InvalidValue("at must be before the year 2200, and goes without delay")
    stored_key = OWN_KEY + (unique or new_id) if key is None else text.stored_name("key", key)
    keep = max(order.keep, _KEEP_BY_ID) if given_id else order.keep
    terms = {"keep": keep, "is_keyless": key is None, "given_id": given_id, "reply": reply}
    return NewCall(
        text.stored_name("queue", order.queue),
        f"{text.stored_name('tenant', options.get('tenant', ''))}\t{stored_key}",
        checked_priority(options.get("priority", 0)),
        new_id,
        order.content(options.get("headers"), added, **terms),
        None if delay is None else micros("delay", delay, zero=True) or None,
        at,
        given_id,
        unique,
    )


def _given_name(option: str, value: object) -> str | None:
    if value == "":
        raise InvalidValue(f"{option} must not be empty: leave it out to have none")
    return None if value is None else text.stored_name(option, value)
