"""The checker can fail: each test plants one bug in the nodes of a short chaos run."""

import textwrap

import pytest

from chaos import faults
from chaos.run import run

ACK_BEFORE_THE_HANDLER = """
    from tickwright.actors.worker.runner import Runner

    def begin(self, leased, begin=Runner.began):
        self._context.system.backlog.ack(leased.batch)
        begin(self, leased)

    Runner.began = begin
"""
NO_EPOCH_CHECK = """
    import attrs
    from tickwright.actors.spots.durable import life

    def looked(state, event, looked=life._looked):
        ours = event.record and event.record._replace(owner=event.boot, epoch=state.epoch)
        return looked(state, attrs.evolve(event, record=ours))

    life._looked = looked
"""
NO_SECOND_LOOK = """
    from tickwright.stores.tables.sql import SqlTable

    SqlTable._try_remove = lambda self, shape, _, rows, tally: not self._delete(shape, rows, tally)
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("store", "bug", "fault", "broken"),
    [
        ("sqlite", ACK_BEFORE_THE_HANDLER, "handler_raise", "confirmed work ends"),
        ("redis", NO_EPOCH_CHECK, "pause", "epochs rise"),
        ("sqlite", NO_SECOND_LOOK, "handler_raise", "no live row is expired"),
    ],
    ids=["ack", "epoch", "second look"],
)
def test_a_planted_bug_is_caught(tmp_path, store, bug, fault, broken):
    (planted := tmp_path / "bug.py").write_text(textwrap.dedent(bug))
    only = [each for each in faults.EVERYWHERE if each.__name__ == fault]
    violations, _ = run(store, tmp_path, seed=1, seconds=0, rate=20, only=only, planted=[planted])
    assert broken in violations
