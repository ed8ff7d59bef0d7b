"""The actor that expires rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from ...messages import ExpireAll, InvalidType, Tick, checks
from ...stores.tables.shape import Shape
from ..actor import Actor
from ..runtime.waiting.waits import Answered
from .passes import Passes, Run, checked_shapes

Shapes = Iterable[Shape] | Callable[[], Iterable[Shape]]


def _listed(shapes: Shapes) -> Shapes:
    if isinstance(shapes, Shape):
        raise InvalidType("shapes must be a list, or a function that returns one")
    return shapes if callable(shapes) else checked_shapes(shapes)


@attrs.define
class TtlExpirer(Actor):
    """The actor that removes expired rows. It answers `Tick` and `ExpireAll` with `RowsExpired`.

    Args:
        shapes: A list of `Shape`, or a function that returns one and is asked on every pass.
        interval: Between two walks over a shape, whichever nodes or processes make them.
        batch: How many rows of each shape a pass examines. By default 1,000, and in SQLite
            as many more as keep its other writers waiting for about 20 ms.
        rate: The most rows a second. By default there is no limit.
    """

    _is_built_in = True
    shapes: Shapes = attrs.field(converter=_listed)
    interval: checks.Duration = attrs.field(default=60.0, kw_only=True)
    batch: int | None = attrs.field(default=None, kw_only=True)
    rate: int | None = attrs.field(default=None, kw_only=True)
    _passes: Passes = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        checks.seconds("interval", self.interval)
        if self.batch is not None:
            checks.whole("batch", self.batch, most=1_000_000)
        if self.rate is not None:
            checks.whole("rate", self.rate)

    def on_start(self) -> None:
        context, shapes = self.context, self.shapes
        listed = shapes if callable(shapes) else lambda: shapes
        context.tick_by_default(self.interval)
        self._passes = context.kept(
            "passes", lambda: Passes(context, listed, self.batch, self.rate), close=self._close
        )

    def on_receive(self, message: Any) -> None:
        if isinstance(message, ExpireAll):
            self._passes.ask(Run(self.context.reply_later(), to_the_end=True, dry=message.dry_run))
        elif isinstance(message, Tick):
            self._passes.ask(Run(self.context.reply_later(), paced=self.context.is_periodic_tick))
        else:
            raise InvalidType(
                f"a TtlExpirer takes Tick and ExpireAll, not {type(message).__name__}"
            )

    def details(self) -> Mapping[str, Any]:
        passes = self._passes
        shapes = {name: dict(figures) for name, figures in passes.by_shape.items()}
        return {**passes.figures, "unfinished": sorted(passes.unfinished), "shapes": shapes}

    def running(self) -> Iterable[tuple[object, int]]:
        return self._passes.job.running()

    def _close(self, passes: Passes) -> None:
        Answered(passes.close(), self.context.time_left).block()
