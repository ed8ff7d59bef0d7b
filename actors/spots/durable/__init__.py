"""Spots whose owner and checkpoint the store records."""
