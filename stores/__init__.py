"""All that touches a database or a file. What is exported is the sources that a host brings."""

from .tables.postgres import PostgresTable
from .tables.shape import Removal, Row, RowSource, Scan, Shape
from .tables.sqlite import SqliteTable

__all__ = ["PostgresTable", "Removal", "Row", "RowSource", "Scan", "Shape", "SqliteTable"]
