"""A system's way to its store, and what it keeps there for itself."""
