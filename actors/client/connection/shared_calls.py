"""Items that threads bring at the same time share a store call, and so a sync."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ....messages import StoreUnavailable
from ....stores.contract.steps import in_steps
from ...runtime.execution.serial import SerialJob
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply


@attrs.frozen
class _Waiting:
    item: object
    size: int
    outcome: Reply


class SharedCall:
    """A thread that is alone makes its own call. Those that come meanwhile wait for one job.

    The `call` gives a result for each item. A partition has its own `SharedCall`, so that one that
    is down holds up no other.
    """

    def __init__(
        self,
        call: Callable[[list[Any]], Sequence[Any]],
        scheduler: Scheduler,
        submit: Callable[[Callable[[], None]], None],
        timeout: float,
    ) -> None:
        self._call = call
        self._scheduler = scheduler
        self._timeout = timeout
        self._callers: set[Reply] = set()  # the outcomes of those that are in `make`
        self._waiting: deque[_Waiting] = deque()
        self._job = SerialJob("a call that threads share", submit, self._call_for_all)

    def make(self, item: object, size: int) -> Any:
        outcome = Reply()
        try:
            self._callers.add(outcome)
            if len(self._callers) == 1 and not self._job.running():
                return self._call([item])[0]
            self._waiting.append(_Waiting(item, size, outcome))
            self._job.poke()
            if not self._scheduler.answered(outcome, self._timeout).block():
                raise StoreUnavailable(f"the store has not answered in {self._timeout} s")
            return outcome.result()
        finally:
            outcome.answer()  # so that it is not sent later, behind the caller's next
            self._callers.discard(outcome)

    def _call_for_all(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for step in in_steps(taken, lambda waiting: waiting.size):
            if wanted := [waiting for waiting in step if not waiting.outcome.done]:
                self._call_for(wanted)

    def _call_for(self, step: list[_Waiting]) -> None:
        try:
            results = self._call([waiting.item for waiting in step])
        except Exception as error:
            for waiting in step:
                waiting.outcome.fail(error)
        else:
            for waiting, result in zip(step, results, strict=True):
                waiting.outcome.answer(result)
