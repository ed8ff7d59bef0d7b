"""A system's way to its store, and the calls that any process can make on it."""
