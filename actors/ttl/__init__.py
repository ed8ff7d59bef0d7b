"""Retention for a host's own tables."""
