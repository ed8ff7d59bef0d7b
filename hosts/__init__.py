"""Glue to frameworks and to metrics. `tickwright.actors` exports what is here."""

__all__: list[str] = []
