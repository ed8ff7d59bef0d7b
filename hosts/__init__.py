"""Glue to frameworks, metrics and traces. `actors` exports what needs no extra to import."""

__all__: list[str] = []
