"""`system.transfer`."""
