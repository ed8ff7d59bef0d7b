"""How the calls of an outbox or a spot take effect once, however often they come.

Their sender numbers them, and sends none before those with a lower number have taken effect or have
been given up. The store keeps a receipt for each sender and partition, which is the last number,
and changes it in the same step that carries out the call.

A receipt is dropped some time after its calls are done with. So each call says until when it is
valid, which is well before that, and a sender that was frozen with it in hand is refused.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...messages import StoreUnavailable
from ..contract.backlog import NewTask
from ..contract.relayed import Cancel, Numbered
from ..contract.spots import (
    ANY_TENANT,
    MAX_LETTERS,
    Forwarded,
    Forwarding,
    Parking,
    Posted,
    Posting,
)
from ..contract.timers import NewTimer

STALE = "this delivery is stale, as its sender was frozen or the store's clock has jumped"


def check_fresh(now: int, valid_until: int) -> None:
    if now > valid_until:
        raise StoreUnavailable(STALE)


class Wave(NamedTuple):
    """Calls on different timers, and so in any order."""

    timers: list[NewTimer]
    cancels: list[Cancel]


def by_kind(calls: Sequence[Numbered], *, after: int) -> tuple[list[Wave], list[NewTask]]:
    """The calls past that number, for a store that carries out all in one transaction.

    There only the order of one timer's calls matters, and that of the tasks.
    """
    waves, tasks, times = list[Wave](), list[NewTask](), Counter[tuple[object, ...]]()
    for call in (call for number, call in calls if number > after):
        if isinstance(call, NewTask):
            tasks.append(call)
            continue
        if (nth := times[call[:3]]) == len(waves):
            waves.append(Wave([], []))
        times[call[:3]] += 1
        if isinstance(call, NewTimer):
            waves[nth].timers.append(call)
        else:
            waves[nth].cancels.append(call)
    return waves, tasks


class Mailbox(NamedTuple):
    owner: str
    cursor: int
    last_letter: int  # or its cursor
    tenant: str

    @property
    def room(self) -> int:
        return max(MAX_LETTERS - (self.last_letter - self.cursor), 0)


class _MailPlan:
    def __init__(self, mailboxes: Mapping[str, Mailbox]) -> None:
        self.letters: list[tuple[str, int, str]] = []  # a spot, a number and a body
        self.news: dict[str, str] = {}  # the owners of the spots that get letters
        self._mailboxes = dict(mailboxes)

    def _append(self, id: str, bodies: Sequence[str]) -> None:
        box = self._mailboxes[id]
        self.letters += ((id, *letter) for letter in enumerate(bodies, box.last_letter + 1))
        self._mailboxes[id] = box._replace(last_letter=box.last_letter + len(bodies))
        self.news[id] = box.owner


class PostPlan(_MailPlan):
    """What `SpotStore.post` comes to, for the stores that have SQL. lua/post.lua is alike."""

    def __init__(self, postings: Sequence[Posting], mailboxes: Mapping[str, Mailbox]) -> None:
        super().__init__(mailboxes)
        self.results = [self._add(*posting) for posting in postings]

    def _add(self, id: str, letter: str, if_parked: bool, tenant: str) -> Posted:
        if (box := self._mailboxes.get(id)) is None:
            return Posted.NO_SPOT
        if tenant not in (ANY_TENANT, box.tenant):
            return Posted.OTHER_TENANT
        if not if_parked and Parking.of(box.owner):
            return Posted.PARKED
        if not box.room:
            return Posted.FULL
        self._append(id, [letter])
        return Posted.STORED


class ForwardPlan(_MailPlan):
    """What `SpotStore.forward` comes to, for the stores that have SQL. lua/forward.lua is alike."""

    def __init__(
        self,
        parts: Sequence[Forwarding],
        receipts: Mapping[str, int],
        mailboxes: Mapping[str, Mailbox],
    ) -> None:
        super().__init__(mailboxes)
        self.receipts: dict[str, int] = {}  # that have risen
        self.results = [self._add(part, receipts.get(part.sender, 0)) for part in parts]

    def _add(self, part: Forwarding, receipt: int) -> Forwarded:
        if (box := self._mailboxes.get(part.id)) is None:
            return Forwarded(receipt, Posted.NO_SPOT)
        fresh = [letter for letter in part.letters if letter[0] > receipt]
        if taken := fresh[: box.room]:
            self._append(part.id, [body for _, body in taken])
            receipt = self.receipts[part.sender] = taken[-1][0]
        return Forwarded(receipt, Posted.STORED if len(taken) == len(fresh) else Posted.FULL)
