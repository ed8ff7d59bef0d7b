"""Web pages that show a store and steer it. They need the `dashboard` extra."""

from .app import dashboard

__all__ = ["dashboard"]
