"""What a node tells people of itself. It is a JSON list, to which a later release may add."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from ....messages import ActorStats, Health, Supervised


class NodeStatus(NamedTuple):
    health: Health
    actors: Mapping[str, ActorStats]
    tree: tuple[Supervised, ...]
    unwell_since: int | None  # microseconds since 1970

    @classmethod
    def load(cls, stored: str) -> "NodeStatus":
        status, problems, listed, tree, unwell_since, *_ = json.loads(stored)
        known = attrs.fields_dict(ActorStats).keys()
        actors = {name: ActorStats(**{k: row[k] for k in known}) for name, row in listed.items()}
        return cls(Health(status, tuple(problems)), actors, _load_tree(tree), unwell_since)

    def dump(self) -> str:
        listed = {name: attrs.asdict(stats, recurse=False) for name, stats in self.actors.items()}
        tree = [attrs.astuple(branch) for branch in self.tree]
        fields = [self.health.status, self.health.problems, listed, tree, self.unwell_since]
        return json.dumps(fields, default=str, skipkeys=True)


def _load_tree(branches: Any) -> tuple[Supervised, ...]:
    return tuple(
        Supervised(name, strategy, _load_tree(children))
        for name, strategy, children, *_ in branches
    )
