"""Threads, and calls that either block or are awaited."""
