"""The relay, which takes an outbox's committed calls to the store."""
