"""Moving spots, draining nodes, and what has been set aside in the outbox or in quarantine."""

from collections.abc import Sequence

from ...actors import ActorSystem, Outbox
from ...messages import DrainNode, InvalidValue, NodeInfo, RelocationError, UndrainNode
from ..look import Look
from ..visit import Fields
from ..words import counted, quoted
from .action import Action, Question

_DRAIN_TIMEOUT = 50.0  # seconds: less than proxies commonly wait


class PartlyDone(RelocationError):
    def __init__(self, count: int, message: str) -> None:
        super().__init__(message)
        self.count = count


def _move(system: ActorSystem, target: Fields) -> int:
    system.spots.move(target["spot"], target["to"])
    return 1


def _why_not_drain(name: str, nodes: Sequence[NodeInfo]) -> str:
    """Also the sleeping spots of its types need a node, to answer."""
    its = {kind for node in nodes if node.name == name for kind in node.spot_types}
    others = (node for node in nodes if node.name != name and not node.draining)
    if stranded := its.difference(*(node.spot_types for node in others)):
        return (
            f"No other node takes spots of the type {quoted(min(stranded))}, so they would stop "
            f"answering. Start another node before you drain {quoted(name)}."
        )
    return ""


def _drain(system: ActorSystem, target: Fields) -> int:
    node = target["node"]
    if objection := _why_not_drain(node, system.nodes.list()):
        raise RelocationError(objection)
    report = system.nodes.ask(node, None, DrainNode(), timeout=_DRAIN_TIMEOUT)
    if report.remaining:
        _undrain(system, target)
        raise PartlyDone(
            report.moved,
            f"{counted(report.moved, 'spot')} left the node {quoted(node)}, but no other node "
            f"would take the other {report.remaining:,}. So the drain is undone.",
        )
    return report.moved


def _ask_to_drain(look: Look) -> Question:
    node = look.node(look.query["node"])
    warning = (
        f"It has {counted(node.spots, 'spot')}, which will move to other nodes. It then takes no "
        "spot until you undo the drain, or it restarts."
    )
    return Question(1, warning, objection=_why_not_drain(node.name, look.nodes))


def _undrain(system: ActorSystem, target: Fields) -> int:
    system.nodes.ask(target["node"], None, UndrainNode())
    return 1


def _retry_capture(system: ActorSystem, target: Fields) -> int:
    return system.quarantine.retry(target.get("item"))


def _outbox_of(system: ActorSystem) -> Outbox:
    if system.outbox is None:
        raise InvalidValue("This dashboard has no outbox.")
    return system.outbox


def _retry_call(system: ActorSystem, target: Fields) -> int:
    return _outbox_of(system).retry([target.whole("call") or 0])


def _discard_call(system: ActorSystem, target: Fields) -> int:
    return _outbox_of(system).discard([target.whole("call") or 0])


def _ask_to_discard_call(look: Look) -> Question:
    return Question(1, "The call is deleted for good, and never takes effect.")


_NOT_SET_ASIDE = "The call {call} is no longer set aside."
ACTIONS = {
    "move": Action(_move, "Moved the spot {spot} to the node {to}."),
    "drain": Action(
        _drain,
        "Drained the node {node}: {count} moved.",
        "Drained the node {node}, which had no spots.",
        "spot",
        _ask_to_drain,
        "Drain the node {node}",
    ),
    "undrain": Action(_undrain, "The node {node} takes spots again."),
    "retry_capture": Action(
        _retry_capture,
        "The next sweep will try the file {item}.",
        "The file {item} is no longer in quarantine.",
    ),
    "retry_all_capture": Action(
        _retry_capture,
        "The next sweep will try {count} from quarantine.",
        "No file is in quarantine.",
        "file",
    ),
    "retry_call": Action(_retry_call, "The relay will try the call {call} again.", _NOT_SET_ASIDE),
    "discard_call": Action(
        _discard_call,
        "Discarded the call {call}.",
        _NOT_SET_ASIDE,
        ask=_ask_to_discard_call,
        proposal="Discard the call {call}",
    ),
}
