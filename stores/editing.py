"""The backlog's uncommon calls, for all stores: read keys, run the rules, and write back."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ..messages import StoreError
from .contract.backlog import Action, Finished, Remedy, Settled, Settlement, TaskName
from .contract.tasks import TaskRecord
from .rules.edits import Edit, ToRead

T = TypeVar("T")

KEYS_AN_EDIT = 250  # so that no other writer waits long


class EditedBacklog(ABC):
    """A store supplies the abstract methods, and the rest of `BacklogStore`."""

    _most_acknowledged = 1  # tasks of a batch, for `_acknowledge`

    @abstractmethod
    def _edit(
        self, queue: str, wanted: ToRead, change: Callable[[Edit], T], *, sync: bool = True
    ) -> T:
        """One atomic step, for keys of one group. It may call `change` again, on a new `Edit`.

        Without `sync`, a power cut may undo it.
        """

    @abstractmethod
    def _acknowledge(self, queue: str, fences: Mapping[str, int]) -> Iterable[str]:
        """The quick way, for those keys whose tasks are all in the batch, and are nothing special.

        Returns those. All keys are of one group.
        """

    @abstractmethod
    def _add(self, records: Sequence[TaskRecord]) -> list[TaskRecord]:
        """Store those whose ids their keys don't know, and return them. All are of one group."""

    def _groups(self, queue: str, items: Sequence[T], key: Callable[[T], str]) -> list[Sequence[T]]:
        """The keys of a group can be changed in one step."""
        return [items]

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

    def cancel(self, queue: str, key: str, id: str) -> bool:
        return self._edit(queue, {key: [id]}, lambda edit: edit.cancel(TaskName(key, id)))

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
        ack_all, most = Action.ACK_ALL, self._most_acknowledged
        fences = {
            key: fence
            for key, fence, action, done, _, _, _, progress, results in settlements
            if action is ack_all and len(done) <= most and not (progress or results)
        }
        if fences:
            left |= dict.fromkeys(self._acknowledge(queue, fences), 0)
        for step in _edits([each for each in settlements if each.key not in left]):
            left |= self._edit(
                queue,
                {each.key: () for each in step},
                lambda edit, some=step: {each.key: edit.settle(each) for each in some},
                sync=False,
            )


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
