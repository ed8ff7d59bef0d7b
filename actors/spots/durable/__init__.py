"""Durable spots. Begin with `life`, which has the rules, and `keeper`, which has the thread."""
