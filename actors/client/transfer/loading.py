"""Adds an export's rows to a store."""

import itertools
from collections import Counter
from collections.abc import Iterator

from ....messages import RelocationError, SpotState
from ....stores.contract import text
from ....stores.contract.backlog import TaskName
from ....stores.contract.journals import Addition, Owner, read_all
from ....stores.contract.queues import Limits
from ....stores.contract.spots import ASLEEP, NewSpot, SavedState
from ....stores.contract.store import Store
from ....stores.enqueueing import find, load_name
from ..backlog.queues import all_settings, apply_settings
from .import_lines import Row
from .spot_lines import DATA_KINDS
from .task_lines import STATES


class Loading:
    """One import. Unless it is to `replace`, what the store had before wins."""

    def __init__(self, store: Store, *, replace: bool) -> None:
        self._store = store
        self._replace = replace
        self._had: set[bytes] = set()  # the identities of the lines that lost
        self._configured = set(map(text.escape, all_settings(store)))
        self._space: tuple[str, dict[str, str]] = ("", {})  # the last one, as it was read
        self._journal: tuple[Owner | None, Counter[int]] = (None, Counter())  # likewise

    def add(self, rows: list[Row], now: int) -> Iterator[str]:
        """Yields what to count each row as."""
        store, new = self._store, list[Row]()
        for row in rows:
            if self._loses(row):
                self._had.add(row.identity)
                yield f"{row.kind} that exists"
            else:
                new.append(row)
        for queue in (row.content for row in new if row.kind == "queue"):  # before its tasks
            paused = store.queues.paused_tenants(queue.name)
            for tenant in sorted({*paused, *queue.paused_tenants}):
                list(store.queues.pause_tenant(queue.name, tenant, tenant in queue.paused_tenants))
            no_limits = dict.fromkeys(store.queues.settings(queue.name).tenants, Limits()._asdict())
            tenants = no_limits | queue.settings.get("tenants", {})
            list(apply_settings(store, queue.name, queue.settings | {"tenants": tenants}))
            yield "queue"
        if timers := [row.content for row in new if row.kind == "timer"]:
            store.timers.load(timers)
        for kind in STATES:
            if entries := [row.content for row in new if row.kind == kind]:
                added = store.backlog.load(entries)
                yield from [kind] * added + [f"{kind} that exists"] * (len(entries) - added)
        additions = (row.content for row in new if row.kind == "journal")
        for owner, its in itertools.groupby(additions, lambda addition: addition.owner):
            yield from self._add_to_journal(owner, list(its))
        for row in new:
            if row.kind == "record":
                space, name, value = row.content
                holder = store.records.hold(space, "import", 10**6)[0]
                store.records.write(space, holder, {name: value})
                store.records.release(space, "import")
            if row.kind == "name":
                yield "name" if load_name(store, *row.content) else "name that exists"
            if row.kind in DATA_KINDS:
                yield row.kind if store.spot_data.load(*row.content) else f"{row.kind} that exists"
            if row.kind == "spot":
                (is_new,) = store.spots.create([_with_alarm(row.content, now)])
                yield "spot" if is_new else "spot that exists"
            elif row.kind in ("timer", "record"):
                yield f"{row.kind} that repeats an earlier line" if row.repeats else row.kind

    def _add_to_journal(self, owner: Owner, additions: list[Addition]) -> list[str]:
        """It gets the entries that it lacks, as an import may have been cut short before."""
        journals = self._store.journals
        if self._journal[0] != owner:
            self._journal = owner, Counter(hash(it[1:]) for it in read_all(journals, owner))
        had, new = self._journal[1], list[Addition]()
        for addition in additions:
            had[identity := hash((addition.at, addition.text))] -= 1
            new += [addition] * (had[identity] < 0)
        if new:
            journals.add(new)
            record = find(self._store, owner.queue, TaskName(owner.key, owner.id))
            if record is None or record.kept_until:
                journals.end(owner, (record and record.kept_until) or 0)
        return ["journal"] * len(new) + ["journal that exists"] * (len(additions) - len(new))

    def _loses(self, row: Row) -> bool:
        """Tasks and spots are not looked up, as the store itself refuses those that it has."""
        if self._replace or row.repeats:
            return row.identity in self._had
        if row.kind == "timer":
            timer = row.content
            return self._store.timers.get(timer.queue, timer.key, timer.name) is not None
        if row.kind == "record":
            space, name, _ = row.content
            if self._space[0] != space:
                self._space = (space, self._store.records.read(space))
            return name in self._space[1]
        return row.kind == "queue" and row.content.name in self._configured


def _with_alarm(spot: NewSpot, now: int) -> NewSpot:
    """One that is asleep must wake for its next timer."""
    if spot.owner != ASLEEP:
        return spot
    try:
        timers = SpotState.from_json(text.to_bytes(SavedState.of(spot.state).json)).timers
    except RelocationError:  # the node that adopts it will park it, and say why
        return spot._replace(owner="")
    waits = [max(it.next_due_at_unix_ms * 1000 - now, 0) for it in timers if not it.stopped]
    return spot._replace(wake_in=min(waits, default=None))
