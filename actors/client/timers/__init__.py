"""`system.timers`."""
