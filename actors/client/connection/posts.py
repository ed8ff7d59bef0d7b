"""Letters that threads post at the same time share a store call, and so a sync."""

from collections import deque
from collections.abc import Callable

import attrs

from ....messages import StoreUnavailable
from ....stores.contract.spots import Posted, Posting
from ....stores.contract.steps import in_steps
from ....stores.contract.store import Store
from ...runtime.execution.serial import SerialJob
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply


@attrs.frozen
class _Waiting:
    posting: Posting
    outcome: Reply


class PostLane:
    """A thread that is alone makes its own call. Those that come meanwhile wait for one job.

    A partition has its own, so that one that is down holds up no other.
    """

    def __init__(
        self,
        store: Store,
        scheduler: Scheduler,
        submit: Callable[[Callable[[], None]], None],
        timeout: float,
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._timeout = timeout
        self._callers: set[Reply] = set()  # the outcomes of those that are in `post`
        self._waiting: deque[_Waiting] = deque()
        self._job = SerialJob("posting letters", submit, self._post_waiting)

    def post(self, posting: Posting) -> Posted:
        outcome = Reply()
        try:
            self._callers.add(outcome)
            if len(self._callers) == 1 and not self._job.running():
                return self._store.spots.post([posting])[0]
            self._waiting.append(_Waiting(posting, outcome))
            self._job.poke()
            if not self._scheduler.answered(outcome, self._timeout).block():
                raise StoreUnavailable(f"the store has not taken a letter in {self._timeout} s")
            return outcome.result()
        finally:
            outcome.answer()  # so that it is not posted later, behind the caller's next
            self._callers.discard(outcome)

    def _post_waiting(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for step in in_steps(taken, lambda waiting: len(waiting.posting.letter)):
            if wanted := [waiting for waiting in step if not waiting.outcome.done]:
                self._post_together(wanted)

    def _post_together(self, step: list[_Waiting]) -> None:
        try:
            results = self._store.spots.post([waiting.posting for waiting in step])
        except Exception as error:
            for waiting in step:
                waiting.outcome.fail(error)
        else:
            for waiting, posted in zip(step, results, strict=True):
                waiting.outcome.answer(posted)
