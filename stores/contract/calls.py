"""A function task as it is stored: a task whose content ends in its `CallTerms`."""

import functools
import json
from typing import Any, NamedTuple

from .backlog import NewTask
from .timers import IfExists, NewTimer

VERSION = 1
OWN_KEY = "#"  # what the key of a task without one begins with
# A delayed call is a timer of this name and its id. The stores give its task that id.
DELAYED = "tickwright.task:"


class Parent(NamedTuple):
    """The task that waits for a child, and the child's place in its gather."""

    queue: str
    key: str
    id: str
    token: str
    children: int
    slot: int


class Recipient(NamedTuple):
    """The spot that waits for a task."""

    spot: str


class CallTerms(NamedTuple):
    function: str
    keep: int  # once it is done or cancelled
    is_keyless: bool = False  # its key is our own
    given_id: str | None = None  # by its caller, as it is stored
    reply: Parent | Recipient | None = None  # lua/edit.lua looks for this name too
    version: int = VERSION

    def dump(self) -> str:
        fields = {name: value for name, value in self._asdict().items() if value}
        return json.dumps(fields | {"keep": self.keep}, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def load_terms(stored: str) -> CallTerms:
    """Raises `ValueError` if they are damaged."""
    try:
        data: Any = json.loads(stored)
        terms = CallTerms(**{name: data[name] for name in CallTerms._fields if name in data})
        reply = terms.reply and (Recipient if len(terms.reply) == 1 else Parent)._make(terms.reply)
        return terms._replace(function=str(terms.function), keep=int(terms.keep), reply=reply)
    except (TypeError, RecursionError, OverflowError):
        raise ValueError("the terms of its call are damaged") from None


def with_terms(content: str, terms: str) -> str:
    """From what `text.content_of` has given."""
    return f"{content}\t{terms}" if "\t" in content else f"{content}\t\t{terms}"


def terms_in(content: str) -> str:
    """In what `with_terms` may have given. Empty unless it is a call."""
    return content.rpartition("\t")[2] if content.count("\t") == 2 else ""


def terms_in_task(content: str) -> str:
    """The same for a task's content, which begins with its kind and its seq."""
    return content.rpartition("\t")[2] if content.count("\t") == 4 else ""


def is_awaited(content: str) -> bool:
    """Whether another waits for the task that has this content."""
    return '"reply":' in content and '"reply":' in terms_in_task(content)


def id_of_delayed(timer_name: str) -> str:
    """Empty unless the timer is a delayed call."""
    return timer_name[len(DELAYED) :] if timer_name.startswith(DELAYED) else ""


class NewSignal(NamedTuple):
    queue: str
    key: str
    id: str
    is_given_id: bool  # and then `key` has only its tenant
    content: str  # for the task's journal


class NewCall(NamedTuple):
    queue: str
    key: str
    priority: int
    id: str  # which we have made
    content: str  # as `with_terms` gives it
    delay: int | None = None
    at: int | None = None
    given_id: str | None = None
    unique: str | None = None
    needs_alias: bool = False  # by which it is found without its tenant and its key
    ago: int = 0  # see `NewTimer`

    @property
    def is_named(self) -> bool:
        return self.given_id is not None or self.unique is not None or self.needs_alias

    def as_write(self) -> NewTask | NewTimer:
        where = (self.queue, self.key)
        if self.delay is None and self.at is None:
            return NewTask(*where, self.priority, self.id, f"\t\t{self.content}")
        when = (self.at is None, self.at or self.delay or 0, None, None, None, self.ago)
        return NewTimer(
            *where, DELAYED + self.id, IfExists.KEEP, self.priority, self.content, *when
        )
