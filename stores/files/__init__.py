"""Files as sources of items to capture."""
