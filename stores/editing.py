"""The backlog's uncommon calls, for all stores: read keys, run the rules, and write back."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from ..messages import StoreError
from .contract.backlog import (
    Action,
    Claimed,
    Finished,
    News,
    Remedy,
    Settled,
    Settlement,
    TaskName,
    Wanted,
)
from .contract.tasks import TaskRecord
from .rules.edits import Edit, ToRead

T = TypeVar("T")

KEYS_AN_EDIT = 250  # so that no other writer waits long
_ACK_ALL = Action.ACK_ALL  # to look up a member takes long enough for a drain to feel it


class EditedBacklog(ABC):
    """A store supplies the abstract methods, and the rest of `BacklogStore`."""

    @abstractmethod
    def _edit(
        self, queue: str, wanted: ToRead, change: Callable[[Edit], T], *, sync: bool = True
    ) -> T:
        """One atomic step, for keys of one group. It may call `change` again, on a new `Edit`.

        Without `sync`, a power cut may undo it.
        """

    @abstractmethod
    def _acknowledge(self, queue: str, fences: Mapping[str, int], keep: int) -> Mapping[str, int]:
        """As `acknowledge`, for keys of one group. With how many tasks each still has."""

    @abstractmethod
    def _add(self, records: Sequence[TaskRecord]) -> list[TaskRecord]:
        """Store those whose ids their keys don't know, and return them. All are of one group."""

    @abstractmethod
    def _claim(self, wanted: Wanted) -> Claimed:
        """It need not acknowledge anything."""

    def _acknowledge_workflows(
        self, queue: str, settlements: Sequence[Settlement], keep: int
    ) -> Mapping[str, int]:
        """As `_acknowledge`, and their journals end too. A store may leave them to the rules."""
        return {}

    def _groups(self, queue: str, items: Sequence[T], key: Callable[[T], str]) -> list[Sequence[T]]:
        """The keys of a group can be changed in one step."""
        return [items]

    def claim(self, wanted: Wanted) -> Claimed:
        if not wanted.after:
            return self._claim(wanted)
        ended = self.acknowledge(wanted.queue, wanted.after, wanted.keep)
        try:
            return self._claim(wanted._replace(after=None))._replace(acknowledged=ended)
        except StoreError as error:
            return Claimed([], 0, [], error, None, ended)

    def settle(self, queue: str, settlements: Sequence[Settlement]) -> Settled:
        """A group that fails holds up no other."""
        left: dict[str, int | None] = {}
        trouble = None
        for group in self._groups(queue, settlements, _key_of):
            try:
                self._settle(queue, group, left)
            except StoreError as error:
                trouble = trouble or error
        return Settled(left, trouble)

    def acknowledge(self, queue: str, fences: Mapping[str, int], keep: int = 0) -> Collection[str]:
        if len(groups := self._groups(queue, list(fences), str)) == 1:
            return self._acknowledge(queue, fences, keep)
        ended: list[str] = []
        for keys in groups:
            with contextlib.suppress(StoreError):  # `settle` meets it again, and tells of it
                ended += self._acknowledge(queue, {key: fences[key] for key in keys}, keep)
        return ended

    def cancel(self, queue: str, key: str, id: str, keep: int = 0) -> bool:
        return self._edit(queue, {key: [id]}, lambda edit: edit.cancel(TaskName(key, id), keep))

    def cancel_many(self, queue: str, names: Sequence[TaskName], keep: int) -> None:
        for step in (it for group in self._groups(queue, names, _key_of) for it in _edits(group)):
            self._edit(
                queue, _by_key(step), lambda edit, some=step: [edit.cancel(n, keep) for n in some]
            )

    def tell(self, queue: str, name: TaskName, news: Sequence[News]) -> bool:
        return self._edit(queue, {name.key: [name.id]}, lambda edit: edit.tell(name, news))

    def finish(self, queue: str, key: str, task: Finished) -> bool:
        return self._edit(queue, {key: [task.id]}, lambda edit: edit.finish(key, task), sync=False)

    def remedy(self, queue: str, dead: Sequence[TaskName], remedy: Remedy) -> int:
        # The last step goes first, as each puts its tasks ahead of those before it.
        steps = [step for group in self._groups(queue, dead, _key_of) for step in _edits(group)]
        return sum(
            self._edit(queue, _by_key(step), lambda edit, some=step: edit.remedy(some, remedy))
            for step in reversed(steps)
        )

    def load(self, records: Sequence[TaskRecord]) -> int:
        count = 0
        for queue, of_queue in itertools.groupby(records, lambda record: record.queue):
            for group in self._groups(queue, [*map(_as_loaded, of_queue)], _key_of):
                added = self._add(group)
                count += len(added)
                for step in _edits([record for record in added if _changes_its_key(record)]):
                    self._edit(
                        queue, _by_key(step), lambda edit, some=step: [*map(edit.take_in, some)]
                    )
        return count

    def _settle(
        self, queue: str, settlements: Sequence[Settlement], left: dict[str, int | None]
    ) -> None:
        plain = defaultdict[int, dict[str, int]](dict)
        journaled = defaultdict[int, list[Settlement]](list)
        for each in settlements:
            if each.action is not _ACK_ALL or each.progress or each.results or each.is_awaited:
                continue
            if each.has_journal:
                journaled[each.keep].append(each)
            else:
                plain[each.keep][each.key] = each.fence
        for keep, fences in plain.items():
            left |= self._acknowledge(queue, fences, keep)
        for keep, some in journaled.items():
            left |= self._acknowledge_workflows(queue, some, keep)
        for step in _edits([each for each in settlements if each.key not in left]):
            left |= self._edit(
                queue,
                {each.key: () for each in step},
                lambda edit, some=step: {each.key: edit.settle(each) for each in some},
                sync=False,
            )


def keys_by_fence(fences: Mapping[str, int]) -> dict[int, list[str]]:
    if len(distinct := set(fences.values())) == 1:  # as for the keys of one claim
        return {distinct.pop(): list(fences)}
    groups: dict[int, list[str]] = {}
    for key, fence in fences.items():
        groups.setdefault(fence, []).append(key)
    return groups


def _key_of(item: Settlement | TaskName | TaskRecord) -> str:
    return item.key


def _edits(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[start : start + KEYS_AN_EDIT] for start in range(0, len(items), KEYS_AN_EDIT)]


def _by_key(tasks: Iterable[TaskName | TaskRecord]) -> ToRead:
    ids: dict[str, list[str]] = {}
    for task in tasks:
        ids.setdefault(task.key, []).append(task.id)
    return ids


def _as_loaded(record: TaskRecord) -> TaskRecord:
    if record.state.has_ended or not record.attempts:
        return record
    return record._replace(notes=record.notes._replace(attempts=record.attempts))


def _changes_its_key(record: TaskRecord) -> bool:
    return record.notes.holds_key if record.state.has_ended else record.attempts > 0
