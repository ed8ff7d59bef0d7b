"""The calls that sum up a store, as the dashboard needs them."""

from datetime import timedelta

import pytest
from helpers import Probe, all_stores
from rooms import Misfit, Room
from web import bury

from tickwright.actors import ShardScanner
from tickwright.messages import DeadGroup, Entry, InvalidType, SpotCount, Supervised


@all_stores
@pytest.mark.parametrize("fair", [False, True])
def test_the_largest_tenants(system, fair):
    backlog, sizes = system.backlog, {"": 3, "a:b\0": 1500, "c": 40, "d": 1}
    backlog.configure("q", fair=fair)
    backlog.publish_many(
        Entry("q", str(n // 2), tenant=tenant)
        for tenant, size in sizes.items()
        for n in range(size)
    )
    backlog.publish("other", "k", tenant="d")
    assert backlog.claim("q")  # what is running counts too
    assert [*backlog.tenants("q", limit=3).items()] == [("a:b\0", 1500), ("c", 40), ("", 3)]
    assert backlog.tenants("none") == {}


@all_stores
def test_dead_letters_by_their_error(system, clock):
    backlog, began, second = system.backlog, clock.now(), timedelta(seconds=1)
    for key, error in {"a": "slow", "b": "gone", "c": "slow", "d": "slow"}.items():
        bury(system, "q", key, error)
        clock.advance(1)
    assert backlog.dead_by_error("q") == [
        DeadGroup("slow", 3, began, began + 3 * second),
        DeadGroup("gone", 1, began + second, began + second),
    ]
    assert [task.key for task in backlog.dead("q", error="slow", limit=2)] == ["a", "c"]
    assert backlog.discard("q", error="slow", died_by=began + 2 * second) == 2
    assert backlog.retry("q", error="gone") == 1
    assert [task.key for task in backlog.dead("q")] == ["d"]
    with pytest.raises(InvalidType, match="error"):
        backlog.discard("q", error=KeyError())


@all_stores
def test_spots_are_counted_and_looked_at_from_anywhere(system, node, clock):
    node("x")
    system.spots.start_many([("a", Room(score=7)), ("b", Room()), ("misfit", Misfit())])
    clock.advance(5)
    spots = system.spots
    assert spots.counts() == [SpotCount("Room", None, False, 1), SpotCount("Room", "x", False, 2)]
    assert spots.parked() == [spots.get("misfit")] and "score" in spots.get("misfit").problem
    assert spots.checkpoint("misfit").fields == {"score": "no number"}
    assert spots.get("a").node == "x" and spots.checkpoint("a").fields["score"] > 7
    assert spots.get("none") is spots.checkpoint("none") is None


def test_a_node_tells_its_tree(system, clock):
    system.spawn(ShardScanner(), name="scanner")
    parent = system.supervisor("group", strategy="one_for_all").spawn(Probe(), name="parent")
    child = parent.ask(lambda probe: probe.context.spawn(Probe(), name="child").name)
    clock.advance(5)
    (node,) = system.nodes.list()
    family = Supervised("parent", None, (Supervised(child, None, ()),))
    assert node.tree == (
        Supervised("scanner", None, ()),
        Supervised("group", "one_for_all", (family,)),
    )
    assert node.unwell_since is None
