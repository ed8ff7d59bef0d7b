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
    InvalidValue,
    RelocateSpot,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotHostReport,
    SpotNotFound,
    SpotState,
    StartSpot,
    StopSpot,
    Tick,
    TickwrightError,
    UndrainNode,
    checks,
)
from ..actor import Actor
from ..client.spots.spot_types import SpotTypes, check_spot, check_spot_type
from ..client.values.record_classes import is_union
from ..runtime.waiting.waits import Reply
from . import relocation
from .durable.keeper import Keeper, KeeperOptions
from .spot import Spot
from .steps import MovePause
from .turns import HostedSpots, SpotCell

ENTRY = "entry"


def _listed(classes: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(classes, type | Spot) or is_union(classes):
        raise InvalidType(f"types and messages must be lists of classes, not {classes!r}")
    return tuple(checks.several("types and messages", classes))


@attrs.define
class SpotHost(Actor):
    """The actor that runs spots. It takes `StartSpot`, `SendToSpot` and the other spot commands.

    Args:
        types: The `Spot` classes that it runs.
        resources: Your own object, for `self.context.resources`.
        messages: The classes, or unions of them, that may cross nodes as mail, replies or
            broadcasts: attrs classes, dataclasses and pydantic models.
        entry: A spot that starts with the host under the id "entry", and never moves.
        durable: Have the store record each spot's owner and state. See `Spots`.
        checkpoint: How often a durable spot that has changed is saved. One that answers or
            broadcasts is saved at once.
        lease: The other nodes take over once this one has been silent for so long.
        sleep_after: A durable spot that has had no turn for so long leaves memory, until its
            next message or timer.
        rebalance: Give durable spots to other nodes, until their loads are within 10%.
        threads: That plain handlers share.
        mailbox: How many messages may wait for one spot.
    """

    _is_built_in = True
    types: tuple[type[Spot], ...] = attrs.field(converter=_listed)
    resources: Any = attrs.field(default=None, kw_only=True)
    messages: tuple[Any, ...] = attrs.field(default=(), converter=_listed, kw_only=True)
    entry: Spot | None = attrs.field(default=None, kw_only=True)
    durable: bool = attrs.field(default=False, kw_only=True)
    checkpoint: checks.Duration = attrs.field(default=1.0, kw_only=True)
    lease: checks.Duration = attrs.field(default=10.0, kw_only=True)
    sleep_after: checks.Duration | None = attrs.field(default=None, kw_only=True, hash=False)
    rebalance: bool = attrs.field(default=False, kw_only=True, hash=False)
    threads: int = attrs.field(default=32, kw_only=True)
    mailbox: int = attrs.field(default=1024, kw_only=True)
    _types: SpotTypes[Spot] = attrs.field(init=False, repr=False)
    _hosted: HostedSpots = attrs.field(init=False, repr=False)
    _keeper: Keeper | None = attrs.field(init=False, repr=False)  # if the spots are durable

    def __attrs_post_init__(self) -> None:
        self._keeper_options()
        checks.instance("durable", self.durable, bool)
        if not self.durable and (self.sleep_after is not None or self.rebalance):
            raise InvalidValue("sleep_after and rebalance need durable=True")
        checks.whole("threads", self.threads)
        checks.whole("mailbox", self.mailbox)
        self._types = SpotTypes(self.types, self.messages)
        if self.entry is not None:
            check_spot_type(type(check_spot(self.entry, "entry")))

    def _keeper_options(self) -> KeeperOptions:
        idle = self.sleep_after
        return KeeperOptions(
            checkpoint=checks.seconds("checkpoint", self.checkpoint),
            lease=checks.seconds("lease", self.lease),
            sleep_after=None if idle is None else checks.seconds("sleep_after", idle),
            rebalance=checks.instance("rebalance", self.rebalance, bool),
        )

    def on_start(self) -> None:
        self._hosted, self._keeper = self.context.kept("spots", self._open, close=self._close)
        self._hosted.pause(self.context.paused)

    def _open(self) -> tuple[HostedSpots, Keeper | None]:
        hosted = HostedSpots(self.context, self._types, self.resources, self.threads, self.mailbox)
        spawned = self.context.reply_later() or Reply()

        def open_entry(error: BaseException | None) -> None:
            if error or self.entry is None:
                spawned.fail(error) if error else spawned.answer()
                return
            try:
                relocation.check_start(hosted, ENTRY, self.entry)
                relocation.arrive(hosted, ENTRY, self.entry, None, spawned)
            except TickwrightError as refusal:  # this may be the lease's thread
                spawned.fail(refusal)

        if self.durable or self.messages:
            self.context.link.messenger.register(self.messages)
        if not self.durable:
            open_entry(None)
            return hosted, None
        keeper = Keeper(hosted, self._keeper_options())
        joined = keeper.join()
        joined.watch(lambda: open_entry(joined.error))
        return hosted, keeper

    def _report(self, reply: Reply | None) -> None:
        def answer() -> None:
            cells = list(self._hosted.spots.values())
            if reply:
                reply.answer(SpotHostReport(len(cells), sum(cell.holding for cell in cells)))

        if self._keeper:
            self._keeper.catch_up().watch(answer)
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
        hosted = self._hosted
        match message:
            case SendToSpot(id, content):
                self._find(id).send(content, reply)
            case StartSpot(id, spot):
                relocation.check_start(hosted, id, self._types.check_listed(spot))
                self._arrive(id, spot, None, reply)
            case StopSpot(id):
                cell = self._movable(id)
                if cell.capture or isinstance(cell.holder, MovePause):
                    raise RelocationError(
                        f"spot {id!r} is captured or moving: see that through first"
                    )
                cell.stop_after_mail(reply)
            case CaptureSpot(id):
                relocation.capture(self._movable(id), reply)
            case RestoreSpot(state):
                spot, state = relocation.rebuild(hosted, state, redefine=message.redefine)
                self._arrive(state.id, spot, state, reply)
            case CommitRelocation(id):
                relocation.commit(self._find(id), reply)
            case AbortRelocation(id):
                relocation.abort(self._find(id), reply)
            case RelocateSpot(id):
                self._durable().relocate(self._movable(id), message, reply)
            case DrainNode():
                self._durable().drain(reply)
            case UndrainNode():
                self._durable().undrain(reply)
            case Tick():
                self._report(reply)
            case _:
                raise InvalidType(
                    f"a SpotHost takes no {type(message).__name__}: wrap it in SendToSpot(id, ...)"
                )

    def _arrive(self, id: str, spot: Spot, state: SpotState | None, reply: Reply | None) -> None:
        if self._keeper:
            self._keeper.start(id, spot, state, reply)
        else:
            relocation.arrive(self._hosted, id, spot, state, reply)

    def _durable(self) -> Keeper:
        if self._keeper is None:
            raise RelocationError("only a SpotHost with durable=True moves spots by itself")
        return self._keeper

    def _find(self, id: str) -> SpotCell:
        cell = self._hosted.spots.get(id)
        if self._keeper and (cell is None or cell.holder):
            self._keeper.rouse(id)
            cell = self._hosted.spots.get(id)
        if cell is None:
            raise SpotNotFound(f"no spot {id!r} is at {self.context.name!r}")
        return cell

    def _movable(self, id: str) -> SpotCell:
        cell = self._find(id)
        if cell.spot is self.entry:
            raise RelocationError("the entry spot stays with its host: it can't move or be stopped")
        return cell

    def on_pause(self, paused: bool) -> None:
        self._hosted.pause(paused)

    def details(self) -> Mapping[str, Any]:
        hosted = self._hosted
        figures = {"spots": len(hosted.spots), "ticks": hosted.ticks, "failures": hosted.failures}
        times = {
            "lateness": hosted.lateness.figures(),
            "handler_time": hosted.handler_time.figures(),
        }
        return figures | times | dict(self._keeper.figures if self._keeper else {})

    def running(self) -> Iterable[tuple[object, int]]:
        cells = (cell for cell in list(self._hosted.in_turn.values()) if isinstance(cell, SpotCell))
        return [(cell, cell.began) for cell in cells if cell.host is self._hosted]

    def _close(self, kept: tuple[HostedSpots, Keeper | None]) -> None:
        context, (hosted, keeper) = self.context, kept
        if keeper:
            keeper.leave()
        hosted.pause(True)
        stops: list[Reply] = []
        for cell in reversed(list(hosted.spots.values())):
            stops.append(stopped := Reply())
            try:
                if cell.durable:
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
            context.scheduler.answered(stopped, context.time_left).block()
        for cell in list(hosted.spots.values()):
            if count := cell.discard(ActorStopped(f"{context.name!r} has stopped")):
                context.abandon(f"spot {cell.id!r}: {count} waiting message{'s' * (count > 1)}")
