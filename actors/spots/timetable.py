"""One spot's timers, by name."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ...messages import TimerHandlerFailed, TimerStopped
from ..runtime.mail.events import describe
from .schedule import MS, Rule
from .services import HostServices
from .spot import Spot, declared
from .timer import SpotTimer

H = TypeVar("H", bound=HostServices)


class Timetable(ABC, Generic[H]):
    __slots__ = ("ended", "host", "id", "spot", "timers", "timers_wait")

    def __init__(self, host: H, id: str, spot: Spot) -> None:
        self.host = host
        self.id = id
        self.spot = spot
        self.timers: dict[str, SpotTimer] = {}
        self.timers_wait = False  # none is armed, as earlier mail is yet to be read
        self.ended = False

    @abstractmethod
    def timer_due(self, timer: SpotTimer) -> None: ...

    def add_timer(self, name: str, rule: Rule, delay: int = 0) -> SpotTimer:
        clock = self.host.clock
        now, (started_ms, fraction) = clock.monotonic_ns(), divmod(clock.time_ns(), MS)
        origin = now - fraction  # on a whole millisecond, as it will be captured
        due = origin + rule.period_ms * MS if rule.period_ms else now + delay
        timer = SpotTimer(self, name, rule, origin, started_ms, due)
        self.put_timer(timer)
        return timer

    def put_timer(self, timer: SpotTimer) -> None:
        self.cancel_timer(timer.name)
        self.timers[timer.name] = timer
        if not timer.stopped and not self.ended:
            timer.arm()

    def cancel_timer(self, name: str) -> bool:
        timer = self.timers.get(name)
        if timer is None or timer.stopped:
            return False
        self._stop_timer(timer)
        return True

    def _stop_timer(self, timer: SpotTimer) -> None:
        timer.stopped = True
        timer.disarm()
        # A declared name stays on record, or a restore would find it missing.
        if timer.name not in declared(type(self.spot)):
            self.timers.pop(timer.name, None)

    def _finish_tick(self, timer: SpotTimer, error: BaseException | None) -> None:
        rule, host = timer.rule, self.host
        host.ticks += 1
        if error is not None:
            host.failures += 1
            indices = (timer.deliveries, timer.last_slot)
            failed = TimerHandlerFailed(
                self.id, timer.name, rule.handler, *indices, *describe(error)
            )
            host.context.emit(failed, error)
        if timer.stopped:
            return
        if error is not None and rule.stop_on_error:
            self._stop_timer(timer)
            host.context.emit(TimerStopped(self.id, timer.name))
        elif rule.period_ms is None:
            self._stop_timer(timer)
        else:
            timer.plan_next(rule.period_ms)
            timer.arm()
