"""Whether there is any point in waiting for a parked spot's answer."""

from collections.abc import Sequence

from ....messages import RelocationError
from ....stores.contract import text
from ....stores.contract.spots import SpotRecord, VersionedType
from ..connection.node_lease import Peer

WAITS_FOR_NEWER = "it waits for a node that can handle its next message: "


def why_no_answer(record: SpotRecord, nodes: Sequence[Peer]) -> RelocationError | None:
    """The reason, if there are nodes that take its type and each has failed to decode it."""
    able = [node for node in nodes if node.takes(VersionedType.of(record.type))]
    parking = None if record.note.startswith(WAITS_FOR_NEWER) else record.parking
    if not (parking and able and all(node.boot in parking.boots for node in able)):
        return None
    return RelocationError(
        f"spot {text.unescape(record.id)!r} is parked, as no live node can decode it: "
        f"{text.unescape(record.note)}"
    )


def still_queued(error: RelocationError) -> RelocationError:
    return RelocationError(f"{error}. The message stays in its mail, and may yet be handled")
