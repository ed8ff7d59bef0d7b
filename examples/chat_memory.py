"""A chat-memory pipeline, in three stages, for each tenant and conversation.

1. Extract facts once a conversation has been quiet for 30 s, or at once after five turns.
2. Merge them into the conversation's summary, a minute after the first new fact.
3. Refresh the tenant's profile, ten minutes after the first new summary.

The text lives in the host's own database, here a few dictionaries. The timers say only when to
look at it, so each stage may safely run twice. Run this file to see an hour pass in a moment.
"""

from collections import defaultdict

from tickwright.actors import ActorSystem, BacklogWorker, ManualClock, ShardScanner
from tickwright.messages import Batch

TURNS_AT_MOST = 5


class ChatMemory:
    def __init__(self, system: ActorSystem) -> None:
        self.system = system
        self.turns = defaultdict(list)  # by tenant and conversation
        self.extracted = defaultdict(int)
        self.summaries = defaultdict(dict)  # by tenant, then conversation
        self.began = system.clock.now()
        system.spawn(ShardScanner())
        # One queue, so that the priorities decide between the stages when there is a crowd.
        system.spawn(BacklogWorker("memory", self.handle))

    def on_turn(self, tenant: str, chat: str, text: str) -> None:
        self.turns[tenant, chat].append(text)
        timers = self.system.timers
        timers.set("memory", chat, tenant=tenant, name="extract", delay=30, priority=2)
        if len(self.turns[tenant, chat]) - self.extracted[tenant, chat] >= TURNS_AT_MOST:
            timers.flush("memory", chat, tenant=tenant, name="extract")

    def handle(self, batch: Batch) -> None:
        stages = {"extract": self.extract, "summarize": self.summarize, "profile": self.profile}
        for task in batch:
            result = stages[task.kind](batch.tenant, batch.key)
            seconds = (self.system.clock.now() - self.began).total_seconds()
            print(f"{seconds:4.0f} s  {batch.tenant}/{batch.key}: {task.kind}, {result}")
            batch.done(task)

    def extract(self, tenant: str, chat: str) -> str:
        count = len(self.turns[tenant, chat])
        new, self.extracted[tenant, chat] = count - self.extracted[tenant, chat], count
        self.next_stage(tenant, chat, "summarize", delay=60, priority=1)
        return f"{new} new turns"

    def summarize(self, tenant: str, chat: str) -> str:
        self.summaries[tenant][chat] = self.extracted[tenant, chat]
        self.next_stage(tenant, "profile", "profile", delay=600, priority=0)
        return f"{self.summaries[tenant][chat]} turns"

    def profile(self, tenant: str, _: str) -> str:
        return f"{len(self.summaries[tenant])} conversations"

    def next_stage(self, tenant: str, key: str, name: str, delay: float, priority: int) -> None:
        """With "earlier", more work never puts off a stage that is already waiting."""
        self.system.timers.set(
            "memory",
            key,
            tenant=tenant,
            name=name,
            delay=delay,
            priority=priority,
            if_exists="earlier",
        )


if __name__ == "__main__":
    clock = ManualClock()
    with ActorSystem("sqlite:///:memory:", clock=clock) as system:
        memory = ChatMemory(system)
        for turn in range(7):
            memory.on_turn("acme", "billing", f"turn {turn}")
            clock.advance(5)
        memory.on_turn("acme", "support", "hello")
        memory.on_turn("acme", "support", "goodbye")
        clock.advance(3600)
