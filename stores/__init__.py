"""All that touches a database or a file. What is exported is the sources that a host brings."""

from .files.archive import search_archive
from .files.folder import Folder
from .files.reading import read_transcript
from .files.source import CaptureSource, Item, Pending
from .files.transcripts import Transcripts
from .tables.postgres import PostgresTable
from .tables.shape import Removal, Row, RowSource, Scan, Shape
from .tables.sqlite import SqliteTable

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
