"""`system.backlog`."""
