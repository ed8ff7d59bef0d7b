"""All that touches a database or a file. What is exported is the sources that a host brings."""

from typing import TYPE_CHECKING

from ..messages import lazy

if TYPE_CHECKING:
    from .files.folder import Folder
    from .files.index import search_archive
    from .files.reading import read_transcript
    from .files.source import CaptureSource, Item, Pending
    from .files.transcripts import Transcripts
    from .tables.postgres import PostgresTable
    from .tables.shape import Removal, Row, RowSource, Scan, Shape
    from .tables.sqlite import SqliteTable
else:
    __getattr__ = lazy.exports(
        __name__,
        CaptureSource=".files.source",
        Folder=".files.folder",
        Item=".files.source",
        Pending=".files.source",
        PostgresTable=".tables.postgres",
        Removal=".tables.shape",
        Row=".tables.shape",
        RowSource=".tables.shape",
        Scan=".tables.shape",
        Shape=".tables.shape",
        SqliteTable=".tables.sqlite",
        Transcripts=".files.transcripts",
        read_transcript=".files.reading",
        search_archive=".files.index",
    )

__all__ = [
    "CaptureSource",
    "Folder",
    "Item",
    "Pending",
    "PostgresTable",
    "Removal",
    "Row",
    "RowSource",
    "Scan",
    "Shape",
    "SqliteTable",
    "Transcripts",
    "read_transcript",
    "search_archive",
]
