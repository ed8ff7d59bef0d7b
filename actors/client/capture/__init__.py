"""`system.quarantine`."""
