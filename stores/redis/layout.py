"""Which keys hold what.

A shard's keys begin with its root, `prefix:{tag}:`, so they share a slot. A lane is a set of shards
that one script can reach, and has one backlog. On a Cluster each shard is a lane. Elsewhere all are
one lane, whose backlog lies under the first root, and so the order among keys is exact.
"""

import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ..contract.scope import Scope
from ..url import StoreUrl

T = TypeVar("T")


class Layout:
    def __init__(self, url: StoreUrl) -> None:
        self.clustered = url.scheme.endswith("cluster")
        self.shards = url.shards
        self.lanes = range(url.shards if self.clustered else 1)
        self.roots = [
            f"{url.prefix}:{{{_tag(n, url.shards)}}}:".encode() for n in range(url.shards)
        ]
        self.channel = f"{url.prefix}:wake:{url.db}"

    def shard(self, queue: str, key: str) -> int:
        return zlib.crc32(f"{queue}\t{key}".encode("utf-8", "surrogateescape")) % self.shards

    def lane_of(self, queue: str, key: str) -> int:
        return self.shard(queue, key) if self.clustered else 0

    def lanes_of(self, queue: str, scope: Scope) -> Sequence[int]:
        return self.lanes if scope.key is None else [self.lane_of(queue, scope.key)]

    def by_lane(
        self, items: Sequence[T], queue_and_key: Callable[[T], tuple[str, str]]
    ) -> Mapping[int, Sequence[T]]:
        if not self.clustered:
            return {0: items} if items else {}
        lanes: dict[int, list[T]] = {}
        for item in items:
            lanes.setdefault(self.shard(*queue_and_key(item)), []).append(item)
        return lanes

    def lane(self, shard: int) -> int:
        return shard if self.clustered else 0

    def shards_of(self, lane: int) -> Sequence[int]:
        return [lane] if self.clustered else range(self.shards)


def _tag(shard: int, shards: int) -> str:
    """A tag whose slot lies in this shard's share of all slots, so that the shards spread evenly.

    The first is always "0", so that a node with another count still finds the recorded one.
    """
    part = (key_slot(b"0") * shards // REDIS_CLUSTER_HASH_SLOTS + shard) % shards
    tags = (f"{shard}.{n}" if n else str(shard) for n in itertools.count())
    return next(
        t for t in tags if key_slot(t.encode()) * shards // REDIS_CLUSTER_HASH_SLOTS == part
    )
