"""The actor that captures items while the host is quiet."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from ...messages import CaptureOff, InvalidType, InvalidValue, SweepReport, Tick, checks
from ...stores.files.source import CaptureSource
from ..actor import Actor
from .sweeps import Sweeps


def _listed(sources: CaptureSource | Iterable[CaptureSource] | None) -> tuple[CaptureSource, ...]:
    several = isinstance(sources, Iterable) and not isinstance(sources, str)
    given: Any = sources if several else [] if sources is None else [sources]
    listed = tuple(checks.instance("each source", source, CaptureSource) for source in given)
    if len({source.identity for source in listed}) < len(listed):
        raise InvalidValue("two sources have the same identity: give one a name=")
    return listed


@attrs.define
class CaptureSweeper(Actor):
    """The actor that captures items, oldest first, while the host is quiet.

    It answers `Tick` with a `SweepReport`.

    Args:
        sources: One or several of `Folder`, `Transcripts` or your own `CaptureSource`.
        idle_after: How long the host must have been quiet.
        batch: The most items in one sweep.
        attempts: An item that has failed so often is quarantined.
        quiet: Your own test of whether the host is quiet, in place of `system.idle`.
        enabled: With False it does nothing, and says so once.
    """

    _is_built_in = True
    sources: tuple[CaptureSource, ...] = attrs.field(converter=_listed)
    idle_after: checks.Duration = attrs.field(default=120.0, kw_only=True)
    batch: int = attrs.field(default=5, kw_only=True)
    attempts: int = attrs.field(default=2, kw_only=True)
    quiet: Callable[[], object] | None = attrs.field(default=None, kw_only=True)
    enabled: bool = attrs.field(default=True, kw_only=True)
    _sweeps: Sweeps | None = attrs.field(init=False, default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.seconds("idle_after", self.idle_after, zero=True)
        checks.whole("batch", self.batch)
        checks.whole("attempts", self.attempts)
        if self.quiet is not None:
            checks.function("quiet", self.quiet)

    @property
    def _off(self) -> str | None:
        if not self.enabled:
            return "it is switched off"
        return None if self.sources else "it has no source"

    def on_start(self) -> None:
        context, idle = self.context, self.context.system.idle
        if reason := self._off:
            context.kept("said", lambda: context.emit(CaptureOff(context.name, reason)))
            return
        idle_after = checks.seconds("idle_after", self.idle_after, zero=True)
        quiet = self.quiet or (lambda: not idle.in_flight and idle.quiet_for >= idle_after)
        limits = (self.batch, self.attempts)
        self._sweeps = context.kept(
            "sweeps",
            lambda: Sweeps(context, self.sources, quiet, *limits, watches_requests=not self.quiet),
            close=Sweeps.close,
        )
        context.tick_by_default(min(max(idle_after / 4, 0.1), 30))

    def on_receive(self, message: Any) -> SweepReport | None:
        if not isinstance(message, Tick):
            raise InvalidType(f"a CaptureSweeper takes Tick, not {type(message).__name__}")
        if self._sweeps is None:
            return SweepReport(skipped=self._off)
        return self._sweeps.ask(self.context.reply_later())

    def details(self) -> Mapping[str, Any]:
        if self._sweeps is None:
            return {"off": self._off}
        ledgers = self._sweeps.ledgers
        return {
            **self._sweeps.figures,
            "files_waiting": sum(len(ledger.ready) for ledger in ledgers),
            "quarantined": sum(len(ledger.quarantined) for ledger in ledgers),
            "sources": {
                ledger.source.identity: {
                    "files_waiting": len(ledger.ready),
                    "quarantined": len(ledger.quarantined),
                    "error": self._sweeps.error_of(ledger),
                }
                for ledger in ledgers
            },
        }

    def running(self) -> Iterable[tuple[object, int]]:
        return self._sweeps.job.running() if self._sweeps else ()
