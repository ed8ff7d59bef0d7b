"""The part of `ActorSystem` that erases a tenant: it fences all nodes, and then removes."""

from collections import Counter
from typing import TYPE_CHECKING

from ....messages import AskTimeout, InvalidValue, checks
from ....stores.contract import text
from ....stores.contract.store import Store
from ...runtime.waiting.twins import HasTwins, twin
from ...runtime.waiting.waits import NewReply, Reply
from ..connection.link import StoreLink
from ..connection.messenger import Kind
from ..nodes.nodes import peers
from .removal import remove_all

if TYPE_CHECKING:
    from ..outbox.outbox import Outbox

_MOST_ROUNDS = 5  # whatever comes after those is new
_LOOK_EVERY = 0.25  # seconds, for a node that has died


class Eraser(HasTwins):
    _link: StoreLink
    outbox: "Outbox | None"

    @twin
    async def erase(self, *, tenant: str, timeout: checks.Duration | None = 60.0) -> dict[str, int]:
        """Remove all that a `tenant` has, for good. If it is cut short, call it again.

        First every node calls off the tenant's running tasks and spots, which can then store
        nothing more. So don't call it from one of those. It then goes in steps. Returns how many
        "spots", "timers", "tasks", "settings" and "outbox" calls went.

        Raises:
            InvalidValue: It is the default tenant.
            AskTimeout: A live node has not answered within `timeout`.
        """
        name, patience = text.stored_name("tenant", tenant), checks.timeout(timeout)
        if not name:
            raise InvalidValue("the default tenant can't be erased, as all other work has it")
        counts = Counter(spots=0, timers=0, tasks=0, settings=0, outbox=0)
        for _ in range(_MOST_ROUNDS):
            before = counts.total()
            counts.update(await self._tell_nodes(Kind.FENCE, name, patience))
            if self.outbox:
                counts["outbox"] += await self.outbox._erase(name)  # pyright: ignore[reportPrivateUsage]
            for step in await self._link.calls.steps(
                lambda store: remove_all(store, name, self._link)
            ):
                counts.update(step)
            if counts.total() == before:
                break
        await self._tell_nodes(Kind.UNFENCE, name, patience)
        return dict(counts)

    async def _tell_nodes(self, kind: Kind, tenant: str, patience: float | None) -> Counter[str]:
        link, counts = self._link, Counter[str]()
        replies = {
            (peer.name, peer.box): await NewReply() for peer in await link.calls.quick(peers)
        }

        def send(store: Store) -> None:
            for (_, box), reply in replies.items():
                store.nodes.send(box, [link.messenger.envelope(kind, tenant, reply).dump()])

        if all(box != link.messenger.box for _, box in replies):  # as when its lease has lapsed
            link.fences.close(tenant, Reply()) if kind is Kind.FENCE else link.fences.open(tenant)
        try:
            await link.calls.quick(send)
            for (node, box), reply in replies.items():
                counts.update(await self._answer_of(node, box, reply, patience))
        finally:
            for reply in replies.values():
                reply.answer()
        return counts

    async def _answer_of(
        self, node: str, box: str, reply: Reply, patience: float | None
    ) -> dict[str, int]:
        link = self._link
        began = link.scheduler.monotonic()
        while True:
            try:
                return await link.messenger.wait(reply, _LOOK_EVERY, f"node {node!r}") or {}
            except AskTimeout:
                link.messenger.collect()
            if all(peer.box != box for peer in await link.calls.quick(peers)):
                return {}
            if patience is not None and link.scheduler.monotonic() > began + patience:
                raise AskTimeout(f"node {node!r} did not answer in {patience} s: erase again")
