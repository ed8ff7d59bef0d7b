"""Stops a whole system under one deadline."""

from ....messages import StopReport, WorkAbandoned
from .ref import GRACE
from .registry import Registry

# After this share of the time, the order is given up, so that one stuck actor doesn't cost all
# the others their chance to finish.
_ORDERLY = 0.8


def stop_all(registry: Registry, timeout: float) -> StopReport:
    services = registry.services
    now = services.scheduler.monotonic
    began = now()
    deadline = began + timeout
    with services.lock:
        registry.closed = True
        cells = registry.all_cells()[::-1]
        gone = [cell for cell in cells if cell.ended.done]
    # A parent ends its children itself, once its own mail is done.
    for cell in sorted(cells, key=lambda cell: cell.family.has_parent):
        cell.shut_down(deadline)
        services.scheduler.answered(cell.ended, began + timeout * _ORDERLY - now()).block()

    abandoned: list[str] = []
    for cell in cells:
        thread = cell.driver.thread
        thread.join(max(deadline + GRACE - now(), 0))
        cell.abandon()
        if cell not in gone or thread.is_alive():
            abandoned += cell.ended.result().abandoned
        for pool in cell.pools:
            abandoned += pool.close(deadline)
    abandoned += services.coroutines.settle(deadline)
    report = StopReport(tuple(dict.fromkeys(abandoned)))
    if report.abandoned:
        services.events.emit(WorkAbandoned(report.abandoned))

    late = services.events.close(max(deadline, now() + GRACE))
    late += services.coroutines.close()
    services.ticker.close()
    if services.activity:
        services.activity.close()
    return StopReport((*report.abandoned, *late))
