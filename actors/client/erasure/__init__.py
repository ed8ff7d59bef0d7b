"""`system.erase`."""
