"""`system.spots`."""
