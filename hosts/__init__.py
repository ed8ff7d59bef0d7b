"""Glue to frameworks, metrics and traces. `actors` exports all but `django` and `otel`."""

__all__: list[str] = []
