"""Glue to frameworks and to metrics. `tickwright.actors` exports all of it but `django`."""

__all__: list[str] = []
