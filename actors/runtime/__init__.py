"""The actor runtime: mailboxes, supervision, time, and the threads that run handlers."""
