"""Workflows in the store: their journals, their children, and what others do to them."""
