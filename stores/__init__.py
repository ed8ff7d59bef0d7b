"""All that touches a database or a file."""
