"""`system.nodes`, and what the store says of health."""
