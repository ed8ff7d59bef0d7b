"""Handlers that run on past their timeout."""

from ..actor import Context
from .executors import Executor
from .leased_batch import LeasedBatch

MOST_HUNG = 64  # of one worker, that give up their places. With more, it has failed.


class HungHandlers:
    """Each gives up its place among the worker's `concurrency`, and keeps only its key.

    Use it under the lock of `RunningKeys`.
    """

    def __init__(self, context: Context, executor: Executor) -> None:
        self._context = context
        self._executor = executor
        self._hung: dict[LeasedBatch, None] = {}
        self._extra_threads = 0

    def __contains__(self, leased: LeasedBatch) -> bool:
        return leased in self._hung

    def add(self, leased: LeasedBatch) -> bool:
        """Returns whether a place is free now."""
        self._hung[leased] = None
        self._report()
        if self._extra_threads < len(self._hung) <= MOST_HUNG:
            self._extra_threads += 1
            self._executor.add_place()
        return len(self._hung) <= MOST_HUNG

    def remove(self, leased: LeasedBatch) -> bool:
        """Its handler has returned. Returns whether a place is free now."""
        del self._hung[leased]
        self._report()
        return len(self._hung) >= MOST_HUNG

    def _report(self) -> None:
        count, problem = len(self._hung), None
        if count:
            problem = f"handlers hang past their timeout: {count}, first {next(iter(self._hung))}"
        if count > MOST_HUNG:
            problem = f"{problem}. No more than {MOST_HUNG} are replaced: restart this process"
        self._context.problem("hung", problem, failed=count > MOST_HUNG)
