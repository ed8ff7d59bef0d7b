"""Clocks, and the deadlines that they drive."""
