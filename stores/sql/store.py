"""The parts of a `Store` that both SQL stores make alike."""

from importlib import resources

from .feeds import SqlFeeds
from .journals import SqlJournals
from .names import SqlNames
from .nodes import SqlNodes
from .queues import SqlQueues
from .records import SqlRecords
from .relayed import SetTimers, SqlRelayed
from .spot_data import SqlSpotData
from .spots import SqlSpots
from .transaction import Database, HotStatements


class SqlStore:
    def __init__(self, database: Database, hot: HotStatements, set_timers: SetTimers) -> None:
        self.queues = SqlQueues(database)
        self.nodes = SqlNodes(database)
        self.spots = SqlSpots(database)
        self.spot_data = SqlSpotData(database)
        self.feeds = SqlFeeds(database)
        self.records = SqlRecords(database)
        self.names = SqlNames(database)
        self.journals = SqlJournals(database, hot)
        self.relayed = SqlRelayed(database, hot, set_timers)

    @property
    def is_partitioned(self) -> bool:
        return False

    @property
    def partitions(self) -> int:
        return 1

    def partition(self, queue: str, key: str) -> int:
        return 0


def script_of(package: str, name: str = "schema.sql") -> str:
    return (resources.files(package) / name).read_text()


def shared_schema() -> str:
    return script_of(__name__.rpartition(".")[0])
