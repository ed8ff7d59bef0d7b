"""Whose turn it is, in a queue with limits, for the SQL stores. lua/fairness.lua is alike.

Such a queue's ready keys are sorted under their tenants. The table `tenant_turns` lists the tenants
that have a ready key and are not paused, and a tenant at its limit waits there until a time. So a
claim never looks at a tenant that may start nothing. The table `rate_starts` has what rates count.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..contract.queues import WHOLE_QUEUE, Allowance, Settings
from ..contract.text import tenant_of
from . import limits
from .limits import Running, Starts

_MERGED_AT_ONCE = 32  # tenants, whose keys are put in the usual order


class Order(NamedTuple):
    """A key's. A tenant has that of its first key; or in a fair queue 0, 0 and its turn."""

    minus_priority: int
    since: int
    turn: int


class Head(NamedTuple):
    tenant: str
    order: Order
    fair_turn: int | None  # its place in the round, if it has one


class TurnPlace(NamedTuple):
    order: Order
    until: int | None  # while it is at its limit


class NextKey(NamedTuple):
    order: Order
    key: str
    tasks: int  # that could be its batch


class FairnessTables(Protocol):
    """Those of one queue, in one transaction."""

    def sort_some(self) -> tuple[list[str], bool]:
        """Sort a step of ready keys. Returns the tenants to place anew, and whether more wait."""
        ...

    def heads(self, tenants: Collection[str]) -> list[Head]:
        """In order, those that are not paused and have a sorted key, with the first one's order."""
        ...

    def next_turns(self, count: int) -> Sequence[int]:
        """Rising numbers, above all so far."""
        ...

    def put(self, places: Mapping[str, TurnPlace]) -> None: ...
    def remove(self, tenants: Collection[str]) -> None: ...
    def is_paused(self, tenant: str) -> bool: ...

    def rested(self) -> list[str]:
        """A step of the tenants whose wait is over."""
        ...

    def next_tenants(self, count: int) -> list[Head]:
        """The first in `turns` that don't wait."""
        ...

    def next_keys(self, tenants: Sequence[str], share: int) -> list[list[NextKey]]:
        """The first so many sorted keys of each."""
        ...

    def usage(
        self, tenants: Sequence[str], settings: Settings
    ) -> dict[str, tuple[Starts, Running]]:
        """Leases need be counted only where the settings limit them."""
        ...

    def put_starts(self, starts: Mapping[str, tuple[Starts, int]]) -> None:
        """Each tenant's, with the time by which none of them counts any more."""

    def wait(self) -> int | None:
        """How long until a tenant in `turns` doesn't wait."""
        ...


class _Candidate(NamedTuple):
    order: tuple[int, ...]
    tenant: str
    key: str
    tasks: int


class Fairness:
    """One sorted queue, in one transaction."""

    def __init__(self, tables: FairnessTables, now: int, settings: Settings) -> None:
        self._tables = tables
        self._now = now
        self._settings = settings
        self._used: dict[str, tuple[Starts, Running]] = {}  # until the next `spend`

    def sort(self, also: Iterable[str] = ()) -> bool:
        """Sort some ready keys, and place their tenants and these. Returns whether more wait."""
        tenants, more = self._tables.sort_some()
        self.place(dict.fromkeys([*tenants, *also]))
        return more

    def place(self, tenants: Collection[str], *, to_the_back: bool = False) -> None:
        """Bring their rows in `turns` up to date."""
        if not tenants:
            return
        tables, fair = self._tables, self._settings.fair
        heads = tables.heads(tenants)
        allowed = self._allowances([head.tenant for head in heads])
        behind = [head.tenant for head in heads if fair and (to_the_back or not head.fair_turn)]
        turns = dict(zip(behind, tables.next_turns(len(behind)), strict=True)) if behind else {}
        places = {
            tenant: TurnPlace(
                Order(0, 0, turns.get(tenant) or fair_turn or 0) if fair else order,
                None if allowed[tenant].is_open else self._now + allowed[tenant].wait,
            )
            for tenant, order, fair_turn in heads
        }
        if gone := [tenant for tenant in tenants if tenant not in places]:
            tables.remove(gone)
        if places:
            tables.put(places)

    def rested(self) -> list[str]:
        """Some tenants whose wait is over."""
        return self._tables.rested()

    def allowed_for(self, key: str, limit: int) -> int:
        """How many tasks of that key may start."""
        tenant = tenant_of(key)
        if self._tables.is_paused(tenant):
            return 0
        allowed = self._allowances([WHOLE_QUEUE, tenant]).values()
        return min(limit, *(each.tasks if each.is_open else 0 for each in allowed))

    def choose(self, count: int, limit: int) -> dict[str, int]:
        """The keys to claim, in order, each with the size of its batch."""
        whole = self._allowances([WHOLE_QUEUE])[WHOLE_QUEUE]
        count = min(count, whole.keys, whole.tasks)
        tenants, candidates = self._candidates(count) if count > 0 else ([], [])
        allowed, chosen = self._allowances(tenants), dict[str, int]()
        # Their rows are stale, as after a change of the settings.
        able = {each.tenant for each in candidates if allowed[each.tenant].is_open}
        stale = [tenant for tenant in tenants if tenant not in able]
        self.place(stale if self._settings.fair else stale[:1])
        is_limited = self._settings.has_limits
        for _, tenant, key, tasks in candidates:
            if len(chosen) == count or not whole.is_open:
                break
            if allowed[tenant].is_open:
                size = chosen[key] = min(tasks, limit, whole.tasks, allowed[tenant].tasks)
                if is_limited:
                    whole, allowed[tenant] = whole.after(size), allowed[tenant].after(size)
        return chosen

    def spend(self, batches: Mapping[str, int]) -> None:
        """These keys have been leased, in this order and with so many tasks."""
        if not batches:
            return
        tasks = Counter[str]()
        for key, size in batches.items():
            tenant = tenant_of(key)
            tasks[tenant] = tasks.pop(tenant, 0) + size  # the last served is last
        served, tasks[WHOLE_QUEUE] = list(tasks), tasks.total()
        rates = {each: rate for each in tasks if (rate := self._settings.limits_of(each)[0])}
        usage, now = self._usage(list(rates)), self._now
        starts: dict[str, tuple[Starts, int]] = {}
        for each, rate in rates.items():
            recent = limits.spent(rate, usage[each][0], now, tasks[each])
            starts[each] = (recent, recent[-1][0] + rate.span)
        if starts:
            self._tables.put_starts(starts)
        self._used.clear()
        self.place(served, to_the_back=True)

    def wait(self, for_keys: int | None) -> int | None:
        """How long until a claim could find something, given that for the unsorted keys."""
        waits = [for_keys, self._tables.wait()]
        wait = min((each for each in waits if each is not None), default=None)
        whole = self._allowances([WHOLE_QUEUE])[WHOLE_QUEUE]
        return None if wait is None else wait if whole.is_open else max(wait, whole.wait)

    def _candidates(self, count: int) -> tuple[list[str], list[_Candidate]]:
        """Some tenants, and their next keys as far as the order among all keys is certain."""
        fair = self._settings.fair
        most = count if fair else min(count, _MERGED_AT_ONCE)
        heads = self._tables.next_tenants(most + 1)
        if not (tenants := [head.tenant for head in heads[:most]]):
            return [], []
        share = min(-(-count * (1 if fair else 4) // len(tenants)), count)
        lists = self._tables.next_keys(tenants, share)
        candidates = sorted(
            _Candidate((index, place) if fair else order, tenant, key, tasks)
            for place, (tenant, keys) in enumerate(zip(tenants, lists, strict=True))
            for index, (order, key, tasks) in enumerate(keys)
        )
        unread = [head.order for head in heads[most:]]
        unread += (keys[-1].order for keys in lists if len(keys) == share)
        if fair or not unread:
            return tenants, candidates
        certain = min(unread)
        return tenants, [each for each in candidates if each.order <= certain]

    def _allowances(self, tenants: list[str]) -> dict[str, Allowance]:
        settings = self._settings
        usage = self._usage([tenant for tenant in tenants if any(settings.limits_of(tenant))])
        free = Allowance(limits.UNLIMITED, limits.UNLIMITED, 0)
        return dict.fromkeys(tenants, free) | {
            tenant: limits.allowance(settings, tenant, *used, self._now)
            for tenant, used in usage.items()
        }

    def _usage(self, tenants: list[str]) -> dict[str, tuple[Starts, Running]]:
        if unknown := [tenant for tenant in tenants if tenant not in self._used]:
            self._used |= self._tables.usage(unknown, self._settings)
        return {tenant: self._used[tenant] for tenant in tenants}
