"""What the search forms ask for, and the pages of what is found."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar, cast

import attrs

from ..actors import Backlog, Timers
from ..messages import DeadTask, Found, TaskInfo, WaitingTimer
from .visit import Fields
from .words import brief

Item = TypeVar("Item", TaskInfo, DeadTask, WaitingTimer)

_MOST_SHORT_PAGES = 20  # that are read for one of ours


class Search(NamedTuple):
    """None is any."""

    queue: str | None
    state: str | None
    tenant: str | None
    key: str | None
    prefix: str | None

    @classmethod
    def of(cls, query: Fields) -> "Search":
        """A link names things exactly, and a blank in it is the empty name.

        A form's fields are taken without their spaces, and its key as a beginning. A blank there is
        any, unless its box is ticked.
        """
        state, prefix = query.filled("state"), query.filled("prefix")
        if "typed" not in query:
            return cls(query.get("queue"), state, query.get("tenant"), query.get("key"), prefix)

        def name(field: str) -> str | None:
            return query.stripped(field) or ("" if f"empty_{field}" in query else None)

        key = name("key")
        return cls(name("queue"), state, name("tenant"), None if key else key, key or None)

    def fields(self) -> dict[str, str | None]:
        return self._asdict()

    def pages(self, backlog: Backlog, after: str | None, limit: int) -> Iterator[Found]:
        wanted = cast("Any", self._replace(prefix=self.prefix or "")._asdict())
        while True:
            yield (page := backlog.find(**wanted, after=after, limit=limit))
            if (after := page.next) is None:
                return

    def tasks(self, backlog: Backlog, after: str | None, limit: int) -> Found:
        """With the timers, if a tenant or a key is asked for."""
        with_timers = self.tenant is not None or self.key is not None or bool(self.prefix)
        tasks, timers = list[TaskInfo](), list[WaitingTimer]()
        for page in itertools.islice(self.pages(backlog, after, limit), _MOST_SHORT_PAGES):
            tasks += map(in_brief, page.tasks)
            timers += map(in_brief, page.timers if with_timers else ())
            after = page.next
            if len(tasks) + len(timers) >= limit // 2:
                break
        return Found(tuple(tasks), tuple(timers), after)

    def timers(
        self, timers: Timers, name: str | None, repeating: bool, after: str | None, limit: int
    ) -> Found:
        found = list[WaitingTimer]()
        for _ in range(_MOST_SHORT_PAGES):
            page = timers.list(
                self.queue,
                self.key,
                tenant=self.tenant,
                prefix=self.prefix or "",
                name=name,
                repeating=repeating,
                after=after,
                limit=limit - len(found),
            )
            found += map(in_brief, page)
            if (after := page.next) is None or len(found) == limit:
                break
        return Found((), tuple(found), after)


def in_brief(item: Item) -> Item:
    """With its payload cut to a line, so that a reading keeps little memory."""
    if isinstance(item, TaskInfo):
        item = attrs.evolve(item, history=(), traceback=None, result=None)
    return attrs.evolve(item, payload=brief(item.payload))
