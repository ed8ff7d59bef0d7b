"""The store for many machines: Redis standalone, under Sentinel or as a Cluster."""

from collections.abc import Callable

from ..contract.store import Offloaded
from ..contract.wakeups import OnWake
from ..url import StoreUrl
from .backlog import RedisBacklog
from .feeds import RedisFeeds
from .journals import RedisJournals
from .listener import Listener
from .names import RedisNames
from .nodes import RedisNodes
from .queues import RedisQueues
from .records import RedisRecords
from .relayed import RedisRelayed
from .server import Server
from .spot_data import RedisSpotData
from .spots import RedisSpots
from .tasks import RedisTasks
from .timers import RedisTimers


class RedisStore:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self._server = server = Server(url, now, on_wake)
        self._listener = None if now else Listener(server, on_wake)
        self.timers = RedisTimers(server)
        self.backlog = RedisBacklog(server)
        self.queues = RedisQueues(server)
        self.tasks = RedisTasks(server)
        self.nodes = RedisNodes(server)
        self.spots = RedisSpots(server)
        self.spot_data = RedisSpotData(server)
        self.feeds = RedisFeeds(server)
        self.records = RedisRecords(server)
        self.relayed = RedisRelayed(server)
        self.names = RedisNames(server)
        self.journals = RedisJournals(server)

    @property
    def is_partitioned(self) -> bool:
        return self.partitions > 1

    @property
    def partitions(self) -> int:
        return len(self._server.layout.lanes)

    def partition(self, queue: str, key: str) -> int:
        return self._server.layout.lane_of(queue, key)

    @property
    def troubled(self) -> bool:
        return self._server.troubled

    @property
    def times_emptied(self) -> int:
        return self._server.times_emptied

    def probe(self) -> None:
        self._server.probe()

    def listen(self) -> None:
        if self._listener:
            self._listener.listen()

    def offload(self, job: Offloaded) -> bool:
        return False

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._server.close()
