"""How a system's own actors are. It asks no store."""

from collections.abc import Iterable

from ....messages import Health
from .cell import Cell


def health_of(cells: Iterable[Cell], notices: Iterable[str], shared: Iterable[str]) -> Health:
    """`notices` and the `shared` problems, which are no one actor's, may pass."""
    failed, passing = list[str](), list(notices)
    for cell in cells:
        if cell.given_up:
            failed.append(f"{cell.name} has failed for good: {cell.instances.last_error}")
        elif cell.state == "restarting":
            passing.append(f"{cell.name} is restarting: {cell.instances.last_error}")
        elif cell.instances.keeps_restarting:
            passing.append(f"{cell.name} keeps restarting: {cell.instances.last_error}")
        stuck = cell.instances.long_running(cell.options.stuck_after)
        for text, is_failure in list(cell.problems.values()):
            (failed if is_failure else passing).append(f"{cell.name}: {text}")
        passing += (f"{cell.name}: {text}" for text in stuck)
    passing += shared
    return Health("failed" if failed else "degraded" if passing else "ok", (*failed, *passing))
