"""Spots: small stateful things with timers, many to a host."""
