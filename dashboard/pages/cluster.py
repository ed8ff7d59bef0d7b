"""Nodes, spots, the outbox, and the upkeep that nodes do: TTL and capture."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from ...messages import ActorStats, NodeInfo, RelocationError, SpotInfo, SpotState, Supervised
from ..look import PAGE_SIZE, Look, Missing, Page, Part

_NODES_A_PAGE = 20
_LOG_TAIL = 20
_ROWS_OF_EACH, _ROWS_OF_ONE = 25, 200


class TreeRow(NamedTuple):
    """A supervisor has a `strategy`, and an actor has `stats`."""

    depth: int
    name: str
    strategy: str | None
    stats: ActorStats | None


def nodes(look: Look) -> Page:
    if (name := look.query.get("name")) is not None:
        node = look.node(name)
        part = look.part(_tree(node), _ROWS_OF_ONE)
        return Page("nodes", {"trees": [(node, part)], "part": part})
    listed = look.part(sorted(look.nodes, key=lambda node: node.health.ok), _NODES_A_PAGE)
    whole = ((node, _tree(node)) for node in listed.rows)
    trees = [(node, Part(rows[:_ROWS_OF_EACH], len(rows), None)) for node, rows in whole]
    return Page("nodes", {"trees": trees, "part": listed})


def _tree(node: NodeInfo) -> list[TreeRow]:
    def flatten(branches: Sequence[Supervised], depth: int) -> Iterator[TreeRow]:
        for branch in branches:
            stats = None if branch.strategy else node.actors.get(branch.name)
            yield TreeRow(depth, branch.name, branch.strategy, stats)
            yield from flatten(branch.children, depth + 1)

    rows = list(flatten(node.tree, 0))
    placed = {row.name for row in rows if row.stats}  # an actor that has failed has left the tree
    return rows + [TreeRow(0, n, None, it) for n, it in node.actors.items() if n not in placed]


def spots(look: Look) -> Page:
    after, counts = look.query.get("after"), look.spot_counts()
    types = defaultdict[str, Counter[str]](Counter)
    for count in counts or []:
        phase = "running" if count.node else "asleep" if count.asleep else "parked"
        types[count.spot_type][phase] += count.spots
    id, tenant, kind = map(look.query.stripped, ("id", "tenant", "type"))

    def read() -> list[SpotInfo]:
        if id is not None:
            return [*filter(None, [look.system.spots.get(id)])]
        return look.system.spots.list(tenant=tenant, type=kind, limit=PAGE_SIZE + 1, after=after)

    values = {
        "types": None if counts is None else types,
        "is_search": bool(id or tenant or kind),
        "parked": look.parked_spots(),
        "all_parked": sum(its["parked"] for its in types.values()),
        "spots": look.search(("spots", id, tenant, kind, after), read),
        "size": PAGE_SIZE,
    }
    return Page("spots", values)


def spot(look: Look) -> Page:
    id = look.query["id"]
    info = look.system.spots.get(id)
    if info is None:
        raise Missing(f"There is no spot with the id {id}.")
    state: SpotState | None = None
    unreadable, tails = None, {}
    try:
        state, tails = look.system.spots.checkpoint(id), look.system.spots.tails(id, _LOG_TAIL)
    except RelocationError as error:
        unreadable = str(error)
    timers = [(it, _instant(it.next_due_at_unix_ms)) for it in (state.timers if state else ())]
    targets = [
        node.name
        for node in look.nodes
        if node.name != info.node and not node.draining and info.spot_type in node.spot_types
    ]
    values = {"spot": info, "state": state, "unreadable": unreadable, "timers": timers}
    fields = state and {name: it for name, it in state.fields.items() if name not in tails}
    return Page("spot", values | {"targets": targets, "tails": tails, "fields": fields})


def _instant(unix_ms: int) -> datetime | None:
    try:
        return datetime.fromtimestamp(unix_ms / 1000, UTC)
    except (ValueError, OverflowError, OSError):  # past the year 9999
        return None


def outbox(look: Look) -> Page:
    box, stats, refused = look.system.outbox, look.outbox_stats(), None
    if box and stats and not isinstance(stats, str) and stats.refused:
        refused = look.read("refused", lambda: box.refused(limit=PAGE_SIZE))
    values = {"has_outbox": box is not None, "stats": stats, "refused": refused}
    return Page("outbox", values | {"relays": look.actors_with("behind")})


def upkeep(look: Look) -> Page:
    held = look.quarantined()
    values = {
        "expirers": [it for it in look.actors_with("shapes") if "rows_expired" in it.stats.details],
        "sweepers": [it for it in look.actors_with("sources") if "sweeps" in it.stats.details],
        "held": held,
        "part": look.part(held or []),
    }
    return Page("upkeep", values)
