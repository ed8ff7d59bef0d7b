"""Mailboxes, and events for subscribers."""
