"""`Outbox`."""
