"""The worker of one queue of a `TaskWorker`."""

# pyright: reportPrivateUsage=false

import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable

import attrs

from ...messages import Batch, checks
from ...stores.contract.calls import VERSION, CallTerms, load_terms
from ..actor import Context
from ..client.backlog import batches
from ..client.backlog.batches import ClaimOptions
from ..client.calls.line import Misfit
from ..runtime.time.clock import nanoseconds
from ..worker.executors import Dispatcher, Executor, OnBoth
from ..worker.misfits import leave_to_another
from ..worker.places import Places
from ..worker.worker import BacklogWorker
from .children import Children
from .running import Runnable

_MOST_CACHED = 1024


@attrs.define
class Figures:
    """Of one function, in this process. They take no lock, so a count may rarely be lost."""

    runs: int = 0
    failures: int = 0
    seconds: float = 0.0

    def add(self, nanoseconds: int, error: BaseException | None = None) -> None:
        self.runs += 1
        self.seconds += nanoseconds / 1e9
        if error is not None and batches.put_off_by(error) is None:
            self.failures += 1


@attrs.define
class Routes:
    """What the queues of one `TaskWorker` share. It outlives restarts."""

    find: Callable[[str], Runnable | None]
    children: Children
    places: Places | None
    plain_keep: int | None = None  # with it, a task that is no call is one of its `kind`
    figures: defaultdict[str, Figures] = attrs.Factory(lambda: defaultdict(Figures))


@attrs.define
class QueueWorker(BacklogWorker):
    routes: Routes = attrs.field(kw_only=True)
    usual_keep: int = attrs.field(kw_only=True)

    def __attrs_post_init__(self) -> None:
        BacklogWorker.__attrs_post_init__(self)
        self._options = self._options._replace(keep=self.usual_keep, wants_calls=True)

    def _shared_places(self, context: Context) -> Places | None:
        return BacklogWorker._shared_places(self, context) or self.routes.places

    def _executor(self, context: Context, dispatcher: Dispatcher) -> Executor:
        handler = functools.partial(_run, context, self.routes)
        return OnBoth(context, handler, dispatcher, self.concurrency)

    def _router(self, options: ClaimOptions) -> Callable[[str, str], ClaimOptions]:
        known: dict[str, ClaimOptions] = {}
        routes = self.routes

        def route(kind: str, stored: str) -> ClaimOptions:
            if found := known.get(stored):
                return found
            found = _options_for(options, routes, kind, stored)
            is_common = found.terms and not (found.terms.given_id or found.terms.reply)
            if stored and is_common and len(known) < _MOST_CACHED:
                known[stored] = found
            return found

        return route


def _options_for(options: ClaimOptions, routes: Routes, kind: str, stored: str) -> ClaimOptions:
    options = options._replace(is_quick=False)
    if not stored and routes.plain_keep is None:
        return options._replace(misfit="it is no function task, and so needs a BacklogWorker")
    terms = load_terms(stored) if stored else CallTerms(kind, routes.plain_keep or 0)
    if terms.version != VERSION:
        return options._replace(misfit=f"it has version {terms.version!r}: upgrade Tickwright")
    if (runnable := routes.find(terms.function)) is None:
        return options._replace(misfit="this node has no such task")
    its = runnable.options
    timeout = its.timeout and nanoseconds(checks.seconds("timeout", its.timeout))
    is_usual = (
        terms.keep == options.keep and not (timeout or runnable.is_async) and runnable.is_brief
    )
    return options._replace(
        attempts=its.attempts,
        backoff=checks.seconds("backoff", its.backoff, zero=True),
        retry_on=its.retry_on,
        timeout=timeout or None,
        keep=terms.keep,
        is_quick=is_usual,
        is_async=runnable.is_async,
        terms=terms,
        runnable=runnable,
    )


def _run(context: Context, routes: Routes, batch: Batch) -> Awaitable[None] | None:
    runnable: Runnable = batch._claim.options.runnable
    figures, now = routes.figures[runnable.options.name], context.clock.monotonic_ns
    began = now()
    try:
        rest = runnable.run(batch, routes.children)
    except Misfit as misfit:
        raise leave_to_another(context, batch, str(misfit)) from None
    except BaseException as error:
        figures.add(now() - began, error)
        raise
    if rest is None:
        return figures.add(now() - began)

    async def finish() -> None:
        try:
            await rest
        except BaseException as error:
            figures.add(now() - began, error)
            raise
        figures.add(now() - began)

    return finish()
