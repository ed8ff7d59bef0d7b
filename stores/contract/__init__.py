"""What every store does: its protocols, and the records that they pass."""
