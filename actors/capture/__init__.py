"""Importing files while the host is quiet."""
