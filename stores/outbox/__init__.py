"""The outbox's table, in the application's own database."""
