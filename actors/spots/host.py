"""The actor that holds spots, and routes their commands."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from ...messages import (
    AbortRelocation,
    ActorStopped,
    CaptureSpot,
    CommitRelocation,
    DrainNode,
    InvalidType,
    RelocateSpot,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotHostReport,
    SpotNotFound,
    StartSpot,
    StopSpot,
    Tick,
    TickwrightError,
    checks,
)
from ..runtime.actor import Actor
from ..runtime.waits import Answered, Reply
from . import relocation
from .durable.keeper import Keeper
from .durable.term import begin_term, end_term
from .fields import SpotTypes, check_spot_type
from .site import Site
from .spot import Spot
from .turns import SpotCell

ENTRY = "entry"


def _listed(classes: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(classes, type | Spot):
        raise InvalidType(f"types and messages must be lists of classes, not {classes!r}")
    return tuple(checks.several("types and messages", classes))


@attrs.define
class SpotHost(Actor):
    """Runs spots of the given `types`.

    `resources` is the host's own object, for `self.context.resources`. `messages` lists the attrs
    classes that may cross nodes. `entry` is a spot that starts with the host under the id "entry",
    and never moves. Plain handlers share `threads`, and `mailbox` bounds each spot's waiting mail.

    With `durable`, the store records each spot's owner and, every `checkpoint`, its state. The
    other nodes take over once this one has not renewed its `lease`.
    """

    types: tuple[type[Spot], ...] = attrs.field(converter=_listed)
    resources: Any = attrs.field(default=None, kw_only=True)
    messages: tuple[type, ...] = attrs.field(default=(), converter=_listed, kw_only=True)
    entry: Spot | None = attrs.field(default=None, kw_only=True)
    durable: bool = attrs.field(default=False, kw_only=True)
    checkpoint: checks.Duration = attrs.field(default=1.0, kw_only=True)
    lease: checks.Duration = attrs.field(default=10.0, kw_only=True)
    threads: int = attrs.field(default=32, kw_only=True)
    mailbox: int = attrs.field(default=1024, kw_only=True)
    _types: SpotTypes = attrs.field(init=False, repr=False)
    _site: Site = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.seconds("checkpoint", self.checkpoint)
        checks.seconds("lease", self.lease)
        checks.instance("durable", self.durable, bool)
        checks.whole("threads", self.threads)
        checks.whole("mailbox", self.mailbox)
        self._types = SpotTypes(self.types, self.messages)
        if self.entry is not None:
            check_spot_type(type(checks.instance("entry", self.entry, Spot)))

    def on_start(self) -> None:
        self._site = self.context.kept("site", self._open_site, close=self._close_site)
        self._site.pause(self.context.paused)

    def _open_site(self) -> Site:
        site = Site(self.context, self._types, self.resources, self.threads, self.mailbox)
        spawned = self.context.reply_later() or Reply()

        def open_entry(error: BaseException | None) -> None:
            if error or self.entry is None:
                spawned.fail(error) if error else spawned.answer()
                return
            try:
                relocation.start(site, ENTRY, self.entry, spawned, entry=True)
            except TickwrightError as refusal:  # this may be the lease's thread
                spawned.fail(refusal)

        if self.durable or self.messages:
            self.context.link.post.register(self.messages)
        if self.durable:
            times = (
                checks.seconds("checkpoint", self.checkpoint),
                checks.seconds("lease", self.lease),
            )
            joined = begin_term(site, *times)
            joined.watch(lambda: open_entry(joined.error))
        else:
            open_entry(None)
        return site

    def _report(self, reply: Reply | None) -> None:
        def answer() -> None:
            cells = list(self._site.spots.values())
            if reply:
                reply.answer(SpotHostReport(len(cells), sum(cell.holding for cell in cells)))

        if keeper := self._site.keeper:
            keeper.later(keeper.poll_now)
            keeper.later(keeper.checkpoint, saved := Reply())
            saved.watch(answer)
        else:
            answer()

    def on_receive(self, message: Any) -> None:
        reply = self.context.reply_later()
        try:
            self._route(message, reply)
        except TickwrightError as error:
            if reply is None or isinstance(message, SendToSpot):
                self.context.dead_letter(message, reply, error)
            else:
                reply.fail(error)

    def _route(self, message: object, reply: Reply | None) -> None:
        site = self._site
        match message:
            case SendToSpot(id, content):
                self._find(id).send(content, reply)
            case StartSpot(id, spot):
                relocation.start(site, id, site.types.check_listed(spot), reply)
            case StopSpot(id):
                cell = self._movable(id)
                if cell.capture or cell.holder not in (None, "arrival"):
                    raise RelocationError(
                        f"spot {id!r} is captured or moving: see that through first"
                    )
                cell.stop_after_mail(reply)
            case CaptureSpot(id):
                relocation.capture(self._movable(id), reply)
            case RestoreSpot(state):
                relocation.restore(site, state, reply, redefine=message.redefine)
            case CommitRelocation(id):
                relocation.commit(self._find(id), reply)
            case AbortRelocation(id):
                relocation.abort(self._find(id), reply)
            case RelocateSpot(id):
                keeper, tenure = self._keeper(), self._movable(id).tenure
                keeper.later(keeper.moves.relocate, tenure, message, reply)
            case DrainNode():
                keeper = self._keeper()
                keeper.later(keeper.moves.drain, reply)
            case Tick():
                self._report(reply)
            case _:
                raise InvalidType(
                    f"a SpotHost takes no {type(message).__name__}: wrap it in SendToSpot(id, ...)"
                )

    def _keeper(self) -> Keeper:
        if self._site.keeper is None:
            raise RelocationError("only a SpotHost with durable=True moves spots by itself")
        return self._site.keeper

    def _find(self, id: str) -> SpotCell:
        cell = self._site.spots.get(id)
        if cell is None:
            raise SpotNotFound(f"no spot {id!r} is at {self.context.name!r}")
        return cell

    def _movable(self, id: str) -> SpotCell:
        cell = self._find(id)
        if cell.spot is self.entry:
            raise RelocationError("the entry spot stays with its host: it can't move or be stopped")
        return cell

    def on_pause(self, paused: bool) -> None:
        self._site.pause(paused)

    def details(self) -> Mapping[str, Any]:
        site = self._site
        figures = {"spots": len(site.spots), "ticks": site.ticks, "failures": site.failures}
        times = {"lateness": site.lateness.figures(), "handler_time": site.handler_time.figures()}
        return figures | times | dict(site.keeper.figures if site.keeper else {})

    def running(self) -> Iterable[tuple[object, int]]:
        cells = (cell for cell in list(self._site.in_turn.values()) if isinstance(cell, SpotCell))
        return [(cell, cell.began) for cell in cells if cell.site is self._site]

    def _close_site(self, site: Site) -> None:
        context = self.context
        if site.keeper:
            end_term(site.keeper)
        site.pause(True)
        stops: list[Reply] = []
        for cell in reversed(list(site.spots.values())):
            stops.append(stopped := Reply())
            try:
                if cell.tenure:
                    context.abandon(f"spot {cell.id!r}: its turns since the last checkpoint")
                    cell.discard(ActorStopped(f"{context.name!r} has stopped"))
                    stopped.answer()
                # A captured spot may be running elsewhere by now, so this is not its end.
                elif cell.capture:
                    relocation.give_up(cell, stopped)
                else:
                    cell.stop_after_mail(stopped)
            except SpotNotFound:
                stopped.answer()
        for stopped in stops:
            Answered(stopped, context.time_left).block()
        for cell in list(site.spots.values()):
            if count := cell.discard(ActorStopped(f"{context.name!r} has stopped")):
                context.abandon(f"spot {cell.id!r}: {count} waiting message{'s' * (count > 1)}")
